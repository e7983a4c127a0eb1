"""Augmentation and normalisation of whole batches on the training device.

Each sample brings its own uniform draws from the plan, so its result does not depend on the batch around it.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from raytrain.data import warp
from raytrain.data.batch import Batch
from raytrain.data.fields import Field
from raytrain.recipe.task_spec import TaskSpec

DRAWS = 9 + warp.DRAWS
_COLOUR_DRAWS, _ERASE_DRAWS, _WARP_DRAWS = slice(0, 4), slice(4, 9), slice(9, DRAWS)
_LUMA = (0.299, 0.587, 0.114)
_RESOLUTION_STEP = 16  # every new size costs a search for kernels


class Normalizer(nn.Module):
    """uint8 N x H x W x 3 images become the encoder's input, or their `centre` does."""

    mean: Tensor
    gain: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], centre: warp.Size | None) -> None:
        super().__init__()
        self.centre = centre
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("gain", 1 / (255 * torch.tensor(std).view(3, 1, 1)), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.centre:
            top, left = ((side - kept) // 2 for side, kept in zip(images.shape[1:3], self.centre, strict=True))
            images = images[:, top : top + self.centre[0], left : left + self.centre[1]]
        return self.scaled(_planes(images)).contiguous(memory_format=torch.channels_last)

    def scaled(self, planes: Tensor) -> Tensor:
        return planes.sub_(self.mean).mul_(self.gain)


class Augmenter:
    """One geometric transform per sample moves its image and every field that has a geometry."""

    def __init__(
        self, spec: TaskSpec, fields: Mapping[str, Field], normalizer: Normalizer, device: torch.device
    ) -> None:
        self.spec, self.crop, self.normalizer = spec.augment, spec.crop, normalizer.to(device)
        self.moving = {name: field for name, field in fields.items() if field.geometry}
        self._grey = torch.tensor([_LUMA] * 3, device=device)
        self._chroma = torch.eye(3, device=device) - self._grey
        # A quarter turn about the grey axis that keeps luma.
        cross = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]], device=device) / math.sqrt(3)
        self._quarter_turn = self._chroma @ cross

    def __call__(self, batch: Batch, resolution: float = 1.0) -> Batch:
        """The result also says which samples were `mirrored`."""
        spec, draws = self.spec, batch["draws"]
        images = _planes(batch["image"])
        if spec.brightness or spec.contrast or any(spec.saturation) or spec.hue:
            images = self._recoloured(images, 2 * draws[:, _COLOUR_DRAWS] - 1)
        size = (images.shape[2], images.shape[3])
        patch = self.crop or size
        boxes = next((batch[name] for name, field in self.moving.items() if field.geometry == "boxes"), None)
        change = warp.Warp(spec, draws[:, _WARP_DRAWS], size, patch, _shrunk(patch, resolution), boxes)
        images = change.images(self.normalizer.scaled(images))
        if spec.erase:
            _erase(images, spec.erase, draws[:, _ERASE_DRAWS])
        moved = {name: change.moved(batch[name], field) for name, field in self.moving.items()}
        images = images.contiguous(memory_format=torch.channels_last)
        return batch | moved | {"image": images, "mirrored": change.mirrored}

    def _recoloured(self, images: Tensor, signed: Tensor) -> Tensor:
        """Brightness, contrast, saturation and hue are all linear, so one 3x3 matrix and offset per sample do them."""
        spec, pixels = self.spec, images.flatten(2)
        brightness, contrast, saturation, hue = signed[:, :, None, None].unbind(1)
        contrast, angle = 1 + spec.contrast * contrast, 2 * math.pi * spec.hue * hue
        chroma = angle.cos() * self._chroma + angle.sin() * self._quarter_turn
        less, more = spec.saturation
        matrix = contrast * (self._grey + (1 + (more - less + (more + less) * saturation) / 2) * chroma)
        mean_luma = (self._grey[:1].T * pixels.mean(2, keepdim=True)).sum(1, keepdim=True)
        offset = (1 - contrast) * mean_luma + 255 * spec.brightness * brightness
        return torch.baddbmm(offset, matrix, pixels).clamp_(0, 255).view_as(images)


def _shrunk(size: warp.Size, share: float) -> warp.Size:
    longest = max(1, round(share * max(size) / _RESOLUTION_STEP)) * _RESOLUTION_STEP
    share = 1 if share == 1 else min(1, longest / max(size))
    return max(1, round(share * size[0])), max(1, round(share * size[1]))


def _planes(images: Tensor) -> Tensor:
    """uint8 N x H x W x 3 as floats with a plane per channel, where per-channel arithmetic vectorises."""
    return images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def _erase(images: Tensor, chance: float, draws: Tensor) -> None:
    """Blank a rectangle of 2% to 33% of the area, with sides in a ratio of up to 3.3."""
    happens, area, aspect, top, left = draws[:, :, None].unbind(1)
    area, aspect = (0.02 + 0.31 * area) * (happens < chance), (math.log(3.3) * (2 * aspect - 1)).exp()

    def covered(side: Tensor, start: Tensor, pixels: int) -> Tensor:
        side = side.sqrt().clamp(max=1)
        centres = (torch.arange(pixels, device=images.device) + 0.5) / pixels - start * (1 - side)
        return (centres >= 0) & (centres < side)

    rows, columns = covered(area * aspect, top, images.shape[2]), covered(area / aspect, left, images.shape[3])
    images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)
