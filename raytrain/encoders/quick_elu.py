"""A faster ELU on CPU. torch's calls expm1, which is over ten times slower than exp2; the two differ by about 1e-7."""

import math
from typing import Any

import torch
from torch import Tensor, nn


class _InPlaceElu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        negative_part = values.clamp(max=0).float().mul_(math.log2(math.e)).exp2_().sub_(1)
        values.clamp_(min=negative_part.to(values.dtype))
        ctx.mark_dirty(values)
        ctx.save_for_backward(values)
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return ctx.saved_tensors[0].clamp(max=0).add_(1).mul_(grad_output)


class QuickElu(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        return _InPlaceElu.apply(input if self.inplace else input.clone())


def use_quick_elus(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.ELU and layer.alpha == 1:
            layer.__class__ = QuickElu
