"""Mosaic, mixup and CutMix: a sample's images become one, before the rest of the augmentation.

Values come as N x images x ..., with the sample's own image first.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from raytrain.data.batch import Batch
from raytrain.plan.partners import MIX_DRAWS, MIX_KIND, MixKind

SHARES = "image shares"
"""In a mixed batch, N x images: how much of the picture each makes up."""
_OF_EACH = " of each image"
_MOSAIC_CENTRE, _MIXUP_OPACITY, _CUTMIX_AREA = (0.25, 0.75), (0.2, 0.5), (0.1, 0.5)
_DITHER_STEPS = (0.7548776662, 0.5698402910)  # from the plastic number, which spreads values evenly over a plane


class Mix:
    """Each image has a window in the picture, and is shifted to show a part of itself there."""

    def __init__(self, batch: Batch, may_blend: bool) -> None:
        count, height, width = batch["image"].shape[1:4]
        kind, draws = batch[MIX_KIND][:, None, None], batch[MIX_DRAWS]
        self.size, self._may_blend = (height, width), may_blend
        extent = torch.stack([torch.full_like(draws[:, 0], side) for side in (width, height)], 1)
        whole = torch.cat([0 * extent, extent], 1)
        second = torch.where(kind[:, 0] == MixKind.CUTMIX, _cut(extent, draws), whole * (kind[:, 0] == MixKind.MIXUP))
        self.windows = torch.stack([whole, second, 0 * whole, 0 * whole][:count], 1)
        """N x images x 4, as boxes."""
        self.shifts = torch.zeros_like(self.windows[..., :2])
        if count == 4:
            quarters, shifts = _mosaic(extent, draws)
            self.windows = torch.where(kind == MixKind.MOSAIC, quarters, self.windows)
            self.shifts = shifts * (kind == MixKind.MOSAIC)
        self._opacity = torch.where(kind == MixKind.MIXUP, _within(_MIXUP_OPACITY, draws[:, :1, None]), 1)
        """Of the second image."""

    def images(self, images: Tensor) -> Tensor:
        pasted = self._pasted(images, self._opacity == 1)
        if not self._may_blend:
            return pasted
        return torch.lerp(pasted.float(), images[:, 1].float(), (self._opacity % 1)[..., None])

    def masks(self, masks: Tensor) -> Tensor:
        """Under mixup each image labels its share of the pixels, so that a loss is their mixture."""
        y, x = (torch.arange(side, device=masks.device) for side in self.size)
        return self._pasted(masks, (_DITHER_STEPS[0] * x + _DITHER_STEPS[1] * y[:, None]) % 1 < self._opacity)

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """N x all objects: their boxes, cut to their windows, and the share of each object that can be seen."""
        windows = self.windows[:, :, None]
        cut = _cut_to(boxes + self.shifts[:, :, None].tile(2), windows)
        covered = _area(_cut_to(cut[:, 0], windows[:, 1])) * (self._opacity[:, 0] == 1)
        seen = torch.cat([(_area(cut[:, 0]) - covered)[:, None], _area(cut[:, 1:])], 1)
        return cut.flatten(1, 2), (seen / _area(boxes).clamp(min=1e-9)).flatten(1)

    def labels(self, by_image: Batch, names: Iterable[str]) -> Batch:
        """For labels of whole images: what `by_share` needs."""
        shares = _area(self.windows[:, 1:]) * self._opacity[:, 0] / (self.size[0] * self.size[1])
        shares = torch.cat([1 - shares.sum(1, keepdim=True), shares], 1)
        return {of_each_image(name): by_image[name] for name in names} | {SHARES: shares}

    def _pasted(self, values: Tensor, shows_second: Tensor) -> Tensor:
        (samples, count), (height, width), device = values.shape[:2], self.size, values.device
        y, x = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
        shift_x, shift_y = self.shifts.long().unbind(2)
        firsts = (
            torch.arange(samples * count, device=device).view(samples, count) * height - shift_y
        ) * width - shift_x
        sources = firsts[:, 0, None, None]
        for index in range(1, count):
            left, top, right, bottom = self.windows[:, index, :, None, None].unbind(1)
            is_inside = ((top <= y) & (y < bottom)) & ((left <= x) & (x < right))
            is_shown = is_inside & shows_second if index == 1 else is_inside
            sources = torch.where(is_shown, firsts[:, index, None, None], sources)
        pixels = values.flatten(0, 3).index_select(0, (sources + (y * width + x)).flatten())
        return pixels.view(samples, *values.shape[2:])


def of_each_image(name: str) -> str:
    """The column of a mixed batch that holds a label for each of a sample's images."""
    return name + _OF_EACH


def _each_image(batch: Batch) -> list[Batch]:
    """A mixed batch, once with the labels of each of its images."""
    labels = {name.removesuffix(_OF_EACH): values for name, values in batch.items() if name.endswith(_OF_EACH)}
    return [batch | {name: labels[name][:, index] for name in labels} for index in range(batch[SHARES].shape[1])]


def by_share(terms_of: Callable[[Batch], Mapping[str, Tensor]], batch: Batch) -> dict[str, Tensor]:
    """Per-sample terms that depend on labels of whole images. In a mixed batch each image counts by its share."""
    if SHARES not in batch:
        return dict(terms_of(batch))
    by_image = list(map(terms_of, _each_image(batch)))
    return {name: (torch.stack([terms[name] for terms in by_image], 1) * batch[SHARES]).sum(1) for name in by_image[0]}


def _mosaic(extent: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Four windows that meet in a point, each onto a random part of its image."""
    (width, height), (x, y) = extent.unbind(1), (extent * _within(_MOSAIC_CENTRE, draws[:, :2])).round().unbind(1)
    zero = 0 * x
    corners = (zero, zero, x, y, x, zero, width, y, zero, y, x, height, x, y, width, height)
    windows = torch.stack(corners, 1).unflatten(1, (4, 4))
    slack = extent[:, None] - (windows[..., 2:] - windows[..., :2])
    return windows, windows[..., :2] - (slack * draws[:, 2:].unflatten(1, (4, 2))).round()


def _cut(extent: Tensor, draws: Tensor) -> Tensor:
    size = (extent * _within(_CUTMIX_AREA, draws[:, :1]).sqrt()).round()
    corner = ((extent - size) * draws[:, 1:3]).round()
    return torch.cat([corner, corner + size], 1)


def _within(limits: tuple[float, float], draws: Tensor) -> Tensor:
    return limits[0] + (limits[1] - limits[0]) * draws


def _cut_to(boxes: Tensor, windows: Tensor) -> Tensor:
    return boxes.clamp(windows[..., :2].tile(2), windows[..., 2:].tile(2))


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
