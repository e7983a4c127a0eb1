import torch
from torch import Tensor
from torch.nn import functional


def batch_hard_triplet(features: Tensor, labels: Tensor) -> Tensor:
    """Per anchor: softplus(distance to its farthest positive - distance to its nearest negative), on unit vectors."""
    distances = (2 - 2 * features @ features.T + 1e-5).clamp(min=1e-12).sqrt()
    same = labels[:, None] == labels
    farthest_positive = torch.where(same, distances, 0).amax(1)
    nearest_negative = torch.where(same, torch.inf, distances).amin(1)
    return functional.softplus(farthest_positive - nearest_negative)
