"""Datasets that label only some of a task's classes."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from raytrain.data.parts import PART
from raytrain.data.samples import array_column

LABELLED_CLASSES = "labelled classes"
"""In a table or batch of several datasets: per sample and class, 1 if the sample's dataset labels that class."""
_IMPOSSIBLE = -1e4  # finite, also in half precision, so that no target gives NaN


def labelled_classes(
    samples: pa.Table, classes: Sequence[str], by_part: Sequence[Collection[str]]
) -> dict[str, pa.Array]:
    """That column, unless every dataset labels every class: the step then costs no more than with one dataset."""
    is_labelled = np.array([[name in names for name in classes] for names in by_part], np.uint8)
    return {} if is_labelled.all() else {LABELLED_CLASSES: array_column(is_labelled[samples[PART].to_numpy()])}


def marginal_logits(logits: Tensor, is_labelled: Tensor, background: int) -> Tensor:
    """Logits whose softmax adds the probability of the unlabelled classes to the background's (Shi et al., 2021).

    `logits` is N x C x ..., and `is_labelled` N x C. A sample whose dataset has no background keeps its logits.
    """
    trailing = (1,) * (logits.ndim - 2)
    is_hidden = (~is_labelled & is_labelled[:, background, None]).view(*is_labelled.shape, *trailing)
    is_background = (torch.arange(logits.shape[1], device=logits.device) == background).view(-1, *trailing)
    pooled = logits.masked_fill(~(is_hidden | is_background), _IMPOSSIBLE).logsumexp(1, keepdim=True)
    return torch.where(is_background, pooled, logits.masked_fill(is_hidden, _IMPOSSIBLE))
