"""An anchor-free head on a feature pyramid: the cells at a box's centre predict it, at the level that suits its size.

The assignment follows FCOS (Tian et al., 2019), and the score learns the box's IoU, as in Li et al., 2020.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.labels.objects import Role
from raytrain.encoders.base import Features, Maps
from raytrain.tasks.detection import geometry
from raytrain.tasks.detection.spec import DetectionSpec
from raytrain.tasks.partial_labels import LABELLED_CLASSES
from raytrain.tasks.pyramid import Pyramid

_CELLS_PER_SIDE = 4  # a level takes the boxes of 4 to 8 of its cells
_CENTRE_RADIUS = 1.5  # in cells, from a box's centre
_USUAL_POSITIVES = 8
_PRIOR_PROBABILITY = 0.01
_BOX_WEIGHT = 2.0


class Head(nn.Module):
    def __init__(self, spec: DetectionSpec, features: Features, classes: int) -> None:
        super().__init__()
        self.pyramid = Pyramid(features, spec.finest_stride, spec.width)
        # The levels share the tower, so that what is learned at one size serves the others, but not its statistics.
        self.tower = nn.Conv2d(spec.width, spec.width, 3, padding=1, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(spec.width) for _ in self.pyramid.strides)
        self.last = nn.Conv2d(spec.width, 4 + classes, 3, padding=1)
        nn.init.normal_(self.last.weight, std=0.01)
        with torch.no_grad():
            bias = self.last.get_parameter("bias")
            bias[:4], bias[4:] = 0, math.log(_PRIOR_PROBABILITY / (1 - _PRIOR_PROBABILITY))

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        levels = [norm(self.tower(level)).relu_() for norm, level in zip(self.norms, self.pyramid(maps), strict=True)]
        raw = torch.cat([geometry.by_cell(self.last(level)) for level in levels], 1).float()
        cells = torch.cat([*map(geometry.cells_of, levels, self.pyramid.strides)], 1)
        centres, strides = cells[..., :2], cells[..., 2:]
        sizes = _CELLS_PER_SIDE * strides * raw[..., 2:4].clamp(max=6).exp()
        boxes = geometry.corners(centres + strides * raw[..., :2], sizes)
        return {"boxes": boxes, "scores": raw[..., 4:].detach().sigmoid(), "logits": raw[..., 4:], "cells": cells}


def counts(spec: DetectionSpec, batch: Batch) -> dict[str, Tensor]:
    objects = geometry.is_object(batch["roles"]).sum(1)
    return {"score": _USUAL_POSITIVES * objects + 1, "box": objects}


def losses(spec: DetectionSpec, outputs: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    logits = outputs["logits"]
    assigned, positive, ignored = targets(outputs["cells"][0], batch)
    iou, giou = geometry.paired_ious(outputs["boxes"], geometry.taken(batch["boxes"], assigned))
    classes = torch.arange(1, logits.shape[2] + 1, device=logits.device)
    is_class = (geometry.taken(batch["classes"], assigned) * positive)[..., None] == classes
    target = is_class * iou.detach()[..., None]
    bce = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
    if LABELLED_CLASSES in batch:
        bce = bce * batch[LABELLED_CLASSES][:, None]
    focal = ((logits.sigmoid() - target).square() * bce).sum(2) * (positive | ~ignored)
    # Every object weighs the same, however many cells it has.
    cells_of_object = torch.zeros_like(batch["boxes"][..., 0]).scatter_add_(1, assigned, positive.float())
    weights = positive / cells_of_object.gather(1, assigned).clamp(min=1)
    return {"score": focal.sum(1), "box": _BOX_WEIGHT * (weights * (1 - giou)).sum(1)}


def targets(cells: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Per image and cell: its assigned object, whether it is positive, and whether it lies in an ignored region."""
    x, y, stride = cells.unbind(1)
    centres, sizes = geometry.centres_and_sizes(batch["boxes"])
    area = geometry.area(sizes)[..., None]
    box_stride = (area.sqrt() / _CELLS_PER_SIDE).log2().floor().exp2().clamp(stride.amin(), stride.amax())
    # A box narrower than a cell still has the one that holds its centre.
    dx, dy = (x - centres[..., :1]).abs(), (y - centres[..., 1:]).abs()
    radii = (sizes[..., None] / 2).clamp(box_stride[..., None] / 2, _CENTRE_RADIUS * box_stride[..., None])
    radius_x, radius_y = radii.unbind(2)
    on_level = (box_stride <= stride) & (stride < 2 * box_stride)
    fits = geometry.is_object(batch["roles"])[..., None] & on_level & (dx <= radius_x) & (dy <= radius_y)
    smallest, assigned = torch.where(fits, area, torch.inf).min(1)
    inside = (2 * dx < sizes[..., :1]) & (2 * dy < sizes[..., 1:])
    return assigned, smallest.isfinite(), (inside & (batch["roles"] == Role.REGION)[..., None]).any(1)
