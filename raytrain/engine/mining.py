"""Makes an input's batch from its stream: the next samples, the hardest of many, or those not skipped as easy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from raytrain.data.batch import Batch, Uploader, select
from raytrain.data.columns import task_view
from raytrain.engine.job import Job
from raytrain.engine.losses import IMPORTANCE, sample_losses
from raytrain.engine.profiler import PhaseTimer
from raytrain.engine.skipping import Skipper
from raytrain.engine.streams import SampleStream
from raytrain.engine.transform import TrainTransform
from raytrain.models.multitask import MultiTaskModel
from raytrain.plan.mining import candidate_count
from raytrain.plan.schedules import value_at
from raytrain.plan.seeds import key_of
from raytrain.plan.sharding import micro_batch_count
from raytrain.tasks.base import LABELLED, Task

_LOSS = "loss of per-sample terms"
_LAST_SHARE_WITHOUT_SKIPPING = 1 / 8  # importance weights add variance, which the end of a run cannot afford


class Miner:
    def __init__(
        self, job: Job, stream: SampleStream, transform: TrainTransform, model: MultiTaskModel, timer: PhaseTimer
    ) -> None:
        self.stream, self.transform, self.model, self.timer = stream, transform, model, timer
        self.name, self.dist, self.spec = stream.name, stream.dist, transform.input.spec
        self.tasks, self.upload = list(transform.tasks), Uploader(model.device)
        chance, key = self.spec.mining.skip_easy, key_of(job.recipe.seed, self.name, "skip")
        self.skipper = Skipper(stream.sampler, chance, key, model.device) if chance else None
        self._skips_until = job.steps * (1 - _LAST_SHARE_WITHOUT_SKIPPING)
        self._is_skipping = False
        self.metrics: dict[str, Tensor] = {}
        """Of the last batch."""

    def next_batch(self, step: int) -> Batch:
        """This rank's shard, not yet augmented. A sample keeps its draws, and so the look it was scored with."""
        size, start, device = self.spec.batch, self.stream.position, self.dist.device
        shard = slice(self.dist.rank, None, self.dist.world_size)
        count = candidate_count(self.spec.mining, size, step, self.stream.sampler.unit)
        chosen, importance = None, {}
        self._is_skipping = step < self._skips_until
        if self.skipper and self._is_skipping:
            offsets, weights = self.skipper.draw(start, size)
            importance = self.upload({"offsets": offsets, IMPORTANCE: weights[shard]})
            count, chosen = int(offsets[-1]) + 1, importance.pop("offsets")
        with self.timer("waiting", self.name):
            candidates = self.upload(self.stream.take(count))
        self.metrics = {}
        if self.spec.mining.is_on:
            self._log(mining_ratio=torch.full((), count / size, device=device))
        if count == size and start % self.dist.world_size == 0:
            return candidates | importance
        with self.timer("mining", self.name):
            if chosen is None:
                chosen = (
                    self._hardest(candidates, start, count, step) if count > size else torch.arange(size, device=device)
                )
            # The chosen candidates lie unevenly on the ranks, so they are sharded anew.
            return select(self._all_gather(candidates, start, chosen), shard) | importance

    def record_losses(self, per_sample: Mapping[str, Tensor], step: int, is_finite: Tensor) -> None:
        if self.skipper and self._is_skipping:
            self.skipper.record_losses(self._summed(per_sample, step), is_finite)

    def _summed(self, losses: Mapping[str, Tensor], step: int) -> Tensor:
        """An image's losses, by task, weighted as in training."""
        if len(self.tasks) == 1:
            return losses[self.tasks[0]]
        weighted = [value_at(self.model.tasks[name].spec.weight, step) * losses[name] for name in losses]
        return torch.stack(weighted).sum(0)

    def _log(self, **metrics: Tensor) -> None:
        self.metrics |= {f"train/{task}/{name}": value for task in self.tasks for name, value in metrics.items()}

    def _hardest(self, candidates: Batch, start: int, count: int, step: int) -> Tensor:
        """The offsets of the batch with the highest losses among all ranks' candidates, in stream order."""
        sampler = self.stream.sampler
        losses = self._losses(candidates, start, count, step).view(-1, sampler.unit).mean(1)
        ranking = losses.nan_to_num(torch.inf).argsort(descending=True, stable=True)
        if sampler.unit > 1:  # an identity that came up twice competes with its harder visit, to keep P distinct ones
            identities = sampler.items(start + sampler.unit * np.arange(len(losses)))
            ranked = self.upload({"identities": identities})["identities"][ranking]
            is_repeat = (ranked[:, None] == ranked).tril(-1).any(1)
            ranking = ranking[is_repeat.to(torch.uint8).argsort(stable=True)]
        kept = ranking[: self.spec.batch // sampler.unit].sort().values
        self._log(kept_loss=losses[kept].mean(), candidate_loss=losses.mean())
        return (sampler.unit * kept[:, None] + torch.arange(sampler.unit, device=self.dist.device)).flatten()

    @torch.no_grad()
    def _losses(self, candidates: Batch, start: int, count: int, step: int) -> Tensor:
        """Every candidate's loss. In eval mode it is the same whichever candidates share a forward pass."""
        self.model.eval().use_norm_stats(self.tasks)
        size = self.spec.batch // micro_batch_count(self.spec, self.dist.world_size)
        chunks: dict[str, list[Batch]] = {name: [] for name in self.tasks}
        for first in range(0, len(candidates["row"]), size):
            batch = self.transform(select(candidates, slice(first, first + size)), step)
            for name, outputs in self.model(batch, self.tasks).items():
                task, view = self.model.tasks[name], task_view(batch, name)
                zeros = torch.zeros(len(batch["row"]), device=self.dist.device)
                losses = zeros + sample_losses(task, task.losses(outputs, view), task.counts(view), view)
                keys = [*task.gathered, LABELLED] if task.gathered and LABELLED in view else task.gathered
                chunks[name].append({key: (view | outputs)[key] for key in keys} | {_LOSS: losses})
        by_task = {name: self._global_losses(self.model.tasks[name], chunks[name], start, count) for name in self.tasks}
        return self._summed(by_task, step)

    def _global_losses(self, task: Task, chunks: Sequence[Batch], start: int, count: int) -> Tensor:
        local = {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}
        gathered = self._all_gather(local, start, torch.arange(count, device=self.dist.device))
        losses = gathered.pop(_LOSS)
        return losses + sample_losses(task, task.batch_losses(gathered) if gathered else {}, {}, gathered)

    def _all_gather(self, local: Batch, start: int, offsets: Tensor) -> Batch:
        """On every rank, the candidates at `offsets`, whichever rank holds each."""
        world_size = self.dist.world_size
        is_local, index = (start + offsets) % world_size == self.dist.rank, offsets // world_size
        gathered = {key: values.index_select(0, index.clamp(max=len(values) - 1)) for key, values in local.items()}
        if world_size > 1:
            # As bytes, so that any dtype can be summed: each byte is 0 on all ranks but one.
            as_bytes = [values.view(len(offsets), -1).view(torch.uint8) for values in gathered.values()]
            self.dist.all_reduce([values.mul_(is_local[:, None]) for values in as_bytes])
        return gathered
