"""Losses that are ratios of sums over the whole batch."""

import torch
from torch import Tensor

from raytrain.data.decoders import IGNORE


def overlaps(logits: Tensor, masks: Tensor, labelled_classes: Tensor | None = None) -> Tensor:
    """N x 2 x C: per image and class, the sum of probability times truth, and of probability plus truth."""
    probs = logits.softmax(1) * (masks != IGNORE)[:, None]
    if labelled_classes is not None:
        probs = probs * labelled_classes[:, :, None, None]
    truth = masks[:, None] == torch.arange(logits.shape[1], device=masks.device)[:, None, None]
    return torch.stack([(probs * truth).sum((2, 3)), probs.sum((2, 3)) + truth.sum((2, 3))], 1)


def soft_loss(kind: str, sums: Tensor, labelled: Tensor | None = None) -> Tensor:
    """One value per image. Their mean over the `labelled` images, by default all, is the loss of those as a batch, and
    they differ as the images' own losses do."""
    if labelled is not None:
        sums = torch.where(labelled[:, None, None], sums, 0)
    per_image = _ratio(kind, sums.detach())
    mean = per_image.mean() if labelled is None else (per_image * labelled).sum() / labelled.sum().clamp(min=1)
    return _ratio(kind, sums.sum(0)) + per_image - mean


def _ratio(kind: str, sums: Tensor) -> Tensor:
    intersection, total = sums.unbind(-2)
    if kind == "soft_f1":
        return 1 - 2 * intersection[..., 1:].sum(-1) / total[..., 1:].sum(-1).clamp(min=1e-9)
    return 1 - (intersection / (total - intersection).clamp(min=1e-9)).mean(-1)
