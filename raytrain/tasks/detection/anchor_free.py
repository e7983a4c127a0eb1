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
from raytrain.tasks.pyramid import Pyramid

_CELLS_PER_SIDE = 4  # a level takes the boxes of 4 to 8 of its cells
_REACH = 1.5  # in cells, from a box's centre
_USUAL_POSITIVES = 8
_FIRST_SCORE = 0.01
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
            self.last.get_parameter("bias").fill_(math.log(_FIRST_SCORE / (1 - _FIRST_SCORE)))[:4] = 0

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        levels = [norm(self.tower(each)).relu_() for norm, each in zip(self.norms, self.pyramid(maps), strict=True)]
        raw = torch.cat([geometry.by_cell(self.last(each)) for each in levels], 1).float()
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
    chosen, positive, ignored = targets(outputs["cells"][0], batch)
    iou, generalised = geometry.paired_ious(outputs["boxes"], geometry.taken(batch["boxes"], chosen))
    classes = torch.arange(1, logits.shape[2] + 1, device=logits.device)
    is_class = (geometry.taken(batch["classes"], chosen) * positive)[..., None] == classes
    wanted = is_class * iou.detach()[..., None]
    errors = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    focal = ((logits.sigmoid() - wanted).square() * errors).sum(2) * (positive | ~ignored)
    # Every object weighs the same, however many cells it has.
    cells_of_object = torch.zeros_like(batch["boxes"][..., 0]).scatter_add_(1, chosen, positive.float())
    shares = positive / cells_of_object.gather(1, chosen).clamp(min=1)
    return {"score": focal.sum(1), "box": _BOX_WEIGHT * (shares * (1 - generalised)).sum(1)}


def targets(cells: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Per image and cell: the object that it would take, whether it does, and whether it lies in an ignored region."""
    x, y, stride = cells.unbind(1)
    centres, sizes = geometry.centres_and_sizes(batch["boxes"])
    area = geometry.area(sizes)[..., None]
    own_stride = (area.sqrt() / _CELLS_PER_SIDE).log2().floor().exp2().clamp(stride.amin(), stride.amax())
    # A box narrower than a cell still has the one that holds its centre.
    across, down = (x - centres[..., :1]).abs(), (y - centres[..., 1:]).abs()
    reach_x, reach_y = (sizes[..., None] / 2).clamp(own_stride[..., None] / 2, _REACH * own_stride[..., None]).unbind(2)
    on_level = (own_stride <= stride) & (stride < 2 * own_stride)
    fits = geometry.is_object(batch["roles"])[..., None] & on_level & (across <= reach_x) & (down <= reach_y)
    smallest, chosen = torch.where(fits, area, torch.inf).min(1)
    inside = (2 * across < sizes[..., :1]) & (2 * down < sizes[..., 1:])
    return chosen, smallest.isfinite(), (inside & (batch["roles"] == Role.REGION)[..., None]).any(1)
