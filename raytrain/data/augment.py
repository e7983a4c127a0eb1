"""Augmentation and normalisation of whole batches on the training device.

Each sample brings its own uniform draws from the plan, so its result does not depend on the batch around it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.data.decoders import IGNORE
from raytrain.data.device import Batch
from raytrain.recipe.task_spec import Augment

Geometry = Literal["mask", "points", "boxes"]
DRAWS = 14
_GEOMETRY_DRAWS, _COLOUR_DRAWS, _ERASE_DRAWS = slice(0, 5), slice(5, 9), slice(9, 14)
_LUMA = (0.299, 0.587, 0.114)


class Augmenter:
    """`geometry` names the targets that move with the image: masks, or pixel coordinates as (x, y) or x1 y1 x2 y2."""

    def __init__(
        self,
        spec: Augment,
        geometry: Mapping[str, Geometry],
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
    ) -> None:
        self.spec, self.geometry = spec, geometry
        self._mean = 255 * torch.tensor(mean, device=device).view(3, 1, 1)
        self._gain = 1 / (255 * torch.tensor(std, device=device).view(3, 1, 1))
        self._grey = torch.tensor([_LUMA] * 3, device=device)
        self._chroma = torch.eye(3, device=device) - self._grey
        # A quarter turn about the grey axis that keeps luma.
        cross = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]], device=device) / math.sqrt(3)
        self._quarter_turn = self._chroma @ cross

    def normalize(self, batch: Batch) -> Batch:
        """For validation: no random change."""
        images = self._normalized(_planes(batch["image"]))
        return batch | {"image": images.contiguous(memory_format=torch.channels_last)}

    def __call__(self, batch: Batch) -> Batch:
        spec, draws = self.spec, batch["draws"]
        images = _planes(batch["image"])
        if spec.brightness or spec.contrast or spec.saturation or spec.hue:
            images = self._recoloured(images, 2 * draws[:, _COLOUR_DRAWS] - 1)
        batch = batch | {"image": self._normalized(images)}
        if spec.flip or spec.shift or spec.rotate or spec.scale != (1, 1):
            warp = Warp(spec, draws[:, _GEOMETRY_DRAWS], *images.shape[2:])
            batch["image"] = warp.images(batch["image"])
            batch |= {name: getattr(warp, kind)(batch[name]) for name, kind in self.geometry.items()}
        if spec.erase:
            _erase(batch["image"], spec.erase, draws[:, _ERASE_DRAWS])
        return batch | {"image": batch["image"].contiguous(memory_format=torch.channels_last)}

    def _normalized(self, images: Tensor) -> Tensor:
        return images.sub_(self._mean).mul_(self._gain)

    def _recoloured(self, images: Tensor, signed: Tensor) -> Tensor:
        """Brightness, contrast, saturation and hue are all linear, so one 3x3 matrix and offset per sample do them."""
        spec, pixels = self.spec, images.flatten(2)
        brightness, contrast, saturation, hue = signed[:, :, None, None].unbind(1)
        contrast, angle = 1 + spec.contrast * contrast, 2 * math.pi * spec.hue * hue
        chroma = angle.cos() * self._chroma + angle.sin() * self._quarter_turn
        matrix = contrast * (self._grey + (1 + spec.saturation * saturation) * chroma)
        mean_luma = (self._grey[:1].T * pixels.mean(2, keepdim=True)).sum(1, keepdim=True)
        offset = (1 - contrast) * mean_luma + 255 * spec.brightness * brightness
        return torch.baddbmm(offset, matrix, pixels).clamp_(0, 255).view_as(images)


class Warp:
    """One mirror, zoom, rotation and shift per sample, about the image's centre."""

    def __init__(self, spec: Augment, draws: Tensor, height: int, width: int) -> None:
        flip, zoom, angle, across, down = draws.unbind(1)
        self.height, self.width = height, width
        self.mirrored = flip < spec.flip
        self.only_mirrors = not (spec.shift or spec.rotate) and spec.scale == (1, 1)
        self.sign = torch.where(self.mirrored, -1.0, 1.0)[:, None]
        self.zoom = (spec.scale[0] * (math.log(spec.scale[1] / spec.scale[0]) * zoom).exp())[:, None]
        angle = math.radians(spec.rotate) * (2 * angle[:, None] - 1)
        self.cos, self.sin = angle.cos(), angle.sin()
        # Whole pixels, so that a shift alone does not blur.
        self.across = (spec.shift * width * (2 * across[:, None] - 1)).round()
        self.down = (spec.shift * height * (2 * down[:, None] - 1)).round()
        self._grid = None if self.only_mirrors else self._sampling_grid()

    def images(self, images: Tensor) -> Tensor:
        if self._grid is None:
            return torch.where(self.mirrored.view(-1, 1, 1, 1), images.flip(-1), images)
        return functional.grid_sample(images, self._grid, align_corners=False)

    def mask(self, masks: Tensor) -> Tensor:
        if self._grid is None:
            return self.images(masks[:, None])[:, 0]
        # Sampling fills the outside with 0, which the offset turns into IGNORE.
        moved = functional.grid_sample(masks[:, None].float() - IGNORE, self._grid, "nearest", align_corners=False)
        return (moved[:, 0] + IGNORE).to(masks.dtype)

    def points(self, points: Tensor) -> Tensor:
        x, y = points.flatten(1).unflatten(1, (-1, 2)).unbind(-1)
        x, y = self.zoom * self.sign * (x - self.width / 2), self.zoom * (y - self.height / 2)
        x, y = self.cos * x - self.sin * y + self.across, self.sin * x + self.cos * y + self.down
        return torch.stack([x + self.width / 2, y + self.height / 2], -1).view(points.shape)

    def boxes(self, boxes: Tensor) -> Tensor:
        left, top, right, bottom = boxes.unbind(-1)
        corners = torch.stack([left, top, right, top, left, bottom, right, bottom], -1).unflatten(-1, (4, 2))
        corners = self.points(corners)
        return torch.cat([corners.amin(-2), corners.amax(-2)], -1)

    def _sampling_grid(self) -> Tensor:
        """Where each output pixel comes from: the inverse of `points`, in coordinates from -1 to 1."""
        x = (torch.arange(self.width, device=self.sign.device) + (1 - self.width) / 2 - self.across) / self.zoom
        y = (torch.arange(self.height, device=self.sign.device) + (1 - self.height) / 2 - self.down) / self.zoom
        to_x, to_y = self.sign * 2 / self.width, 2 / self.height
        from_x = torch.stack([to_x * self.cos * x, -to_y * self.sin * x], -1)
        from_y = torch.stack([to_x * self.sin * y, to_y * self.cos * y], -1)
        return from_x[:, None] + from_y[:, :, None]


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
