"""Carries a head's tensors over to other classes, by the classes' names."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from raytrain.encoders.base import Features
from raytrain.tasks.base import Task


class ClassRows:
    """An axis that grows with the classes has rows for other things, such as a box, and then rows for each class."""

    def __init__(self, task: Task, features: Features, source_classes: Sequence[str]) -> None:
        self.count, self.source_count = len(task.classes), len(source_classes)
        in_source = {name: index for index, name in enumerate(source_classes)}
        self.pairs = [(index, in_source[name]) for index, name in enumerate(task.classes) if name in in_source]
        larger = copy.copy(task)
        larger.classes = [*task.classes, ""]
        with torch.random.fork_rng([]):
            self._larger_shapes = {name: tensor.shape for name, tensor in larger.head(features).state_dict().items()}

    def carried(self, name: str, source: Tensor, target: Tensor) -> Tensor:
        """`target` with the rows that `source` has for it; `source` itself if the classes do not shape it."""
        widths = [more - size for more, size in zip(self._larger_shapes[name], target.shape, strict=True)]
        expected = [
            size + width * (self.source_count - self.count) for size, width in zip(target.shape, widths, strict=True)
        ]
        if not any(widths) or list(source.shape) != expected:
            return source
        places = [self._rows(size, width) for size, width in zip(target.shape, widths, strict=True)]
        into, out_of = (torch.meshgrid(*side, indexing="ij") for side in zip(*places, strict=True))
        return target.detach().clone().index_put_(into, source[out_of].to(target.dtype))

    def _rows(self, size: int, width: int) -> tuple[Tensor, Tensor]:
        """Along one axis: places in the target, and those in the source that fill them."""
        others = size - width * self.count
        firsts = others + width * torch.tensor(self.pairs, dtype=torch.int64).reshape(-1, 2).T
        into, out_of = (
            torch.cat([torch.arange(others), (first[:, None] + torch.arange(width)).flatten()]) for first in firsts
        )
        return into, out_of
