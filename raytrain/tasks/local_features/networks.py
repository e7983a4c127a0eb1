"""The detector, the orientation and the descriptor, and the crops that chain them. Patches reach from -1 to 1."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.tasks.layers import Layer, trunc_normal_init
from raytrain.tasks.local_features.spec import LocalFeaturesSpec

DETECTOR_SIDE, DETECTOR_KERNEL, CROP_SIDE = 48, 25, 64
_MARGIN = 17  # of the detector's input, so that a rotated crop at any position that it can give fits the patch
_LEGACY = {"kp": (116.437, 88.083), "ori": (116.437, 88.083), "desc": (110.754, 61.537)}


def crop(
    patches: Tensor, side: int, share: float | Tensor, centres: Tensor | None = None, rotations: Tensor | None = None
) -> Tensor:
    """Bilinear and differentiable. `rotations` are rows of cosine and sine."""
    steps = torch.linspace(-1, 1, side, device=patches.device)
    rotations = functional.pad(torch.ones_like(patches[:, 0, 0, :1]), (0, 1)) if rotations is None else rotations
    along = share * rotations
    across = torch.stack([-along[:, 1], along[:, 0]], 1)
    columns = steps[:, None] * along[:, None] + (0 if centres is None else centres[:, None])
    grid = columns[:, None] + (steps[:, None] * across[:, None])[:, :, None]
    return functional.grid_sample(patches, grid, padding_mode="border", align_corners=True)


def ghh(values: Tensor) -> Tensor:
    """Generalised hinging hyperplanes: of each 16 channels, the maxima of four runs of four, with alternating signs."""
    maxima = values.movedim(1, -1).unflatten(-1, (-1, 4, 4)).max(-1).values
    return (maxima[..., 0] - maxima[..., 1] + maxima[..., 2] - maxima[..., 3]).movedim(-1, 1)


class InputNorm(nn.Module):
    spread: Tensor

    def __init__(self, spec: LocalFeaturesSpec, module: str, of_dataset: list[float]) -> None:
        super().__init__()
        self.kind = "patch" if module == "desc" and spec.descriptor == "l2net" else spec.input_norm
        known = {"legacy": _LEGACY[module], "dataset": of_dataset}
        self.register_buffer("spread", torch.tensor(known.get(self.kind, (128.0, 128.0))))
        self.norm = nn.BatchNorm2d(1, affine=False) if self.kind == "batch" else nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        if self.kind == "patch":
            return functional.layer_norm(pixels, pixels.shape[1:], eps=1.0)
        return self.norm((pixels - self.spread[0]) / self.spread[1])


class Detector(nn.Module):
    def __init__(self, spec: LocalFeaturesSpec, of_dataset: list[float]) -> None:
        super().__init__()
        self.input, self.strength = InputNorm(spec, "kp", of_dataset), spec.softargmax
        self.conv = _initialised(nn.Conv2d(1, 16, DETECTOR_KERNEL))

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Position and score."""
        # Only the part that the map's middle 14 x 14 cells see is cut out: a third of the work.
        side = DETECTOR_SIDE - 2 * _MARGIN + DETECTOR_KERNEL - 1
        pixels = self.input(crop(patches, side, (side - 1) / (DETECTOR_SIDE - 1)))
        cells = side - DETECTOR_KERNEL + 1
        with torch.autocast(pixels.device.type, enabled=False):
            scores = ghh(_banded(pixels[:, 0], self.conv.weight[:, 0]) + self.conv.get_parameter("bias")[:, None, None])
        return self.peak(scores.view(-1, cells, cells))

    def peak(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        sharp = abs(self.strength) * scores.flatten(1)
        weights = sharp.softmax(1).view_as(scores)
        coordinates = (torch.arange(scores.shape[1], device=scores.device) + _MARGIN) / ((DETECTOR_SIDE - 1) / 2) - 1
        position = torch.stack([(weights.sum(1) * coordinates).sum(1), (weights.sum(2) * coordinates).sum(1)], 1)
        if self.strength < 0:
            return position, scores.amax((1, 2))
        return position, (sharp.logsumexp(1) - math.log(sharp.shape[1])) / self.strength

    def dense(self, image: Tensor) -> Tensor:
        """The score of each pixel of an H x W image that is 12 or more from its border."""
        kernels = functional.pad(self.conv.weight, (0, 3, 0, 3))
        # Sixteen shifted copies, on the image folded four times: a convolution of one channel would be slow.
        shifted = torch.cat([kernels.roll((dy, dx), (2, 3)) for dy in range(4) for dx in range(4)])
        height, width = image.shape
        padded = functional.pad(self.input(image[None, None]), (0, -width % 4, 0, -height % 4))
        folded = functional.pixel_unshuffle(padded, 4).contiguous(memory_format=torch.channels_last)
        biases = self.conv.get_parameter("bias").repeat(16)
        responses = functional.conv2d(folded, functional.pixel_unshuffle(shifted, 4), biases)
        by_cell = responses.permute(0, 2, 3, 1).flatten(0, 2)[:, None]
        maxima = functional.max_pool1d(by_cell, 4).view(*responses.shape[2:], 16, 4)
        scores = maxima[..., 0] - maxima[..., 1] + maxima[..., 2] - maxima[..., 3]
        scores = functional.pixel_shuffle(scores.permute(2, 0, 1), 4)[0]
        return scores[: height - DETECTOR_KERNEL + 1, : width - DETECTOR_KERNEL + 1]


def _banded(images: Tensor, kernels: Tensor) -> Tensor:
    """A convolution of N x H x W images of one channel, as one whose channels are the image's columns."""
    (count, side, _), width = kernels.shape, images.shape[2]
    positions = width - side + 1
    bands = torch.stack([functional.pad(kernels, (start, positions - 1 - start)) for start in range(positions)])
    rows = images[:, :, None].permute(0, 3, 1, 2)
    responses = functional.conv2d(rows, bands.flatten(0, 1).transpose(1, 2)[..., None])
    return responses[..., 0].unflatten(1, (positions, count)).permute(0, 2, 3, 1)


class Orientation(nn.Module):
    def __init__(self, spec: LocalFeaturesSpec, of_dataset: list[float]) -> None:
        super().__init__()
        self.input, self.convs = InputNorm(spec, "ori", of_dataset), nn.Sequential()
        for inputs, outputs, kernel in ((1, 10, 5), (10, 20, 5), (20, 50, 3)):
            # The ReLU follows the pooling: the same values for a quarter of the work.
            conv = _initialised(nn.Conv2d(inputs, outputs, kernel))
            self.convs.extend([conv, _norm(spec, outputs), nn.MaxPool2d(2), nn.ReLU()])
        self.dense = nn.ModuleList(_initialised(nn.Linear(*sizes)) for sizes in ((1250, 1600), (100, 32)))
        self.norms = nn.ModuleList(_norm(spec, width, nn.BatchNorm1d) for width in (1600, 32))

    def forward(self, patches: Tensor, centres: Tensor) -> Tensor:
        """Cosine and sine."""
        pixels = self.input(crop(patches, CROP_SIDE, 0.5, centres))
        values = self.convs(channels_last(pixels)).flatten(1)
        for dense, norm in zip(self.dense, self.norms, strict=True):
            values = ghh(norm(dense(values)))
        return as_rotation(values.float())


def as_rotation(values: Tensor) -> Tensor:
    values = values / values.abs().amax(1, keepdim=True).clamp(min=1e-10)
    return functional.normalize(values + torch.where(values < 0, -1e-3, 1e-3))


class Descriptor(nn.Module):
    def __init__(self, spec: LocalFeaturesSpec, of_dataset: list[float]) -> None:
        super().__init__()
        self.is_unit, self.input = spec.descriptor == "l2net", InputNorm(spec, "desc", of_dataset)
        self.side, self.layers = (CROP_SIDE // 2, _l2net(spec.width)) if self.is_unit else (CROP_SIDE, _lift(spec))

    def forward(
        self, patches: Tensor, centres: Tensor, rotations: Tensor | None, share: float | Tensor = 0.5
    ) -> Tensor:
        pixels = self.input(crop(patches, self.side, share, centres, rotations))
        values = self.layers(channels_last(pixels)).flatten(1).float()
        return functional.normalize(values) if self.is_unit else values


def _lift(spec: LocalFeaturesSpec) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs, kernel, window in ((1, 32, 7, 2), (32, 64, 6, 3), (64, 128, 5, 4)):
        pool = {"average": nn.AvgPool2d, "max": nn.MaxPool2d, "l2": _L2Pool}[spec.pooling](window)
        activation = nn.ReLU(inplace=True) if spec.activation == "relu" else nn.Tanh()
        layers.extend([_initialised(nn.Conv2d(inputs, outputs, kernel)), _norm(spec, outputs), activation, pool])
    return layers


def _l2net(width: int) -> nn.Sequential:
    """Tian, Fan and Wu, 2017."""
    layers, inputs = nn.Sequential(), 1
    for outputs, stride in ((width, 1), (width, 1), (2 * width, 2), (2 * width, 1), (4 * width, 2), (4 * width, 1)):
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        inputs = outputs
        layers.extend([conv, nn.BatchNorm2d(outputs, affine=False), nn.ReLU(inplace=True)])
    return layers.extend([nn.Flatten(), nn.Linear(64 * inputs, 128, bias=False), nn.BatchNorm1d(128, affine=False)])


class _L2Pool(nn.AvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        return (super().forward(input.square()) * self.kernel_size**2 + 1e-12).sqrt()  # type: ignore[operator]


def _norm(
    spec: LocalFeaturesSpec, channels: int, kind: type[nn.BatchNorm1d | nn.BatchNorm2d] = nn.BatchNorm2d
) -> nn.Module:
    return kind(channels, affine=False) if spec.batch_norm else nn.Identity()


def _initialised(layer: Layer) -> Layer:
    return trunc_normal_init(layer, 2 / layer.weight[0].numel())  # without a root, as published


def channels_last(pixels: Tensor) -> Tensor:
    """With one channel the layout is ambiguous, and the layers after would take the slower one."""
    return pixels[:, 0, :, :, None].permute(0, 3, 1, 2)
