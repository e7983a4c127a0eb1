"""A task's loss over the global batch, however that is cut into ranks and micro-batches: sum first, then divide."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from raytrain.data.batch import Batch
from raytrain.distributed.context import DistributedContext, interleaved
from raytrain.tasks.base import LABELLED, Outputs, Task

IMPORTANCE = "importance"
"""In a batch drawn with `skip_easy`: each sample's weight."""


def is_graph_safe(task: Task) -> bool:
    """A subclass may have added Python logic, so `replayable` is not inherited."""
    return bool(vars(type(task)).get("replayable"))


def sample_losses(task: Task, terms: Mapping[str, Tensor], counts: Mapping[str, Tensor], batch: Batch) -> Tensor | int:
    """How hard each sample is: the sum of its terms, each divided by the sample's count."""
    return sum(
        _if_labelled(values.detach() / counts[term].clamp(min=1) if term in counts else values.detach(), batch)
        for term, values in terms.items()
        if term not in task.readings
    )


class GlobalLoss:
    """Holds this rank's part of each term, until `local_sums` are all-reduced."""

    def __init__(self, task: Task, micro_batches: Sequence[Batch], dist: DistributedContext) -> None:
        self.task, self.micro_batches, self.dist = task, micro_batches, dist
        self.terms: dict[str, Tensor] = {}
        """The readings among them."""
        self.per_sample = torch.zeros(task.input.spec.batch, device=dist.device)
        self.has_labels: Tensor | None = None
        """Whether any sample of the global batch is labelled, for a task that lacks some labels."""
        self._counts = self._global_counts()
        self._output_grads: Outputs = {}
        """Of the terms that compare samples, at this rank's outputs."""

    def add_micro_batch(self, outputs: Outputs, index: int) -> Tensor:
        """Returns the scalar whose gradient is this micro-batch's part of the global loss's."""
        batch, local_count, world_size = self.micro_batches[index], len(self.micro_batches), self.dist.world_size
        terms = self.task.losses(outputs, batch)
        if IMPORTANCE in batch:  # only skipping remembers each sample's loss
            slots = slice(self.dist.rank + index * world_size, None, local_count * world_size)
            self.per_sample[slots] += sample_losses(self.task, terms, self.task.counts(batch), batch)
        objective = torch.zeros((), device=self.dist.device)
        for term, values in terms.items():
            loss = _weighted(values, batch).sum() / self._count_of(term)
            self._add(term, loss)
            if term not in self.task.readings:
                objective = objective + loss
        for name, output_grad in self._output_grads.items():
            objective = objective + (outputs[name] * output_grad[index::local_count]).sum()
        return objective

    def add_batch_terms(self, outputs: Sequence[Outputs]) -> None:
        """Compute the terms that compare samples on the all-gathered batch, given each micro-batch's outputs."""
        local = [batch | batch_outputs for batch, batch_outputs in zip(self.micro_batches, outputs, strict=True)]
        names = [*self.task.gathered, *(name for name in (IMPORTANCE, LABELLED) if name in local[0])]
        with torch.no_grad():
            gathered = {name: self.dist.all_gather(interleaved([batch[name] for batch in local])) for name in names}
        trained = [name for name in names if name in outputs[0] and outputs[0][name].requires_grad]
        leaves = [gathered[name].requires_grad_() for name in trained]
        terms = self.task.batch_losses(gathered)
        if self.dist.is_rank_zero:  # every rank has these whole, and the all-reduce must count them once
            self.per_sample += sample_losses(self.task, terms, {}, gathered)
        means = {term: _weighted(values, gathered).mean() for term, values in terms.items()}
        if LABELLED in gathered:
            means = {term: mean * len(self.per_sample) / self._counts[LABELLED] for term, mean in means.items()}
        for term, mean in means.items():
            self._add(term, mean * self.dist.is_rank_zero)
        losses = [mean for term, mean in means.items() if term not in self.task.readings]
        if losses and leaves:
            for name, grad in zip(trained, torch.autograd.grad(losses, leaves, materialize_grads=True), strict=True):
                self._output_grads[name] = grad[self.dist.rank :: self.dist.world_size]

    def local_sums(self) -> list[Tensor]:
        self.terms = self._on_all_ranks(self.terms)
        return [*self.terms.values(), self.per_sample]

    def total(self) -> Tensor:
        losses = list(self._losses().values())
        return torch.stack(losses).sum() if losses else self.per_sample.new_zeros(()).double()

    def metrics(self) -> dict[str, Tensor]:
        losses = self._losses()
        by_term = {f"{term}_loss": loss for term, loss in losses.items()} if len(losses) > 1 else {}
        return {
            "loss": self.total(),
            **by_term,
            **{term: self.terms[term] for term in self.terms if term not in losses},
        }

    def _losses(self) -> dict[str, Tensor]:
        return {term: value for term, value in self.terms.items() if term not in self.task.readings}

    def _count_of(self, term: str) -> Tensor | int:
        """By default the labelled samples."""
        return self._counts.get(term, self._counts.get(LABELLED, len(self.per_sample)))

    def _add(self, term: str, value: Tensor) -> None:
        self.terms[term] = self.terms.get(term, 0) + value.detach().double()

    def _global_counts(self) -> dict[str, Tensor]:
        counts: dict[str, Tensor] = {}
        for batch in self.micro_batches:
            for term, values in self.task.counts(batch).items():
                counts[term] = counts.get(term, 0) + _weighted(values, batch).double().sum()
            if LABELLED in batch:
                counts[LABELLED] = counts.get(LABELLED, 0) + batch[LABELLED].double().sum()
        counts = self._on_all_ranks(counts)
        self.dist.all_reduce(list(counts.values()))
        self.has_labels = counts[LABELLED] > 0 if LABELLED in counts else None
        return {term: torch.where(count > 0, count, 1).float() for term, count in counts.items()}

    def _on_all_ranks(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        """An all-reduce matches tensors by position, but a task with Python logic may name other terms on each rank."""
        if is_graph_safe(self.task):
            return sums
        return {term: sums.get(term, self.per_sample.new_zeros(()).double()) for term in self.dist.union(sums)}


def _weighted(values: Tensor, batch: Batch) -> Tensor:
    return _if_labelled(values * batch[IMPORTANCE] if IMPORTANCE in batch else values, batch)


def _if_labelled(values: Tensor, batch: Batch) -> Tensor:
    return torch.where(batch[LABELLED], values, 0) if LABELLED in batch else values
