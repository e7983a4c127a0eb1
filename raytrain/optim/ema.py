"""A moving average of the weights (EMA)."""

import contextlib
from collections.abc import Collection, Iterator

import torch

from raytrain.models.multitask import Model


class ModelEMA:
    """Without a decay it is the live weights, and costs nothing."""

    def __init__(self, model: Model, tasks: Collection[str], decay: float | None) -> None:
        self.model, self.decay = model, decay
        self._live = model.changing(tasks) if decay else []
        self._averages = {each.data_ptr(): each.clone() for each in self._live if each.numel()}

    def update(self, tasks: Collection[str], step: int) -> None:
        if self.decay:
            live = [each for each in self.model.changing(tasks) if each.numel()]
            decay = min(self.decay, (1 + step) / (10 + step))  # so that the first weights are soon forgotten
            torch._foreach_lerp_([self._averages[each.data_ptr()] for each in live], live, 1 - decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the averages, and what is written to it becomes the averages."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for each in self._live:
            if each.numel():
                before = each.clone()
                each.copy_(self._averages[each.data_ptr()])
                self._averages[each.data_ptr()] = before
