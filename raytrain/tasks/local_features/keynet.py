"""A small detector in the manner of Key.Net (Barroso-Laguna et al., 2019), and an orientation estimator to go with it.

The detector learns a few filters on top of fixed derivatives. It has no labels: it learns to put its peaks at the same
places in two views.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.labels.keypoints import REACH
from raytrain.tasks.local_features.networks import channels_last, crop

SCALE = 2.625
"""Of a keypoint, in the pixels that the detector sees: a stored patch is 64 of them."""
BORDER = 6
"""The pixels at each side of an image that get no score."""
_PIXELS_PER_UNIT = REACH * SCALE
_MAP_SIDE, _WINDOWS, _SEARCHED_SIDE = 40, (8, 20, 40), 12
_MAP_REACH = (_MAP_SIDE - 1) / 2 / _PIXELS_PER_UNIT
_MIN_SHARE_IN_BOTH = 0.6
_REPEATED_WITHIN = 1.5  # pixels
_WIDTH, _GREY_LEVELS, _NOISE_ENERGY = 8, 16, 0.01
_RINGS, _SPOKES, _POLAR_WIDTH = 8, 32, 32


class KeyNet(nn.Module):
    derivatives: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("derivatives", _gaussian_derivatives() / _GREY_LEVELS, persistent=False)
        self.layers = nn.Sequential()
        for inputs, dilation in ((10, 1), (_WIDTH, 2), (_WIDTH, 1)):
            conv = nn.Conv2d(inputs, _WIDTH, 3, dilation=dilation, bias=False)
            self.layers.extend([conv, nn.BatchNorm2d(_WIDTH), nn.ReLU(inplace=True)])
        self.layers.append(nn.Conv2d(_WIDTH, 1, 1, bias=False))

    def dense(self, images: Tensor) -> Tensor:
        """The scores of N x 1 x H x W grey levels, as N x H x W without the `BORDER`."""
        with torch.autocast(images.device.type, enabled=False):  # neighbouring scores differ by little
            first = functional.conv2d(channels_last(images), self.derivatives)
            # Contrast then counts linearly in the products, and not squared.
            first = first * (first.square().sum(1, keepdim=True) + _NOISE_ENERGY).rsqrt().sqrt()
            dx, dy, dxx, dyy, dxy = first.unbind(1)
            maps = torch.stack([dx, dy, dxx, dyy, dxy, dx * dx, dy * dy, dx * dy, dxx * dyy, dxy * dxy], -1)
            scores: Tensor = self.layers(maps.permute(0, 3, 1, 2))
        return scores[:, 0]

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The position and score of the highest peak near each patch's centre."""
        scores, cells = self._around(patches, _SEARCHED_SIDE).flatten(1).max(1)
        return _cell_centres(_SEARCHED_SIDE, patches.device)[cells] / _PIXELS_PER_UNIT, scores

    def in_both_views(self, pairs: Tensor, centres: Tensor, zooms: Tensor, warps: Tensor) -> dict[str, Tensor]:
        """The `views`' scores of the same places about the pairs' `centres`, and which places are `in_both`.

        `warps` lead from the first patch of a pair to the second.
        """
        scores = self._around(pairs.flatten(0, 1), _MAP_SIDE, centres.flatten(0, 1), zooms.reshape(-1, 1))
        first, second = scores.unflatten(0, (-1, 2)).unbind(1)
        cells = _cell_centres(_MAP_SIDE, pairs.device) / _PIXELS_PER_UNIT
        moved = warped(centres[:, :1] + cells / zooms[:, :1, None], warps[:, None])
        grid = ((moved - centres[:, 1:]) * zooms[:, 1:, None] / _MAP_REACH).view(-1, _MAP_SIDE, _MAP_SIDE, 2)
        second = functional.grid_sample(second[:, None], grid, padding_mode="border", align_corners=True)[:, 0]
        return {"views": torch.stack([first, second], 1), "in_both": grid.abs().amax(-1) <= 1}

    def _around(self, patches: Tensor, side: int, centres: Tensor | None = None, zooms: Tensor | float = 1.0) -> Tensor:
        seen = side + 2 * BORDER
        return self.dense(crop(patches, seen, (seen - 1) / 2 / _PIXELS_PER_UNIT / zooms, centres))


