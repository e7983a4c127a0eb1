"""FastBox (Teichmann et al., 2016): one box per cell of the deepest map, refined from a finer one ("rezoom")."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.labels.objects import Role
from raytrain.encoders.base import Features, Maps
from raytrain.tasks.detection import geometry
from raytrain.tasks.detection.spec import DetectionSpec, FastBoxSpec
from raytrain.tasks.partial_labels import LABELLED_CLASSES, marginal_logits

_EARLY_STRIDE, _REZOOM_WIDTH = 8, 128


class Head(nn.Module):
    """Its `first` and `refined` boxes are the centre's offset from the cell's, and the width and height, in pixels."""

    def __init__(self, task: DetectionSpec, features: Features, classes: int) -> None:
        super().__init__()
        spec = self.spec = task.fastbox
        self.stride = features.strides[-1]
        self.hidden = nn.Linear(features.channels[-1], spec.width, bias=False)
        self.first = nn.Linear(spec.width, 4 + 1 + classes, bias=False)
        if spec.rezoom:
            fine_levels = (level for level, stride in enumerate(features.strides) if stride <= _EARLY_STRIDE)
            self.early = max(fine_levels, default=0)
            self.early_stride = features.strides[self.early]
            samples = len(spec.rezoom_x) * len(spec.rezoom_y) * min(spec.rezoom_channels, features.channels[self.early])
            self.zoomed = nn.Linear(spec.width + samples, _REZOOM_WIDTH, bias=False)
            self.second = nn.Linear(_REZOOM_WIDTH, 4 + 1 + classes, bias=False)
        self.dropout = nn.Dropout(0.5)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        cells = geometry.cells_of(maps[-1], self.stride)
        hidden = self.dropout(self.hidden(self.spec.input_scale * geometry.by_cell(maps[-1])))
        raw = _in_float32(self.first, hidden)
        box, logits = 50 * raw[..., :4], raw[..., 4:]
        outputs = {"cells": cells, "first": box, "first_logits": logits}
        if self.spec.rezoom:
            samples = self.dropout(self.sample(maps[self.early], cells[..., :2] + box[..., :2], box[..., 2:])) / 1000
            raw = _in_float32(self.second, self.dropout(self.zoomed(torch.cat([hidden, samples], -1)).relu()))
            box, logits = box + 5 * raw[..., :4], self.spec.rezoom_scale * raw[..., 4:]
            outputs |= {"refined": box, "refined_logits": logits}
        boxes = geometry.corners(cells[..., :2] + box[..., :2], box[..., 2:])
        return outputs | {"boxes": boxes, "scores": logits.detach().softmax(-1)[..., 1:]}

    def sample(self, early: Tensor, centres: Tensor, sizes: Tensor) -> Tensor:
        """N x cells x (points x channels). The gradient also reaches the box, through the sampling points."""
        (x, y), (width, height) = centres.unbind(-1), sizes.unbind(-1)
        to_x, to_y = (2 / self.early_stride / max(1, early.shape[axis] - 1) for axis in (3, 2))
        points = [
            torch.stack([(x + dx * width) * to_x - 1, (y + dy * height) * to_y - 1], -1)
            for dx, dy in itertools.product(self.spec.rezoom_x, self.spec.rezoom_y)
        ]
        early = early[:, : self.spec.rezoom_channels].float()
        sampled = functional.grid_sample(early, torch.stack(points, 2), padding_mode="border", align_corners=True)
        return sampled.permute(0, 2, 3, 1).flatten(2)


def _in_float32(layer: nn.Module, values: Tensor) -> Tensor:
    with torch.autocast(values.device.type, enabled=False):  # half precision would round a box by whole pixels
        return layer(values.float())


def counts(spec: DetectionSpec, batch: Batch) -> dict[str, Tensor]:
    return {}


def losses(task: DetectionSpec, outputs: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    spec, cells = task.fastbox, outputs["cells"][0]
    labels, target, counted = targets(spec, cells, batch)
    positive = (labels > 0)[..., None]
    score_weight, box_weight = spec.weights
    if LABELLED_CLASSES in batch:
        is_labelled = functional.pad(batch[LABELLED_CLASSES], (1, 0), value=1).bool()
        outputs = outputs | {
            name: marginal_logits(logits.transpose(1, 2), is_labelled, 0).transpose(1, 2)
            for name, logits in outputs.items()
            if name.endswith("logits")
        }

    def confidence(logits: Tensor, labels: Tensor) -> Tensor:
        return (counted * functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")).mean(1)

    terms = {
        "confidence": score_weight * confidence(outputs["first_logits"], labels),
        "box": box_weight * (positive * (target - outputs["first"]).abs()).sum(2).mean(1),
    }
    if spec.rezoom:
        is_inside = _is_inside(spec, outputs["first"].detach(), target)
        errors = (positive * (target - outputs["refined"])).square().clamp(max=100)
        terms["rezoom_confidence"] = 0.1 * score_weight * confidence(outputs["refined_logits"], labels * is_inside)
        terms["rezoom_box"] = 0.03 * box_weight * errors.sum(2).mean(1)
    logits = outputs.get("refined_logits", outputs["first_logits"])
    return terms | {"accuracy": (logits.argmax(2) == labels).float().mean(1)}


def targets(spec: FastBoxSpec, cells: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Per image and cell: its class or 0, its box as the head gives boxes, and whether its confidence counts."""
    x, y, stride = cells.unbind(1)
    centres, sizes = geometry.centres_and_sizes(batch["boxes"])
    dx, dy = (x - centres[..., :1]).abs(), (y - centres[..., 1:]).abs()
    overlaps = (2 * dx < sizes[..., :1] + stride) & (2 * dy < sizes[..., 1:] + stride)
    usable = geometry.is_object(batch["roles"]) & (sizes.amax(2) < spec.biggest_box)
    fits = usable[..., None] & overlaps & (dx.maximum(dy) < spec.focus * stride)
    distance, assigned = torch.where(fits, dx.square() + dy.square(), torch.inf).min(1)
    target = torch.cat([geometry.taken(centres, assigned) - cells[:, :2], geometry.taken(sizes, assigned)], 2)

    left, top, right, bottom = batch["boxes"][..., None].unbind(2)
    columns = (left + 2 < x + stride / 2) & (right - 2 >= x - stride / 2)
    rows = (top + 2 < y + stride / 2) & (bottom - 2 >= y - stride / 2)
    masked = ((batch["roles"] == Role.REGION)[..., None] & columns & rows).any(1) & spec.dont_care
    return geometry.taken(batch["classes"], assigned).long() * distance.isfinite(), target, ~masked


def _is_inside(spec: FastBoxSpec, boxes: Tensor, target: Tensor) -> Tensor | bool:
    if spec.rezoom_positive == "center":
        return ((boxes - target)[..., :2] / target[..., 2:].clamp(min=1)).square().sum(2) < 0.04
    if spec.rezoom_positive == "iou":
        return geometry.paired_ious(*(geometry.corners(*box.chunk(2, -1)) for box in (boxes, target)))[0] > 0.5
    return True
