"""An exponential moving average (EMA) of the weights."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from raytrain.checkpoint.stateful import copy_state
from raytrain.models.multitask import MultiTaskModel


class ModelEMA:
    """Without a decay it stands for the live weights, and costs nothing."""

    def __init__(self, model: MultiTaskModel, decay: float | None) -> None:
        self.model, self.decay = model, decay
        self._changed_by = {task: _changed_by(model, task) if decay else [] for task in model.tasks}
        self._averages = {tensor: tensor.detach().clone() for tensor in self._tensors_of(model.tasks)}

    @torch.no_grad()
    def update(self, tasks: Collection[str], step: int) -> None:
        """Only what a step of these tasks changed, so that an idle head is untouched."""
        if self.decay and (live := self._tensors_of(tasks)):
            decay = min(self.decay, (1 + step) / (10 + step))  # so that the initial weights are soon forgotten
            torch._foreach_lerp_([self._averages[tensor] for tensor in live], live, 1 - decay)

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
    parameters = model.trainable_parameters(model.parts_of([task])).values()
    return [*parameters, *(stats.running for stats in model.norm_stats_of([task]) if len(stats.running))]
