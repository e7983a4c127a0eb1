"""Losses of pixels, and losses of regions, which compare sums over pixels.

They take N x C x h x w log-probabilities, and N x k x h x w labels: the k pixels that each cell stands for.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.data.decoders import IGNORE

_SMOOTHING = 5e-4  # of the image's pixels, so that a class's stray pixel does not weigh as much as the road


def labels_by_cell(masks: Tensor, cells: torch.Size) -> Tensor:
    stride = max(math.ceil(pixels / count) for pixels, count in zip(masks.shape[1:], cells, strict=True))
    margins = (0, stride * cells[1] - masks.shape[2], 0, stride * cells[0] - masks.shape[1])
    return functional.pixel_unshuffle(functional.pad(masks[:, None], margins, value=IGNORE), stride).long()


def pixel_terms(log_probabilities: Tensor, labels: Tensor, class_weights: Tensor | None) -> dict[str, Tensor]:
    is_labelled, known = labels != IGNORE, labels.clamp(max=log_probabilities.shape[1] - 1)
    of_truth = log_probabilities.gather(1, known)
    weights = is_labelled if class_weights is None else is_labelled * class_weights[known]
    is_right = (of_truth == log_probabilities.detach().amax(1, keepdim=True)) & is_labelled
    return {"accuracy": is_right.sum((1, 2, 3)), "cross_entropy": -(weights * of_truth).sum((1, 2, 3))}


def overlaps(log_probabilities: Tensor, labels: Tensor, labelled_classes: Tensor | None = None) -> Tensor:
    """N x 3 x C: per image and class, the sums of probability times truth, of probability, and of truth."""
    probabilities, is_labelled = log_probabilities.exp(), (labels != IGNORE).float()
    truth = torch.zeros_like(probabilities).scatter_add_(1, labels.clamp(max=probabilities.shape[1] - 1), is_labelled)
    predicted = (probabilities * is_labelled.sum(1, keepdim=True)).sum((2, 3))
    if labelled_classes is not None:
        predicted = predicted * labelled_classes
    return torch.stack([(probabilities * truth).sum((2, 3)), predicted, truth.sum((2, 3))], 1)


def tversky(sums: Tensor, miss_weight: float) -> Tensor:
    """Per image, the mean over the classes that it shows (Salehi et al., 2017). A `miss_weight` of 0.5 gives Dice."""
    found, predicted, true = sums.unbind(1)
    smoothing = _SMOOTHING * true.sum(1, keepdim=True).clamp(min=1)
    index = (found + smoothing) / (torch.lerp(predicted, true, miss_weight) + smoothing)
    return ((1 - index) * (true > 0)).sum(1) / (true > 0).sum(1).clamp(min=1)


def soft_loss(kind: str, sums: Tensor, labelled: Tensor | None = None) -> Tensor:
    """One value per image. Their mean over the `labelled` images, by default all, is the loss of those as a batch, and
    they differ as the images' own losses do."""
    if labelled is not None:
        sums = torch.where(labelled[:, None, None], sums, 0)
    per_image = _ratio(kind, sums.detach())
    mean = per_image.mean() if labelled is None else (per_image * labelled).sum() / labelled.sum().clamp(min=1)
    return _ratio(kind, sums.sum(0)) + per_image - mean


def _ratio(kind: str, sums: Tensor) -> Tensor:
    intersection, predicted, true = sums.unbind(-2)
    total = predicted + true
    if kind == "soft_f1":
        return 1 - 2 * intersection[..., 1:].sum(-1) / total[..., 1:].sum(-1).clamp(min=1e-9)
    return 1 - (intersection / (total - intersection).clamp(min=1e-9)).mean(-1)
