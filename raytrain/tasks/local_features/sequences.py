"""The whole pipeline's figures on sequences with homographies, and SIFT's by the same code."""

import cv2
import numpy as np

from raytrain.data import samples
from raytrain.data.labels import keypoints
from raytrain.data.split import Split
from raytrain.tasks.local_features.extraction import extract, extract_sift
from raytrain.tasks.local_features.metrics import pair_figures
from raytrain.tasks.local_features.networks import Head
from raytrain.tasks.local_features.spec import LocalFeaturesSpec


def sequence_figures(spec: LocalFeaturesSpec, head: Head, split: Split) -> dict[str, float]:
    """Means over the pairs of a sequence's first image with each of its others."""
    sequences: dict[int, dict[str | bytes, np.ndarray]] = {}
    for row in split.table.select(["group", "image", "from_first"]).to_pylist():
        sequences.setdefault(row["group"], {})[row["image"]] = np.reshape(row["from_first"], (3, 3))
    figures = []
    for views in sequences.values():
        found, matrices = [], []
        for file, matrix in views.items():
            image, resizing = _shrunk(keypoints.grey(samples.load(split.reader.root, file)), spec.longest_side)
            found.append({"": extract(spec, head, image), "sift_": extract_sift(image, spec.keypoints)})
            matrices.append(resizing @ matrix)
        for other, matrix in zip(found[1:], matrices[1:], strict=True):
            own = {
                prefix: pair_figures(found[0][prefix], other[prefix], matrix @ np.linalg.inv(matrices[0]))
                for prefix in other
            }
            figures.append({prefix + name: value for prefix, each in own.items() for name, value in each.items()})
    return {name: float(np.mean([each[name] for each in figures])) for name in figures[0]}


def _shrunk(image: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Also the matrix from the image's pixels to the result's."""
    size = [max(1, round(side * min(1, longest / max(image.shape)))) for side in image.shape[::-1]]
    across, down = size[0] / image.shape[1], size[1] / image.shape[0]
    matrix = np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA), matrix
