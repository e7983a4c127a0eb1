"""An exponential moving average (EMA) of the weights."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from raytrain.checkpoint.stateful import copy_state
from raytrain.models.multitask import MultiTaskModel
from raytrain.models.norm_stats import NormStats


class ModelEMA:
    """Without a decay it stands for the live weights, and costs nothing."""

    def __init__(self, model: MultiTaskModel, decay: float | None) -> None:
        self.model, self.decay = model, decay
        self._changed_by = {task: _changed_by(model, task) if decay else [] for task in model.tasks}
        self._of_head = {task: _of_head(model, task) for task in model.tasks}
        self._averages = {tensor: tensor.detach().clone() for tensor in self._tensors_of(model.tasks)}

    @torch.no_grad()
    def update(self, tasks: Collection[str], step: int, has_labels: Mapping[str, Tensor]) -> None:
        """Only what this step changed, so that an idle head is untouched."""
        if not self.decay:
            return
        weight = 1 - min(self.decay, (1 + step) / (10 + step))  # so that the initial weights are soon forgotten
        gated = {tensor for task in has_labels for tensor in self._of_head[task]}
        if live := [tensor for tensor in self._tensors_of(tasks) if tensor not in gated]:
            torch._foreach_lerp_([self._averages[tensor] for tensor in live], live, weight)
        for task, is_labelled in has_labels.items():
            if live := self._of_head[task]:
                averages = [self._averages[tensor] for tensor in live]
                torch._foreach_add_(
                    averages, torch._foreach_mul(torch._foreach_sub(live, averages), weight * is_labelled)
                )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the averages."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        """That of the averaged model."""
        return {name: tensor.detach() for name, tensor in self.model.state_dict_with(self._averages).items()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        copy_state(self.state_dict(), saved)

    def _tensors_of(self, tasks: Collection[str]) -> list[Tensor]:
        return list(dict.fromkeys(tensor for task in tasks for tensor in self._changed_by[task]))

    @torch.no_grad()
    def _swap(self) -> None:
        for tensor, average in self._averages.items():
            self._averages[tensor] = tensor.clone()
            tensor.copy_(average)


def _changed_by(model: MultiTaskModel, task: str) -> list[Tensor]:
    return _changing(model, model.parts_of([task]), model.norm_stats_of([task]))


def _of_head(model: MultiTaskModel, task: str) -> list[Tensor]:
    return _changing(model, [f"heads.{task}"], [model.head_norm_stats(task)])


def _changing(model: MultiTaskModel, parts: list[str], norm_stats: list[NormStats]) -> list[Tensor]:
    return [*model.trainable_parameters(parts).values(), *(stats.running for stats in norm_stats if len(stats.running))]
