"""Rank-k and mAP by the Market-1501 protocol, and single-shot CMC."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

RANKS = (1, 5, 10, 20)
_CELLS_PER_CHUNK = 1 << 22
_FIRST_GALLERY_SEED = 4321
_THRESHOLD_LEVELS = 2000


@dataclass(frozen=True)
class Entries:
    features: Tensor
    labels: Tensor
    cameras: Tensor

    def __getitem__(self, index: Tensor | slice | list[int]) -> "Entries":
        return Entries(self.features[index], self.labels[index], self.cameras[index])

    def __len__(self) -> int:
        return len(self.labels)


def compare(queries: Entries, gallery: Entries) -> tuple[Tensor, Tensor, Tensor]:
    """Cosines, and which pairs are good and wrong. One identity seen by one camera is neither."""
    wrong = queries.labels[:, None] != gallery.labels
    good = ~wrong & (queries.cameras[:, None] != gallery.cameras)
    return (queries.features @ gallery.features.T).nan_to_num_(-2), good, wrong


def ranking_scores(
    queries: Entries, gallery: Entries, similarity: Callable[[Tensor], Tensor] | None = None
) -> dict[str, float]:
    """Means over the queries that have a good entry. A tie ranks the wrong entry first.

    `similarity` takes query indices and returns their rows against the gallery; by default those are cosines.
    """
    query_features, gallery_features = queries.features.nan_to_num(0), gallery.features.nan_to_num(0)
    labels, by_label = gallery.labels.sort(stable=True)
    starts, ends = (torch.searchsorted(labels, queries.labels.contiguous(), right=right) for right in (False, True))
    chunk = max(1, _CELLS_PER_CHUNK // len(gallery))
    threads = torch.get_num_threads()
    buffer = query_features.new_empty(chunk, len(gallery))
    per_query = torch.full((len(queries), 3), torch.nan, dtype=torch.float64)
    with ThreadPoolExecutor(threads) as pool:
        for rows in (ends > starts).nonzero()[:, 0].split(chunk):
            if similarity:
                values = similarity(rows)
            else:
                values = torch.mm(query_features[rows], gallery_features.T, out=buffer[: len(rows)])
            # Only a query's own identity needs a closer look, so no mask as large as the gallery is made.
            offsets = starts[rows, None] + torch.arange(int((ends - starts)[rows].max()))
            same_id = by_label[offsets.minimum(ends[rows, None] - 1)]
            good = (offsets < ends[rows, None]) & (gallery.cameras[same_id] != queries.cameras[rows, None])
            of_good = torch.where(good, values.gather(1, same_id), -torch.inf).sort(descending=True).values
            values.scatter_(1, same_id, -torch.inf)
            list(pool.map(np.ndarray.sort, np.array_split(values.numpy(), threads)))  # in place
            per_query[rows] = _precisions(len(gallery) - torch.searchsorted(values, of_good), good.sum(1, keepdim=True))
    best_rank, plain, trapezoid = per_query[~per_query[:, 1].isnan()].unbind(1)
    return {
        **{f"rank{k}": (best_rank <= k).double().mean().item() for k in RANKS},
        "map": plain.mean().item(),
        "map_trapezoid": trapezoid.mean().item(),
        "queries": len(best_rank),
    }


def _precisions(wrong_before: Tensor, good_count: Tensor) -> Tensor:
    """Per query: the best position of a good entry, the plain AP and the trapezoid AP. Without one, the APs are NaN."""
    hits = torch.arange(1, wrong_before.shape[1] + 1).double()
    position = hits + wrong_before
    precision = hits / position
    previous = torch.where(position == 1, 1, (hits - 1) / (position - 1))
    terms = (precision, (precision + previous) / 2)
    plain, trapezoid = ((term * (hits <= good_count)).sum(1) / good_count[:, 0] for term in terms)
    return torch.stack([position[:, 0], plain, trapezoid], 1)


def single_shot_scores(entries: Entries, galleries: int) -> dict[str, float]:
    """Rank-k in galleries of one image per identity, each probed by an image from another camera if there is one."""
    seen: dict[int, dict[int, list[int]]] = {}
    for row, (label, camera) in enumerate(zip(entries.labels.tolist(), entries.cameras.tolist(), strict=True)):
        seen.setdefault(label, {}).setdefault(camera, []).append(row)
    views = [list(seen[label].values()) for label in sorted(seen)]
    views = [cameras if len(cameras) > 1 else [[row] for row in cameras[0]] for cameras in views]
    views = [cameras for cameras in views if len(cameras) > 1]
    size = max(1, _CELLS_PER_CHUNK // len(views))
    # Allocated once: small results between large temporaries fragment the heap, which then grows with all pairs.
    buffer = entries.features.new_empty(min(size, len(views)), len(views))
    positions = torch.empty(galleries, len(views))
    for number in range(galleries):
        pairs = []
        draws = np.random.RandomState(_FIRST_GALLERY_SEED + number).rand(len(views), 4).tolist()
        for cameras, (first, second, *within) in zip(views, draws, strict=True):
            one = int(first * len(cameras))
            two = (cameras[one], cameras[(one + 1 + int(second * (len(cameras) - 1))) % len(cameras)])
            pairs.append([rows[int(draw * len(rows))] for rows, draw in zip(two, within, strict=True)])
        probes, gallery = entries.features[torch.tensor(pairs)].nan_to_num(0).unbind(1)
        for rows in torch.arange(len(pairs)).split(size):
            cosines = torch.mm(probes[rows], gallery.T, out=buffer[: len(rows)])
            positions[number, rows] = cosines.ge_(cosines.gather(1, rows[:, None])).sum(1)
    return {f"cmc{k}": (positions <= k).double().mean().item() for k in RANKS}


def suggested_threshold(queries: Entries, gallery: Entries) -> dict[str, float]:
    """The cosine distance that best parts good from wrong pairs, when both kinds of mistake weigh the same."""
    count = min(len(queries), max(64, _CELLS_PER_CHUNK // len(gallery)))
    cosines, *masks = compare(queries[torch.linspace(0, len(queries) - 1, count).long()], gallery)
    distances, edges = (1 - cosines).numpy(), np.linspace(0, 2, _THRESHOLD_LEVELS + 1)[1:]
    accepted, mistaken = (
        np.searchsorted(np.sort(distances[mask.numpy()]), edges.astype(np.float32), "right") / max(1, int(mask.sum()))
        for mask in masks
    )
    ties = np.flatnonzero(accepted - mistaken == (accepted - mistaken).max())
    best = ties[len(ties) // 2]
    return {"threshold": edges[best], "threshold_recall": accepted[best], "threshold_false_accepts": mistaken[best]}
