"""Scores from pixel counts, which add up over batches and workers."""

import torch
from torch import Tensor

from raytrain.data.decoders import IGNORE

_LEVELS = 256


def count_pairs(truth: Tensor, values: Tensor, classes: int, levels: int) -> Tensor:
    """How many pixels of each true class (rows) have each value (columns). Ignored pixels count nowhere."""
    cells = torch.where(truth == IGNORE, classes * levels, truth.long() * levels + values)
    return torch.bincount(cells.flatten(), minlength=classes * levels + 1)[:-1].view(classes, levels)


def mean_iou(confusion: Tensor) -> float:
    """Over the classes that are present or predicted."""
    both = confusion.diag().double()
    return (both / (confusion.sum(0) + confusion.sum(1) - both)).nanmean().item()


def foreground_histogram(truth: Tensor, probability: Tensor) -> Tensor:
    """Background (row 0) and foreground (row 1) pixels by the highest threshold k/255 that they reach."""
    level = (probability * (_LEVELS - 1)).nan_to_num().long().clamp(0, _LEVELS - 1)
    return count_pairs(torch.where(truth == IGNORE, truth, truth.clamp(max=1)), level, 2, _LEVELS)


def kitti_scores(histogram: Tensor) -> dict[str, float]:
    """The KITTI road benchmark's MaxF, the first threshold that reaches it, and its 11-point average precision."""
    false, true = histogram.flip(1).cumsum(1).flip(1).double()
    precision, recall = true / (true + false).clamp(min=1), true / true[0].clamp(min=1)
    f_measure = (2 * precision * recall / (precision + recall)).nan_to_num()
    best = [torch.where(recall >= tenths / 10, precision, 0).max() for tenths in range(11)]
    return {
        "max_f": f_measure.max().item(),
        "max_f_threshold": int(f_measure.argmax()) / (_LEVELS - 1),
        "average_precision": torch.stack(best).mean().item(),
    }
