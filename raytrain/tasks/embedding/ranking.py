"""Rank-k and mAP by the Market-1501 protocol."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

RANKS = (1, 5, 10, 20)
_CELLS_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class Entries:
    features: Tensor
    labels: Tensor
    cameras: Tensor

    def __getitem__(self, index: Tensor | slice) -> "Entries":
        return Entries(self.features[index], self.labels[index], self.cameras[index])


def compare(queries: Entries, gallery: Entries) -> tuple[Tensor, Tensor, Tensor]:
    """Cosines, and which pairs are good and wrong. One identity seen by one camera is neither."""
    wrong = queries.labels[:, None] != gallery.labels
    good = ~wrong & (queries.cameras[:, None] != gallery.cameras)
    return (queries.features @ gallery.features.T).nan_to_num_(-2), good, wrong


def ranking_scores(queries: Entries, gallery: Entries) -> dict[str, float]:
    """Means over the queries that have a good entry. A tie ranks the wrong entry first."""
    size = max(1, _CELLS_PER_CHUNK // len(gallery.labels))
    chunks = [_score(queries[start : start + size], gallery) for start in range(0, len(queries.labels), size)]
    first, plain, trapezoid = torch.cat(chunks).unbind(1)
    return {
        **{f"rank{k}": (first <= k).double().mean().item() for k in RANKS},
        "map": plain.mean().item(),
        "map_trapezoid": trapezoid.mean().item(),
        "queries": len(first),
    }


def _score(queries: Entries, gallery: Entries) -> Tensor:
    """Per query with a good entry: that entry's best position, the plain AP and the trapezoid AP."""
    cosines, good, wrong = compare(queries, gallery)
    found = good.sum(1, keepdim=True)
    good_cosines = torch.where(good, cosines, -torch.inf).topk(max(1, int(found.max()))).values
    wrong_cosines = torch.from_numpy(np.sort(torch.where(wrong, cosines, -torch.inf).numpy()))
    hits = torch.arange(1, good_cosines.shape[1] + 1).double()
    position = hits + wrong_cosines.shape[1] - torch.searchsorted(wrong_cosines, good_cosines)
    precision = hits / position
    before = torch.where(position == 1, 1, (hits - 1) / (position - 1))
    plain, trapezoid = ((each * (hits <= found)).sum(1) / found[:, 0] for each in (precision, (precision + before) / 2))
    return torch.stack([position[:, 0], plain, trapezoid], 1)[found[:, 0] > 0]