def repeatability_loss(views: Tensor, in_both: Tensor) -> Tensor:
    """Each view draws a place in a window by the softmax of its scores: minus the log chance that both draw the same.

    Small windows teach where a peak lies, and large ones which peaks come first.
    """
    by_size = []
    for side in _WINDOWS:
        scores, is_used = _windows(views, in_both, side)
        by_size.append(_mean_over(is_used, -scores.log_softmax(-1).sum(1).logsumexp(-1)))
    return torch.stack(by_size).mean(0)


def repeated_share(views: Tensor, in_both: Tensor) -> Tensor:
    """Of the middle-sized windows, those whose highest score lies at the same place in both views."""
    side = _WINDOWS[1]
    scores, is_used = _windows(views, in_both, side)
    first, second = _cell_centres(side, views.device)[scores.argmax(-1)].unbind(1)
    return _mean_over(is_used, (first - second).norm(dim=-1) <= _REPEATED_WITHIN)


def _windows(views: Tensor, in_both: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Scores as N x views x windows x places, and the windows of which both views see enough."""

    def tiled(maps: Tensor) -> Tensor:
        return maps.unfold(-2, side, side).unfold(-2, side, side).flatten(-2).flatten(-3, -2)

    return tiled(views.masked_fill(~in_both[:, None], -1e4)), tiled(in_both).float().mean(-1) >= _MIN_SHARE_IN_BOTH


def _mean_over(is_used: Tensor, values: Tensor) -> Tensor:
    return (is_used * values).sum(1) / is_used.sum(1).clamp(min=1)


def _cell_centres(side: int, device: torch.device) -> Tensor:
    """Rows of x and y, in pixels from the middle."""
    steps = torch.arange(side, device=device) - (side - 1) / 2
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).flatten(0, 1)


def warped(points: Tensor, homographies: Tensor) -> Tensor:
    moved = (homographies[..., :2] * points[..., None, :]).sum(-1) + homographies[..., 2]
    return moved[..., :2] / moved[..., 2:]


def _gaussian_derivatives() -> Tensor:
    """Kernels for dx, dy, dxx, dyy and dxy, at a sigma of about one pixel."""
    smooth, first, second = torch.tensor([[1, 4, 6, 4, 1], [-2, -4, 0, 4, 2], [4, 0, -8, 0, 4]]) / 16
    factors = ((smooth, first), (first, smooth), (smooth, second), (second, smooth), (first, first))
    return torch.stack([down.outer(across) for down, across in factors])[:, None]


class PolarOrientation(nn.Module):
    """Scores each direction from the spokes around it, with the same filters: so it turns with the patch by design."""

    directions: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(_SPOKES) * 2 * math.pi / _SPOKES
        self.register_buffer("directions", torch.stack([angles.cos(), angles.sin()], 1), persistent=False)
        self.layers = nn.Sequential()
        for inputs, kernel, dilation in ((_RINGS, 5, 1), (_POLAR_WIDTH, 3, 3), (_POLAR_WIDTH, 3, 6)):
            conv = nn.Conv1d(inputs, _POLAR_WIDTH, kernel, 1, "same", dilation, padding_mode="circular")
            self.layers.extend([conv, nn.ReLU(inplace=True)])
        self.layers.append(nn.Conv1d(_POLAR_WIDTH, 1, 1, bias=False))

    def forward(self, patches: Tensor, centres: Tensor) -> Tensor:
        """Cosine and sine."""
        radii = torch.arange(1, _RINGS + 1, device=patches.device) / (2 * _RINGS)
        grid = centres[:, None, None] + radii[:, None, None] * self.directions
        rings = functional.grid_sample(patches, grid, padding_mode="border", align_corners=True)[:, 0]
        with torch.autocast(patches.device.type, enabled=False):
            votes = self.layers(functional.layer_norm(rings, rings.shape[1:], eps=1.0))[:, 0].softmax(1)
            return functional.normalize(votes @ self.directions, eps=1e-6)
