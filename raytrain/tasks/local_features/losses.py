"""One value per quadruple: P1 and P2 show one point, P3 another, and P4 a location without one."""

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.tasks.local_features.spec import LocalFeaturesSpec

_MARGINS = {"triplet": 5.0, "pair": 4.0, "hardest": 1.0}


def distance(one: Tensor, other: Tensor) -> Tensor:
    return ((one - other).square().sum(-1) + 1e-12).sqrt()  # the root of 0 has no gradient


def descriptor_loss(spec: LocalFeaturesSpec, descriptors: Tensor) -> Tensor:
    first, second, other = descriptors.unbind(1)[:3]
    positive, negative = distance(first, second), distance(first, other)
    negative = negative.minimum(distance(second, other)) if spec.anchor_swap else negative
    if spec.loss == "pair":
        return positive + functional.relu(_margin(spec) - negative)
    return functional.relu(positive - negative + _margin(spec))


def hardest_loss(spec: LocalFeaturesSpec, descriptors: Tensor, points: Tensor) -> Tensor:
    """Mishchuk et al., 2017."""
    first, second = descriptors.unbind(1)[:2]
    squares = first.square().sum(1, keepdim=True) - 2 * first @ second.T + second.square().sum(1)
    others = torch.where(points[:, None] == points, torch.inf, squares)
    nearest = others.amin(1).minimum(others.amin(0)).clamp(1e-12, 1e12).sqrt()
    return functional.relu(distance(first, second) - nearest + _margin(spec))


def classification_loss(scores: Tensor) -> Tensor:
    return functional.relu(1 - scores[:, :3]).sum(1) / 6 + functional.relu(1 + scores[:, 3]) / 2


def overlap(errors: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of unit squares at P1's and P2's errors of position, and a loss that still pulls when they are apart."""
    gaps = (errors[:, 0] - errors[:, 1]).abs()
    intersection = functional.relu(1 - gaps[:, 0]) * functional.relu(1 - gaps[:, 1])
    return intersection / (2 - intersection), 1 - intersection / (2 - intersection) + functional.relu(gaps - 1).sum(
        1
    ) / (2 - intersection).sqrt()


def _margin(spec: LocalFeaturesSpec) -> float:
    return _MARGINS[spec.loss] if spec.margin is None else spec.margin
