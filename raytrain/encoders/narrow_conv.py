"""Faster CPU convolutions on maps only a few pixels wide, as the last stages have for small inputs.

oneDNN reuses each weight along a map's rows, so rows of two pixels run at a third of its speed. Making the batch the
innermost axis of a 3-D convolution gives it long rows, and the same sums.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_WIDTH = 4
_MIN_CHANNELS = 128


class NarrowConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        batch, channels, height, width = input.shape
        # In bfloat16, oneDNN's weight gradient is wrong for a map of width 1 at stride 2, and in 3-D for a depth of 2.
        if width == 1 and self.stride[1] > 1 and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                bias = None if self.bias is None else self.bias.float()
                return self._conv_forward(input.float(), self.weight.float(), bias).to(torch.get_autocast_dtype("cpu"))
        width = -(-width // self.stride[1])
        if height < 3 or width > _MAX_WIDTH or batch < 4 * width or batch % 2 or channels < _MIN_CHANNELS:
            return super().forward(input)
        # Two halves, because torch keeps a small batch of one away from oneDNN.
        halves = input.unflatten(0, (2, -1)).permute(0, 2, 3, 4, 1).contiguous(memory_format=torch.channels_last_3d)
        kernel = self.weight.permute(0, 2, 3, 1)[:, :, :, None].permute(0, 4, 1, 2, 3)
        output = functional.conv3d(halves, kernel, self.bias, (*self.stride, 1), (*self.padding, 0))
        return output.permute(0, 4, 2, 3, 1).flatten(0, 1).permute(0, 3, 1, 2)


def use_narrow_convolutions(network: nn.Module) -> None:
    """Names and weights stay as they are."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            form = (layer.kernel_size, layer.groups, layer.dilation, layer.padding, layer.padding_mode)
            if form == ((3, 3), 1, (1, 1), (1, 1), "zeros"):
                layer.__class__ = NarrowConv2d
