"""Passes over easy samples without scoring them, and weighs the rest so that the expected gradient is unchanged.

A kind is a sample or, in P x K batches, an identity. Once per pass, the kinds whose last loss was below the mean
become easy. With a share f of them and a chance p of skipping one, a kind is drawn 1/(1 - pf) times as often as
without skipping, or (1 - p) times that if it is easy; its weight is the inverse.
"""

import numpy as np
import torch
from torch import Tensor

from raytrain.plan.samplers import Sampler
from raytrain.plan.seeds import Indices, uniform


class Skipper:
    def __init__(self, order: Sampler, chance: float, key: int, device: torch.device) -> None:
        self.order, self.chance, self.key = order, chance, key
        self.last_loss = torch.full((order.kind_count,), torch.nan, device=device)
        self.easy = torch.zeros(order.kind_count, dtype=torch.bool)
        self.judged_in_pass = torch.zeros((), dtype=torch.int64)
        self._easy_share: float | None = None
        self._drawn = torch.empty(0)

    def state(self) -> dict[str, Tensor]:
        return {"last_loss": self.last_loss, "easy": self.easy, "judged_in_pass": self.judged_in_pass}

    def draw(self, start: int, batch: int) -> tuple[Indices, np.ndarray]:
        """The offsets from position `start` of the next batch's samples, and their weights."""
        unit, wanted, keep = self.order.unit, batch // self.order.unit, 1 - self.chance
        share = self._judge(start // (unit * self.order.kind_count))
        looked_at = wanted
        while True:
            looked_at *= 2
            positions = start + unit * np.arange(looked_at)
            kinds = self.order.kinds(positions)
            easy = self.easy.numpy()[kinds]
            kept = np.flatnonzero(~easy | (uniform(self.key, positions) < keep))[:wanted]
            if len(kept) == wanted:
                break
        self._drawn = torch.from_numpy(kinds[kept]).to(self.last_loss.device, non_blocking=True)
        weights = (1 - self.chance * share) / np.where(easy[kept], keep, 1)
        return (unit * kept[:, None] + np.arange(unit)).ravel(), weights.repeat(unit).astype(np.float32)

    def remember(self, losses: Tensor, accepted: Tensor) -> None:
        """Take in the per-sample losses of the batch last drawn."""
        seen = torch.where(accepted, losses.view(len(self._drawn), -1).mean(1), self.last_loss[self._drawn])
        self.last_loss.scatter_reduce_(0, self._drawn, seen, "amax", include_self=False)

    def _judge(self, current_pass: int) -> float:
        """The share of easy kinds. Judging anew is the only moment at which the host waits for the device."""
        if current_pass != self.judged_in_pass.numpy():
            losses = self.last_loss.cpu().numpy()
            self.easy.copy_(torch.from_numpy(losses < np.nanmean(losses, dtype=np.float64)))
            self.judged_in_pass.fill_(current_pass)
            self._easy_share = None
        if self._easy_share is None:
            self._easy_share = float(self.easy.numpy().mean())
        return self._easy_share
