"""The default head: on a two-way feature pyramid, each cell predicts a distribution over its distance to each side.

The distributions follow Li et al., 2020, and the targets come from `assignment`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.encoders.base import Features, Maps
from raytrain.tasks.detection import assignment, geometry
from raytrain.tasks.detection.spec import DetectionSpec
from raytrain.tasks.partial_labels import LABELLED_CLASSES
from raytrain.tasks.pyramid import TwoWayPyramid

# The bins widen with the distance: fine for small boxes, and yet 38 cells long. The first lies at half a cell behind
# the centre, so that a box smaller than a cell need not hold that centre.
_BINS, _BIN_GROWTH, _BIN_SCALE, _FIRST_BIN = 16, 0.2, 2.0, -0.5
_LIKELIEST_BIN = 4
_PRIOR_PROBABILITY = 0.01
_USUAL_TARGET_SUM = 4  # per object
_BOX_WEIGHT, _DISTRIBUTION_WEIGHT = 2.5, 0.5


class Tower(nn.Module):
    """The levels share its kernels, so that what is learned at one size serves the others, but not its statistics."""

    def __init__(self, width: int, outputs: int, levels: int, bias: Tensor | float) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(levels))
        self.last = nn.Conv2d(width, outputs, 1)
        nn.init.normal_(self.last.weight, std=0.01)
        self.last.get_parameter("bias").detach()[:] = bias

    def forward(self, levels: list[Tensor]) -> Tensor:
        hidden = (functional.silu(norm(self.conv(level))) for norm, level in zip(self.norms, levels, strict=True))
        return torch.cat([geometry.by_cell(self.last(level)) for level in hidden], 1).float()


class Head(nn.Module):
    bins: Tensor

    def __init__(self, spec: DetectionSpec, features: Features, classes: int) -> None:
        super().__init__()
        self.pyramid = TwoWayPyramid(features, spec.finest_stride, spec.width)
        levels, indices = len(self.pyramid.strides), torch.arange(_BINS)
        self.class_tower = Tower(spec.width, classes, levels, math.log(_PRIOR_PROBABILITY / (1 - _PRIOR_PROBABILITY)))
        self.box_tower = Tower(spec.width, 4 * _BINS, levels, -0.7 * (indices - _LIKELIEST_BIN).abs().repeat(4))
        self.register_buffer("bins", _distance_of(indices), persistent=False)

    def forward(self, maps: Maps, batch: Batch | None = None) -> dict[str, Tensor]:
        """Given the batch, it also assigns the targets, for which it knows the shapes of the levels."""
        levels = self.pyramid(maps)
        logits, sides = self.class_tower(levels), self.box_tower(levels).unflatten(2, (4, _BINS))
        cells = torch.cat([*map(geometry.cells_of, levels, self.pyramid.strides)], 1)
        outputs = {"boxes": _boxes(sides.detach(), cells, self.bins), "scores": logits.detach().sigmoid()}
        if batch is None:
            return outputs
        strided = zip(levels, self.pyramid.strides, strict=True)
        grids = [assignment.Grid(level.shape[2], level.shape[3], stride) for level, stride in strided]
        with torch.autocast(logits.device.type, enabled=False):
            targets = assignment.assigned(grids, outputs["boxes"], outputs["scores"], batch)
        # Box losses touch only the few cells that each object chose.
        chosen = targets["chosen"].flatten(1)
        chosen_sides, chosen_cells = geometry.taken(sides, chosen), geometry.taken(cells, chosen)
        of_chosen = {
            "sides": chosen_sides,
            "cells": chosen_cells,
            "fitted": _boxes(chosen_sides, chosen_cells, self.bins),
        }
        return outputs | targets | of_chosen | {"logits": logits}


def counts(spec: DetectionSpec, batch: Batch) -> dict[str, Tensor]:
    objects = geometry.is_object(batch["roles"]).sum(1)
    return {"score": _USUAL_TARGET_SUM * objects + 1, "box": objects, "distribution": objects}


def losses(spec: DetectionSpec, outputs: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    logits, chosen, quality = outputs["logits"], outputs["chosen"], outputs["quality"]
    rarity = batch["rarities"][..., None] if "rarities" in batch else torch.ones_like(quality[..., :1])

    def by_cell_and_class(values: Tensor) -> Tensor:
        places = (chosen * logits.shape[2] + (batch["classes"].long()[..., None] - 1).clamp(min=0)).flatten(1)
        return torch.zeros_like(logits).flatten(1).scatter_add_(1, places, values.flatten(1)).view_as(logits)

    is_won = outputs["is_won"].float()
    positive, target = by_cell_and_class(is_won), by_cell_and_class(quality)
    weights = by_cell_and_class(is_won * rarity) + (1 - positive) * ~outputs["is_ignored"][..., None]
    if LABELLED_CLASSES in batch:
        weights = weights * batch[LABELLED_CLASSES][:, None]
    score = functional.binary_cross_entropy_with_logits(logits, target, weights, reduction="none")

    # An object's weight does not depend on how many cells it won, or on how well they fit so far.
    shares = (rarity * outputs["alignment"] / outputs["alignment"].sum(2, keepdim=True).clamp(min=1e-9)).flatten(1)
    truth = batch["boxes"][:, :, None].expand(*chosen.shape, 4).flatten(1, 2)
    _, giou = geometry.paired_ious(outputs["fitted"], truth)
    distribution = _distribution_loss(outputs["sides"], outputs["cells"], truth)
    return {
        "score": score.sum((1, 2)),
        "box": _BOX_WEIGHT * (shares * (1 - giou)).sum(1),
        "distribution": _DISTRIBUTION_WEIGHT * (shares * distribution).sum(1),
    }


def _distance_of(bin: Tensor) -> Tensor:
    """In cells."""
    return _FIRST_BIN + _BIN_SCALE * (_BIN_GROWTH * bin).expm1()


def _boxes(sides: Tensor, cells: Tensor, bins: Tensor) -> Tensor:
    distances = (sides.softmax(-1) * bins).sum(-1) * cells[..., 2:]
    return torch.cat([cells[..., :2] - distances[..., :2], cells[..., :2] + distances[..., 2:]], -1)


def _distribution_loss(sides: Tensor, cells: Tensor, truth: Tensor) -> Tensor:
    """The cross-entropy to the two bins around each true distance, weighted so that their mean is that distance."""
    distances = torch.cat([cells[..., :2] - truth[..., :2], truth[..., 2:] - cells[..., :2]], -1) / cells[..., 2:]
    below = (((distances - _FIRST_BIN).clamp(min=0) / _BIN_SCALE).log1p() / _BIN_GROWTH).floor().clamp(max=_BINS - 2)
    low, high = _distance_of(below), _distance_of(below + 1)
    upper_share = ((distances - low) / (high - low)).clamp(0, 1)
    around = sides.log_softmax(-1).gather(-1, torch.stack([below, below + 1], -1).long())
    return -torch.lerp(around[..., 0], around[..., 1], upper_share).mean(-1)
