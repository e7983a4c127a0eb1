"""One geometric change per sample, for its image, masks, boxes and points alike."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.data.decoders import IGNORE
from raytrain.data.fields import Field
from raytrain.recipe.input_spec import Augment

DRAWS = 13
Size = tuple[int, int]


class Warp:
    """In order: trim, mirror, zoom, rotate and shift an image of `size`; cut `patch` from it; resize that to `out`."""

    def __init__(
        self, spec: Augment, draws: Tensor, size: Size, patch: Size, out: Size, boxes: Tensor | None = None
    ) -> None:
        flip, zoom, angle, across, down, upturn, zooms, trims, corner, *rest = draws[:, :, None].unbind(1)
        cut_rows, cut_columns, top, left = rest
        (height, width), self.size, self.out = size, size, out
        self.mirrored = flip[:, 0] < spec.flip
        self.moves = bool(spec.rotate or spec.trim or spec.upside_down or any(spec.shift))
        self.moves |= spec.scale != (1, 1) or not size == patch == out
        zoom = torch.where(zooms < spec.scale_chance, _zoom(spec, zoom, boxes), 1)
        cut_x, cut_y = ((draw * spec.trim + 1).floor().clamp(max=spec.trim) for draw in (cut_columns, cut_rows))
        cut_x, cut_y = (cut * (trims < spec.trim_chance) for cut in (cut_x, cut_y))
        side = _signs(corner < 0.5)
        self.centre_x, self.centre_y = (width + side * cut_x) / 2, (height + side * cut_y) / 2
        self.zoom_x = _signs(flip < spec.flip) * zoom * width / (width - cut_x)
        self.zoom_y = _signs(upturn < spec.upside_down) * zoom * height / (height - cut_y)
        angle = math.radians(spec.rotate) * (2 * angle - 1)
        self.cos, self.sin = angle.cos(), angle.sin()
        # Whole pixels, so that a shift alone does not blur.
        self.across = width / 2 + (spec.shift[1] * width * (2 * across - 1)).round()
        self.down = height / 2 + (spec.shift[0] * height * (2 * down - 1)).round()
        self.across -= (left * (width - patch[1] + 1)).floor().clamp(max=width - patch[1])
        self.down -= (top * (height - patch[0] + 1)).floor().clamp(max=height - patch[0])
        self.shrink_x, self.shrink_y = out[1] / patch[1], out[0] / patch[0]
        self._grid = self._sampling_grid() if self.moves else None
        self._may_mirror = spec.flip > 0

    def images(self, images: Tensor) -> Tensor:
        if self._grid is not None:
            return functional.grid_sample(images, self._grid, align_corners=False)
        return torch.where(self.mirrored.view(-1, 1, 1, 1), images.flip(-1), images) if self._may_mirror else images

    def moved(self, values: Tensor, field: Field) -> Tensor:
        if field.geometry == "mask":
            return self.mask(values, field.unlabelled)
        return self.boxes(values) if field.geometry == "boxes" else self.points(values)

    def mask(self, masks: Tensor, outside: float = IGNORE) -> Tensor:
        if self._grid is None:
            return self.images(masks[:, None])[:, 0]
        sample = functools.partial(functional.grid_sample, grid=self._grid, mode="nearest", align_corners=False)
        planes = masks[:, None].float()
        if masks.is_floating_point():
            moved = sample(planes).masked_fill_(sample(torch.ones_like(planes)) == 0, outside)
        else:  # sampling fills the outside with 0, which the offset turns into that value
            moved = sample(planes - outside) + outside
        return moved[:, 0].to(masks.dtype)

    def points(self, points: Tensor) -> Tensor:
        x, y = points.flatten(1).unflatten(1, (-1, 2)).unbind(-1)
        x, y = self.zoom_x * (x - self.centre_x), self.zoom_y * (y - self.centre_y)
        x, y = self.cos * x - self.sin * y + self.across, self.sin * x + self.cos * y + self.down
        return torch.stack([self.shrink_x * x, self.shrink_y * y], -1).view(points.shape)

    def boxes(self, boxes: Tensor) -> Tensor:
        left, top, right, bottom = boxes.unbind(-1)
        corners = torch.stack([left, top, right, top, left, bottom, right, bottom], -1).unflatten(-1, (4, 2))
        corners = self.points(corners)
        return torch.cat([corners.amin(-2), corners.amax(-2)], -1)

    def _sampling_grid(self) -> Tensor:
        """Where each output pixel comes from: the inverse of `points`, in coordinates from -1 to 1."""
        (height, width), device = self.size, self.cos.device
        x = (torch.arange(self.out[1], device=device) + 0.5) / self.shrink_x - self.across
        y = (torch.arange(self.out[0], device=device) + 0.5) / self.shrink_y - self.down
        to_x, to_y = 2 / width / self.zoom_x, 2 / height / self.zoom_y
        middle_x, middle_y = 2 * self.centre_x / width - 1, 2 * self.centre_y / height - 1
        from_x = torch.stack([to_x * self.cos * x + middle_x, middle_y - to_y * self.sin * x], -1)
        from_y = torch.stack([to_x * self.sin * y, to_y * self.cos * y], -1)
        return from_x[:, None] + from_y[:, :, None]


def _signs(negative: Tensor) -> Tensor:
    return torch.where(negative, -1.0, 1.0)


def _zoom(spec: Augment, draw: Tensor, boxes: Tensor | None) -> Tensor:
    least, most = spec.scale
    if spec.scale_sigma:
        zoom = (1 + spec.scale_sigma * torch.special.ndtri(draw)).clamp(least, most)
    else:
        zoom = least * (math.log(most / least) * draw).exp()
    if boxes is None or not spec.narrowest_box:
        return zoom
    widths = (boxes[..., 2] - boxes[..., 0]).view(len(boxes), -1)
    narrowest = torch.where(widths > 0, widths, torch.inf).amin(1, keepdim=True)
    return zoom.maximum((spec.narrowest_box / narrowest).clamp(max=1))
