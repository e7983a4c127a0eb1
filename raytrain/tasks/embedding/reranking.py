"""k-reciprocal re-ranking (Zhong et al., 2017) on sparse matrices, so memory grows with the images, not their pairs."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

_NEIGHBOURS, _AVERAGED_OVER, _COSINE_WEIGHT = 20, 6, 0.3
_CELLS_PER_CHUNK = 1 << 22


def reranked(queries: Tensor, gallery: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from query indices to their rows of negated distances."""
    features = torch.cat([queries, gallery]).nan_to_num(0)
    # Filled in place, since a list of small results between the large chunks would fragment the heap.
    neighbours = np.empty((len(features), min(_NEIGHBOURS + 1, len(features))), np.int64)
    spans = features.new_empty(len(features))
    for rows in torch.arange(len(features)).split(max(1, _CELLS_PER_CHUNK // len(features))):
        cosines = features[rows] @ features.T
        neighbours[rows.numpy()] = cosines.topk(neighbours.shape[1]).indices.numpy()
        spans[rows] = (1 - cosines.amin(1)).clamp(min=1e-9)
    profiles = _profiles(features, neighbours, spans)
    of_gallery = profiles[len(queries) :].tocsc()

    def similarity(rows: Tensor) -> Tensor:
        shared = np.zeros((len(rows), len(gallery)), np.float32)
        for index, row in enumerate(rows.tolist()):
            entries = slice(*profiles.indptr[row : row + 2])
            columns = of_gallery[:, profiles.indices[entries]]
            least = np.minimum(columns.data, profiles.data[entries].repeat(np.diff(columns.indptr)))
            shared[index] = np.bincount(columns.indices, least, len(gallery))
        jaccard = torch.from_numpy(1 - shared / (2 - shared))
        plain = (1 - features[rows] @ features[len(queries) :].T) / spans[rows, None]
        return -jaccard.lerp(plain, _COSINE_WEIGHT)

    return similarity


def _profiles(features: Tensor, neighbours: np.ndarray, spans: Tensor) -> sparse.csr_array:
    """Per image, weights on the images that it is mutually near to."""
    count = len(features)

    def nearest(k: int) -> sparse.csr_array:
        near = neighbours[:, :k]
        row_starts = np.arange(count + 1) * near.shape[1]
        return sparse.csr_array((np.ones(near.size), near.ravel(), row_starts), (count, count))

    mutual, closer = (graph * graph.T for graph in (nearest(_NEIGHBOURS + 1), nearest(_NEIGHBOURS // 2 + 1)))
    # A neighbour brings its own closer ones along, if more than two thirds of those are neighbours already.
    shared = ((mutual @ closer.T) * mutual).tocoo()
    shared.data = (shared.data > 2 / 3 * closer.sum(1)[shared.col]).astype(float)
    rows, columns = (mutual + shared.tocsr() @ closer).nonzero()
    pairs = torch.from_numpy(np.stack([rows, columns], 1)).split(1 << 13)
    distances = torch.cat([(1 - torch.linalg.vecdot(*features[chunk.T])) / spans[chunk[:, 0]] for chunk in pairs])
    weights = sparse.csr_array((np.exp(-distances.numpy()), (rows, columns)), (count, count))
    averaging = nearest(_AVERAGED_OVER) / min(_AVERAGED_OVER, count)
    return (averaging @ (weights / np.maximum(weights.sum(1), 1e-12)[:, None])).tocsr()
