"""Batch-norm running statistics that are kept per task, and do not depend on the worker count.

The layers' buffers are views of one flat tensor, and their momentum is 1, so a training pass leaves exactly its own
batch statistics there. The step averages those over all forward groups and only then moves the kept statistics.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_DEFAULT_MOMENTUM = 0.1


class NormStats:
    def __init__(self, part: nn.Module, owners: Iterable[str], frozen: set[nn.Module], device: torch.device) -> None:
        layers = {
            name: layer
            for name, layer in part.named_modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats
        }
        self.live = torch.zeros(sum(2 * layer.num_features for layer in layers.values()), device=device)
        self._momentum = torch.zeros_like(self.live)
        self._places: dict[str, slice] = {}
        start = 0
        for name, layer in layers.items():
            for buffer in ("running_mean", "running_var"):
                place = self._places[f"{name}.{buffer}"] = slice(start, start + layer.num_features)
                setattr(layer, buffer, self.live[place].copy_(getattr(layer, buffer)))
                self._momentum[place] = 0 if layer in frozen else layer.momentum or _DEFAULT_MOMENTUM
                start = place.stop
            layer.momentum, layer.num_batches_tracked = 1.0, None
        self.kept = {owner: self.live.clone() for owner in owners}

    def use(self, owner: str) -> None:
        self.live.copy_(self.kept[owner])

    def update(self, owner: str, observed: Tensor, accepted: Tensor) -> None:
        kept = self.kept[owner]
        kept.copy_(torch.where(accepted & (self._momentum > 0), kept.lerp(observed.float(), self._momentum), kept))

    def named(self, owner: str) -> dict[str, Tensor]:
        return {name: self.kept[owner][place] for name, place in self._places.items()}
