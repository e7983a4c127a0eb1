"""Makes a task's batch from its stream: the next samples, the hardest of many, or those not skipped as easy."""

import numpy as np
import torch
from torch import Tensor

from raytrain.data.batch import Batch, Uploader, select
from raytrain.engine.backward import sample_losses
from raytrain.engine.profiler import PhaseTimer
from raytrain.engine.skipping import Skipper
from raytrain.engine.streams import Stream
from raytrain.inputs.preprocessing import Inputs
from raytrain.models.multitask import Model
from raytrain.plan.mining import candidate_count
from raytrain.plan.seeds import key_of
from raytrain.plan.sharding import group_count

_LOSS = "loss of own terms"
_LAST_SHARE_WITHOUT_SKIPPING = 1 / 8  # the weights add variance, which the end of a run cannot afford


class Miner:
    def __init__(
        self, name: str, stream: Stream, model: Model, inputs: Inputs, clock: PhaseTimer, seed: int, steps: int
    ) -> None:
        self.name, self.task, self.stream, self.model, self.inputs = name, model.tasks[name], stream, model, inputs
        self.spec, self.dist, self.upload, self.clock = self.task.spec, stream.dist, Uploader(model.device), clock
        chance = self.spec.mining.skip_easy
        self.skipper = Skipper(stream.order, chance, key_of(seed, name, "skip"), self.dist.device) if chance else None
        self._skips_until = steps * (1 - _LAST_SHARE_WITHOUT_SKIPPING)
        self._skipped = False
        self.figures: dict[str, Tensor] = {}
        """Of the last batch."""

    def next_batch(self, step: int) -> Batch:
        """This worker's slots, not yet augmented. A sample keeps its draws, and so the look it was scored with."""
        size, start = self.spec.batch, self.stream.position
        count, chosen, extra = candidate_count(self.spec.mining, size, step, self.stream.order.unit), None, {}
        self._skipped = step < self._skips_until
        if self.skipper and self._skipped:
            offsets, weights = self.skipper.draw(start, size)
            drawn = self.upload({"offsets": offsets, "importance": weights[self.dist.rank :: self.dist.world_size]})
            count, chosen, extra = int(offsets[-1]) + 1, drawn.pop("offsets"), drawn
        with self.clock("waiting", self.name):
            candidates = self.upload(self.stream.take(count))
        self.figures = {}
        if self.spec.mining.is_on:
            self.figures["mining_ratio"] = torch.full((), count / size, device=self.dist.device)
        if count == size and start % self.dist.world_size == 0:
            return candidates | extra
        with self.clock("mining", self.name):
            if chosen is None and count > size:
                chosen = self._hardest(candidates, start, count, step)
            chosen = torch.arange(size, device=self.dist.device) if chosen is None else chosen
            return self._dealt(candidates, start, chosen) | extra

    def remember(self, losses: Tensor, accepted: Tensor) -> None:
        if self.skipper and self._skipped:
            self.skipper.remember(losses, accepted)

    def state(self) -> dict[str, Tensor]:
        return self.skipper.state() if self.skipper else {}

    def _hardest(self, candidates: Batch, start: int, count: int, step: int) -> Tensor:
        """The offsets of the batch with the highest losses among all workers' candidates, in stream order."""
        order, device = self.stream.order, self.dist.device
        losses = self._score(candidates, start, count, step).view(-1, order.unit).mean(1)
        ranking = losses.nan_to_num(torch.inf).argsort(descending=True, stable=True)
        if order.unit > 1:  # an identity that came up twice competes with its harder visit, to keep P distinct ones
            kinds = self.upload({"kinds": order.kinds(start + order.unit * np.arange(len(losses)))})["kinds"][ranking]
            ranking = ranking[(kinds[:, None] == kinds).tril(-1).any(1).to(torch.uint8).argsort(stable=True)]
        kept = ranking[: self.spec.batch // order.unit].sort().values
        self.figures |= {"kept_loss": losses[kept].mean(), "candidate_loss": losses.mean()}
        return (order.unit * kept[:, None] + torch.arange(order.unit, device=device)).flatten()

    @torch.no_grad()
    def _score(self, candidates: Batch, start: int, count: int, step: int) -> Tensor:
        """Every candidate's loss. Running statistics make it the same whichever candidates share a forward pass."""
        self.model.begin(self.name, training=False)
        size, pieces = self.spec.batch // group_count(self.spec, self.dist.world_size), []
        for first in range(0, len(candidates["row"]), size):
            batch = self.inputs.augmented(select(candidates, slice(first, first + size)), step)
            outputs = self.model(self.name, batch)
            piece = {key: (batch | outputs)[key] for key in self.task.gathered}
            zero = torch.zeros(len(batch["row"]), device=self.dist.device)
            pieces.append(
                piece
                | {_LOSS: zero + sample_losses(self.task, self.task.losses(outputs, batch), self.task.counts(batch))}
            )
        own = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}
        everyone = self._fetched(own, start, torch.arange(count, device=self.dist.device))
        own_terms = everyone.pop(_LOSS)
        return own_terms + sample_losses(self.task, self.task.batch_losses(everyone) if everyone else {}, {})

    def _dealt(self, candidates: Batch, start: int, chosen: Tensor) -> Batch:
        """The chosen candidates lie unevenly on the workers, so they are dealt out anew by slot."""
        return select(self._fetched(candidates, start, chosen), slice(self.dist.rank, None, self.dist.world_size))

    def _fetched(self, own: Batch, start: int, offsets: Tensor) -> Batch:
        """On every worker, the candidates at `offsets`, whichever worker holds each."""
        workers = self.dist.world_size
        is_own, index = (start + offsets) % workers == self.dist.rank, offsets // workers
        fetched = {key: values.index_select(0, index.clamp(max=len(values) - 1)) for key, values in own.items()}
        if workers > 1:
            # As bytes, so that any type adds up: each byte is 0 on all workers but one.
            as_bytes = [values.view(len(offsets), -1).view(torch.uint8) for values in fetched.values()]
            self.dist.all_reduce([values.mul_(is_own[:, None]) for values in as_bytes])
        return fetched
