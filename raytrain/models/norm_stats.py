"""Batch-norm running statistics that are kept per input, and do not depend on the world size.

The layers' own buffers are only a workspace. Their momentum is 1, so a training pass leaves exactly its batch's
statistics there. The step averages those over all micro-batches and ranks, and only then moves the running statistics.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_DEFAULT_MOMENTUM = 0.1


def tracking_layers(module: nn.Module) -> dict[str, _BatchNorm]:
    layers = module.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, _BatchNorm) and layer.track_running_stats}


class NormStats(nn.Module):
    """One set of running means and variances for an encoder or a head, as one flat tensor."""

    running: Tensor
    momentum: Tensor

    def __init__(self, part: nn.Module, prefixes: Sequence[str]) -> None:
        """A checkpoint holds the set under each of `prefixes`."""
        super().__init__()
        self._prefixes = prefixes
        self._slots = {
            f"{name}.{buffer}": (layer, buffer)
            for name, layer in tracking_layers(part).items()
            for buffer in ("running_mean", "running_var")
        }
        self._sizes = [layer.num_features for layer, _ in self._slots.values()]
        self.register_buffer("running", torch.cat([torch.zeros(0), *self._layer_buffers()]))
        self.register_buffer("momentum", torch.zeros_like(self.running))
        for (layer, _), momentum in zip(self._slots.values(), self._by_layer(self.momentum), strict=True):
            momentum.fill_(layer.momentum or _DEFAULT_MOMENTUM)

    def freeze(self, layers: Collection[nn.Module]) -> None:
        for (layer, _), momentum in zip(self._slots.values(), self._by_layer(self.momentum), strict=True):
            if layer in layers:
                momentum.zero_()

    def copy_to_layers(self) -> None:
        if self._slots:
            torch._foreach_copy_(self._layer_buffers(), self._by_layer(self.running))

    def of_last_batch(self) -> Tensor:
        return torch.cat(self._layer_buffers()) if self._slots else self.running

    def update(self, batch_stats: Tensor, is_finite: Tensor) -> None:
        moved = self.running.lerp(batch_stats.float(), self.momentum)
        self.running.copy_(torch.where(is_finite & (self.momentum > 0), moved, self.running))

    def named_views(self, running: Tensor) -> dict[str, Tensor]:
        """Of `self.running` or its moving average, by the names of the layers' buffers."""
        views = dict(zip(self._slots, self._by_layer(running), strict=True))
        return {f"{prefix}.{name}": view for prefix in self._prefixes for name, view in views.items()}

    def _layer_buffers(self) -> list[Tensor]:
        return [getattr(layer, buffer) for layer, buffer in self._slots.values()]

    def _by_layer(self, flat: Tensor) -> list[Tensor]:
        return list(flat.split(self._sizes)) if self._sizes else []
