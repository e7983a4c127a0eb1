"""Skips easy samples without scoring them, and weighs the rest so that the expected gradient is unchanged.

An item is a sample or, in P x K batches, an identity. Once per epoch, the items whose last loss was below the mean
become easy. With a share f of them and a chance p of skipping one, an item is drawn 1/(1 - pf) times as often as
without skipping, or (1 - p) times that if it is easy; its importance weight is the inverse.
"""

import numpy as np
import torch
from torch import Tensor

from raytrain.checkpoint.stateful import copy_state
from raytrain.plan.samplers import Sampler
from raytrain.plan.seeds import Indices, uniform


class Skipper:
    def __init__(self, sampler: Sampler, chance: float, key: int, device: torch.device) -> None:
        self.sampler, self.chance, self.key = sampler, chance, key
        self.last_loss = torch.full((sampler.item_count,), torch.nan, device=device)
        self.easy = torch.zeros(sampler.item_count, dtype=torch.bool)
        self.judged_in_epoch = torch.zeros((), dtype=torch.int64)
        self._easy_share = 0.0
        self._drawn = torch.empty(0)

    def state_dict(self) -> dict[str, Tensor]:
        return {"last_loss": self.last_loss, "easy": self.easy, "judged_in_pass": self.judged_in_epoch}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        copy_state(self.state_dict(), saved)
        self._easy_share = float(self.easy.numpy().mean())

    def draw(self, start: int, batch: int) -> tuple[Indices, np.ndarray]:
        """The offsets from position `start` of the next batch's samples, and their weights."""
        unit, keep_chance = self.sampler.unit, 1 - self.chance
        self._mark_easy(epoch=start // (unit * self.sampler.item_count))
        wanted = looked_at = batch // unit
        while True:
            looked_at *= 2
            positions = start + unit * np.arange(looked_at)
            items = self.sampler.items(positions)
            is_easy = self.easy.numpy()[items]
            kept = np.flatnonzero(~is_easy | (uniform(self.key, positions) < keep_chance))[:wanted]
            if len(kept) == wanted:
                break
        self._drawn = torch.from_numpy(items[kept]).to(self.last_loss.device, non_blocking=True)
        weights = (1 - self.chance * self._easy_share) / np.where(is_easy[kept], keep_chance, 1)
        return (unit * kept[:, None] + np.arange(unit)).ravel(), weights.repeat(unit).astype(np.float32)

    def record_losses(self, per_sample: Tensor, is_finite: Tensor) -> None:
        """Of the batch last drawn."""
        per_item = torch.where(is_finite, per_sample.view(len(self._drawn), -1).mean(1), self.last_loss[self._drawn])
        self.last_loss.scatter_reduce_(0, self._drawn, per_item, "amax", include_self=False)

    def _mark_easy(self, epoch: int) -> None:
        """Once per epoch, which is the only host sync."""
        if epoch != self.judged_in_epoch.numpy():
            losses = self.last_loss.cpu().numpy()
            self.easy.copy_(torch.from_numpy(losses < np.nanmean(losses, dtype=np.float64)))
            self.judged_in_epoch.fill_(epoch)
            self._easy_share = float(self.easy.numpy().mean())
