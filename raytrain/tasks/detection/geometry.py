"""Boxes as x1 y1 x2 y2 tensors, and the cells that predict them."""

import torch
from torch import Tensor

from raytrain.data.labels.objects import Role


def corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def area(sizes: Tensor) -> Tensor:
    return sizes[..., 0].clamp(min=0) * sizes[..., 1].clamp(min=0)


def paired_ious(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of each box with its partner, and the generalised IoU (Rezatofighi et al., 2019)."""
    (low, high), (other_low, other_high) = one.chunk(2, -1), other.chunk(2, -1)
    intersection = area(high.minimum(other_high) - low.maximum(other_low))
    union = (area(high - low) + area(other_high - other_low) - intersection).clamp(min=1e-9)
    hull = area(high.maximum(other_high) - low.minimum(other_low)).clamp(min=1e-9)
    return intersection / union, intersection / union - 1 + union / hull


def cells_of(map_: Tensor, stride: int) -> Tensor:
    """N x cells x 3: each cell's centre x and y in the image, and its stride, in row order."""
    rows, columns = ((torch.arange(side, device=map_.device) + 0.5) * stride for side in map_.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)], -1).view(1, -1, 3).expand(map_.shape[0], -1, -1)


def by_cell(map_: Tensor) -> Tensor:
    """N x C x H x W as N x cells x C."""
    return map_.permute(0, 2, 3, 1).flatten(1, 2)


def taken(values: Tensor, chosen: Tensor) -> Tensor:
    """Of N x objects x ... values, the one that each of N x cells has chosen."""
    return values[torch.arange(len(values), device=values.device)[:, None], chosen]


def is_object(roles: Tensor) -> Tensor:
    return (roles != Role.NONE) & (roles != Role.REGION)
