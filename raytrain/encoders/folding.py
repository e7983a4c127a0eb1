"""Folds batch norms into the convolutions before them, which saves a pass over every map."""

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from raytrain.encoders.narrow_conv import NarrowConv2d

_CONVOLUTIONS = (nn.Conv2d, NarrowConv2d)  # other subclasses may transform their weights


class _Readers(TorchFunctionMode):
    """Records which functions read each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.of: dict[Tensor, list[object]] = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        result = function(*args, **kwargs or {})
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # asking for a shape reads no values
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor) and leaf in self.of:
                    self.of[leaf].append(function)
        return result


@torch.no_grad()
def fold_batch_norms(network: nn.Module, example: Tensor) -> None:
    """A pair is folded if, on `example`, each runs once and nothing but the norm reads the convolution's output."""
    readers = _Readers()
    producers, pairs, calls = {}, [], []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(layer)
        if type(layer) in _CONVOLUTIONS:
            producers[output], readers.of[output] = layer, []
        elif inputs[0] in producers:
            pairs.append((producers[inputs[0]], layer, inputs[0]))

    layers = [layer for layer in network.modules() if type(layer) in (*_CONVOLUTIONS, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    with readers:
        network(example)
    for hook in hooks:
        hook.remove()
    for conv, norm, conv_output in pairs:
        if calls.count(conv) == calls.count(norm) == len(readers.of[conv_output]) == 1 and norm.track_running_stats:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
            norm.__class__ = nn.Identity


def cast_convolutions(network: nn.Module, dtype: torch.dtype) -> None:
    """Once, where autocast would do it for every batch."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(dtype)
