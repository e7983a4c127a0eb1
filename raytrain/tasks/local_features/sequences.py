"""The whole pipeline's metrics on sequences with homographies, and SIFT's by the same code."""

import cv2
import numpy as np

from raytrain.data import samples
from raytrain.data.labels import keypoints
from raytrain.data.split import Split
from raytrain.tasks.local_features.extraction import extract, extract_sift
from raytrain.tasks.local_features.head import Head
from raytrain.tasks.local_features.metrics import Found, pair_metrics
from raytrain.tasks.local_features.spec import LocalFeaturesSpec


def sequence_metrics(spec: LocalFeaturesSpec, head: Head, split: Split) -> dict[str, float]:
    """Means over the pairs of a sequence's first image with each of its others."""
    sequences: dict[int, dict[str | bytes, np.ndarray]] = {}
    for row in split.table.select(["group", "image", "from_first"]).to_pylist():
        sequences.setdefault(row["group"], {})[row["image"]] = np.reshape(row["from_first"], (3, 3))
    pairs = []
    for views in sequences.values():
        features, matrices = [], []
        for file, matrix in views.items():
            image, resizing = _shrunk(keypoints.grey(samples.load(split.reader.root, file)), spec.longest_side)
            features.append(_by_method(spec, head, image))
            matrices.append(resizing @ matrix)
        for other, matrix in zip(features[1:], matrices[1:], strict=True):
            homography = matrix @ np.linalg.inv(matrices[0])
            by_method = {prefix: _scores(features[0][prefix], other[prefix], homography) for prefix in other}
            pairs.append({prefix + name: value for prefix in by_method for name, value in by_method[prefix].items()})
    return {name: float(np.mean([pair[name] for pair in pairs])) for name in pairs[0]}


def _scores(one: Found, other: Found, homography: np.ndarray) -> dict[str, float]:
    return {"keypoints": (len(one.keypoints) + len(other.keypoints)) / 2} | pair_metrics(one, other, homography)


def _by_method(spec: LocalFeaturesSpec, head: Head, image: np.ndarray) -> dict[str, Found]:
    """By the prefix of their metrics."""
    learned = extract(spec, head, image)
    if not spec.equal_counts:
        return {"": learned, "sift_": extract_sift(image, spec.keypoints)}
    sift = extract_sift(image, len(learned.keypoints))
    count = min(len(learned.keypoints), len(sift.keypoints))
    return {"": learned.first(count), "sift_": sift.first(count)}


def _shrunk(image: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Also the matrix from the image's pixels to the result's."""
    size = [max(1, round(side * min(1, longest / max(image.shape)))) for side in image.shape[::-1]]
    scale_x, scale_y = size[0] / image.shape[1], size[1] / image.shape[0]
    matrix = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA), matrix
