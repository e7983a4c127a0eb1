"""Losses that compare the unit vectors of a batch. A negative label is a false alarm: a negative, but no anchor."""

import torch
from torch import Tensor
from torch.nn import functional


def hardest_distances(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Per anchor, to its farthest positive, which may be itself, and to its nearest negative."""
    distances = (2 - 2 * features @ features.T + 1e-5).clamp(min=1e-12).sqrt()
    same = _same(labels)
    return torch.where(same, distances, 0).amax(1), torch.where(same, torch.inf, distances).amin(1)


def soft_margin(positive: Tensor, negative: Tensor) -> Tensor:
    """Of the hardest distances, this is the batch-hard triplet loss (Hermans, Beyer and Leibe, 2017)."""
    return functional.softplus(positive - negative)


def magnet(features: Tensor, labels: Tensor) -> Tensor:
    """Rippel et al., 2016, with one cluster per identity and a margin of 1. Each false alarm is a cluster."""
    same, is_anchor = _same(labels), labels >= 0
    centres = same.to(features) @ features / same.sum(1, keepdim=True)  # each sample's own
    squares = (features.square().sum(1, keepdim=True) - 2 * features @ centres.T + centres.square().sum(1)).clamp(min=0)
    variance = squares.diag().sum() / (is_anchor.sum() - 1).clamp(min=1)
    closeness = -squares / (2 * (variance + 1e-4)) - same.to(features)
    weights = (closeness - closeness.amax(1, keepdim=True)).exp()
    others = (weights * ~same / same.sum(1)).sum(1)
    return (-(1e-4 + weights.diag() / (1e-4 + others)).log()).clamp(min=0)


def of_anchors(values: Tensor, labels: Tensor) -> Tensor:
    """Values whose mean over the batch is the anchors' mean."""
    is_anchor = labels >= 0
    return torch.where(is_anchor, values, 0) * (len(labels) / is_anchor.sum().clamp(min=1))


def _same(labels: Tensor) -> Tensor:
    is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    return ((labels[:, None] == labels) & (labels >= 0)) | is_self
