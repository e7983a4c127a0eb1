"""One task's forward and backward passes over this worker's share of a batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrain.data.batch import Batch, select
from raytrain.distributed.context import DistributedContext, interleaved
from raytrain.engine.cuda_graphs import StepRNG
from raytrain.engine.profiler import PhaseTimer
from raytrain.models.multitask import Model
from raytrain.plan.sharding import group_count
from raytrain.tasks.base import Outputs, Task


@dataclass
class Shares:
    """This worker's part of a task's figures. Added up over workers, they are the global batch's."""

    losses: dict[str, Tensor]
    readings: dict[str, Tensor]
    statistics: list[Tensor]
    """Batch-norm statistics, in the order of `Model.statistics_of`."""
    by_slot: Tensor
    """Each sample's loss."""

    def tensors(self) -> list[Tensor]:
        return [*self.losses.values(), *self.readings.values(), *self.statistics, self.by_slot]

    def total(self) -> Tensor:
        return torch.stack(list(self.losses.values())).sum() if self.losses else self.by_slot.new_zeros(()).double()

    def add(self, task: Task, term: str, value: Tensor) -> None:
        figures = self.readings if term in task.readings else self.losses
        figures[term] = figures.get(term, 0) + value.detach().double()


def sample_losses(task: Task, terms: Mapping[str, Tensor], counts: Mapping[str, Tensor]) -> Tensor | int:
    """How hard each sample is: its terms, each divided by the sample's own count."""
    return sum(
        each.detach() / counts[term].clamp(min=1) if term in counts else each.detach()
        for term, each in terms.items()
        if term not in task.readings
    )


def _weighted(values: Tensor, batch: Batch) -> Tensor:
    return values * batch["importance"] if "importance" in batch else values


class Backpropagation:
    def __init__(self, name: str, model: Model, dist: DistributedContext, chance: StepRNG, clock: PhaseTimer) -> None:
        self.name, self.task, self.model, self.dist = name, model.tasks[name], model, dist
        self.chance, self.clock = chance, clock
        self.groups = group_count(self.task.spec, dist.world_size)
        self.own_groups = self.groups // dist.world_size

    def split(self, batch: Batch) -> list[Batch]:
        """This worker's forward groups."""
        return [select(batch, slice(index, None, self.own_groups)) for index in range(self.own_groups)]

    def __call__(
        self, groups: list[Batch], factor: Tensor | float, before_last: Callable[[Sequence[str]], None] | None = None
    ) -> Shares:
        """Add this worker's part of the gradient of `factor` times the global loss to the parameters.

        `before_last` is told the model's parts just before the last backward pass through them.
        """
        with self.clock("forward", self.name):
            self.model.begin(self.name, training=True)
            counts = self._global_counts(groups)
            observed = [statistics.live for statistics, _ in self.model.statistics_of(self.name)]
            by_slot = torch.zeros(self.task.spec.batch, device=self.dist.device)
            shares = Shares({}, {}, [torch.zeros_like(each, dtype=torch.float64) for each in observed], by_slot)
            pulls: Batch = {}
            for index, group in enumerate(groups):
                outputs = self._forward(group, index)
                for total, each in zip(shares.statistics, observed, strict=True):
                    total += each / self.groups
                if index == 0 and self.task.gathered:
                    pulls = self._batch_losses(outputs, groups, shares)
                objective = self._own_losses(outputs, group, index, counts, shares)
                for output, pull in pulls.items():
                    objective = objective + (outputs[output] * pull[index :: self.own_groups]).sum()
                with self.clock("backward", self.name):
                    if before_last and group is groups[-1]:
                        before_last(self.model.parts_of([self.name]))
                    if objective.requires_grad:
                        (factor * objective).backward()
        return shares

    def align(self, shares: Shares) -> None:
        """Workers add their figures up by place. A task with Python logic may give a term for some batches only."""
        if not self.task.is_replayable():
            figures = self._with_all_names(shares.losses | shares.readings)
            shares.losses = {term: value for term, value in figures.items() if term not in self.task.readings}
            shares.readings = {term: value for term, value in figures.items() if term in self.task.readings}

    def _with_all_names(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        blank = functools.partial(torch.zeros, (), dtype=torch.float64, device=self.dist.device)
        return {name: own[name] if name in own else blank() for name in self.dist.united(own)}

    def _own_losses(self, outputs: Outputs, group: Batch, index: int, counts: Batch, shares: Shares) -> Tensor:
        terms, objective = self.task.losses(outputs, group), torch.zeros((), device=self.dist.device)
        if "importance" in group:  # only skipping remembers each sample's loss
            own = sample_losses(self.task, terms, self.task.counts(group))
            shares.by_slot[self._group_number(index) :: self.groups] += own
        for term, values in terms.items():
            loss = _weighted(values, group).sum() / counts.get(term, self.task.spec.batch)
            shares.add(self.task, term, loss)
            if term not in self.task.readings:
                objective = objective + loss
        return objective

    def _group_number(self, index: int) -> int:
        return self.dist.rank + index * self.dist.world_size

    def _forward(self, group: Batch, index: int) -> Outputs:
        self.chance.before_pass(self.name, self._group_number(index))
        return self.model(self.name, group)

    def _global_counts(self, groups: list[Batch]) -> dict[str, Tensor]:
        counts: dict[str, Tensor] = {}
        for group in groups:
            for term, values in self.task.counts(group).items():
                counts[term] = counts.get(term, 0) + _weighted(values, group).double().sum()
        if not self.task.is_replayable():
            counts = self._with_all_names(counts)
        self.dist.all_reduce(list(counts.values()))
        return {term: torch.where(count > 0, count, 1).float() for term, count in counts.items()}

    def _batch_losses(self, first: Outputs, groups: list[Batch], shares: Shares) -> Batch:
        """Compute the terms that need the global batch, and return their gradient at this worker's outputs.

        Later groups run here without a graph and again when their turn comes, so memory stays that of one group.
        """
        with torch.no_grad():
            later = [group | self._forward(group, index) for index, group in enumerate(groups) if index]
            own = [groups[0] | first, *later]
            keys = [*self.task.gathered, *own[0].keys() & {"importance"}]
            gathered = {key: self.dist.interleave(interleaved([each[key] for each in own])) for key in keys}
        outputs = {
            key: value.requires_grad_() for key, value in gathered.items() if key in first and first[key].requires_grad
        }
        terms = self.task.batch_losses(gathered)
        if self.dist.is_rank_zero:
            shares.by_slot += sample_losses(self.task, terms, {})
        means = {term: _weighted(values, gathered).mean() for term, values in terms.items()}
        for term, mean in means.items():
            shares.add(self.task, term, mean * self.dist.is_rank_zero)
        losses = {term: mean for term, mean in means.items() if term not in self.task.readings}
        if not (losses and outputs):
            return {}
        pulls = torch.autograd.grad(list(losses.values()), list(outputs.values()), materialize_grads=True)
        return {key: pull[self.dist.rank :: self.dist.world_size] for key, pull in zip(outputs, pulls, strict=True)}
