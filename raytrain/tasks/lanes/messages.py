"""Message passing: each slice of a map adds the ReLU of a convolution of the slice before it, already updated.

Autograd would copy the whole map's gradient for every slice, and make a weight gradient for each. Here the slices
lie one after another in memory, both sweeps work in place, and the weight gradient is one convolution.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

Sweep = Callable[[Tensor, Tensor, Tensor, range], None]


class MessagePassing(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        std = math.sqrt(2 / (kernel * channels * channels * 5))
        self.down, self.up, self.right, self.left = (
            nn.Parameter(std * torch.randn(channels, channels, 1, kernel)) for _ in range(4)
        )

    def forward(self, maps: Tensor) -> Tensor:
        device = maps.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else maps.dtype
        passed = _traceable if torch.compiler.is_exporting() else _Passed.apply
        with torch.autocast(device, enabled=False):
            rows = maps.to(dtype).permute(2, 0, 3, 1)  # slices x batch x along x channels
            rows = passed(passed(rows, self.down.to(dtype), False), self.up.to(dtype), True)
            columns = passed(passed(rows.transpose(0, 2), self.right.to(dtype), False), self.left.to(dtype), True)
        return columns.permute(1, 3, 2, 0).contiguous(memory_format=torch.channels_last)


def _as_images(slices: Tensor) -> Tensor:
    """... x batch x along x channels, seen as images of one row."""
    return slices.unsqueeze(-3).movedim(-1, -3)


def _convolve(image: Tensor, kernel: Tensor) -> Tensor:
    return functional.conv2d(image, kernel, padding=(0, kernel.shape[3] // 2))


def _receivers(count: int, backwards: bool) -> range:
    return range(count - 2, -1, -1) if backwards else range(1, count)


def _send(slices: Tensor, kernel: Tensor, messages: Tensor, order: range) -> None:
    images, sent = _as_images(slices).unbind(), _as_images(messages).unbind()
    for index in order:
        images[index].add_(torch.clamp(_convolve(images[index - order.step], kernel), min=0, out=sent[index]))


def _send_back(gradients: Tensor, kernel: Tensor, messages: Tensor, order: range) -> None:
    """Leaves the gradient of each convolution in the place of its message."""
    grads, sent = _as_images(gradients).unbind(), _as_images(messages).unbind()
    for index in reversed(order):
        grads[index - order.step].add_(_convolve(sent[index].sign_().mul_(grads[index]), kernel))


class _Passed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slices: Tensor, kernel: Tensor, backwards: bool) -> Tensor:
        slices = slices.clone(memory_format=torch.contiguous_format)
        ctx.order = _receivers(len(slices), backwards)
        messages = torch.empty_like(slices)
        # Predictions run on several threads, which could not share a graph's buffers.
        _sweep(_send, slices, kernel, messages, ctx.order, replayed=any(ctx.needs_input_grad))
        ctx.save_for_backward(slices, kernel, messages)
        return slices

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        slices, kernel, messages = ctx.saved_tensors
        order = ctx.order
        gradients, messages = gradients.clone(memory_format=torch.contiguous_format), messages.clone()
        _sweep(_send_back, gradients, kernel.transpose(0, 1).flip(3), messages, order, replayed=True)
        senders, receivers = (slices[:-1], messages[1:]) if order.step > 0 else (slices[1:], messages[:-1])
        inputs, outputs = (tensor.flatten(0, 1)[None].movedim(3, 1) for tensor in (senders, receivers))
        if not order:
            return gradients, torch.zeros_like(kernel), None
        return gradients, conv2d_weight(inputs, kernel.shape, outputs, padding=(0, kernel.shape[3] // 2)), None


def _sweep(sweep: Sweep, values: Tensor, kernel: Tensor, messages: Tensor, order: range, replayed: bool) -> None:
    kernel = kernel.contiguous(memory_format=torch.channels_last)
    if not (values.is_cuda and replayed and order) or torch.cuda.is_current_stream_capturing():
        return sweep(values, kernel, messages, order)
    graph, buffers = _recorded(sweep, values.shape, kernel.shape, values.dtype, values.device, order)
    torch._foreach_copy_(buffers, [values, kernel, messages])
    graph.replay()
    torch._foreach_copy_([values, messages], buffers[::2])


@functools.lru_cache(maxsize=32)
def _recorded(
    sweep: Sweep, shape: torch.Size, kernel: torch.Size, dtype: torch.dtype, device: torch.device, order: range
) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    """A sweep is hundreds of tiny kernels, which a GPU runs faster than the host can launch them."""
    values, weights, messages = (torch.zeros(size, dtype=dtype, device=device) for size in (shape, kernel, shape))
    weights = weights.contiguous(memory_format=torch.channels_last)
    graph = torch.cuda.CUDAGraph()
    sweep(values, weights, messages, order)  # cuDNN cannot choose its algorithm during a capture
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        sweep(values, weights, messages, order)
    return graph, [values, weights, messages]


def _traceable(slices: Tensor, kernel: Tensor, backwards: bool) -> Tensor:
    """For exporters, which cannot follow writes to views."""
    images, order = list(_as_images(slices).unbind()), _receivers(slices.shape[0], backwards)
    for index in order:
        images[index] = images[index] + _convolve(images[index - order.step], kernel).relu()
    return torch.stack(images).squeeze(3).transpose(2, 3)
