"""Scores from pixel counts, which add up over batches and workers."""

import torch
from torch import Tensor

from raytrain.data.decoders import IGNORE


def count_pairs(truth: Tensor, values: Tensor, classes: int, levels: int) -> Tensor:
    """How many pixels of each true class (rows) have each value (columns). Ignored pixels count nowhere."""
    cells = torch.where(truth == IGNORE, classes * levels, truth.long() * levels + values)
    return torch.bincount(cells.flatten(), minlength=classes * levels + 1)[:-1].view(classes, levels)


def ious(confusion: Tensor, missed: Tensor | int = 0) -> Tensor:
    """Per class; NaN for one that is neither present nor predicted. `missed` pixels were taken for no class."""
    intersection = confusion.diag().double()
    return intersection / (confusion.sum(0) + confusion.sum(1) + missed - intersection)


def are_right(logits: Tensor, masks: Tensor) -> Tensor:
    """The pixels whose true class has the highest score. On a CPU this is much faster than `argmax`."""
    of_truth = logits.detach().gather(1, masks[:, None].long().clamp(max=logits.shape[1] - 1))[:, 0]
    return (of_truth == logits.detach().amax(1)) & (masks != IGNORE)
