import io
import posixpath
from collections.abc import Collection, Mapping
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.data.decoders import open_rgb
from raytrain.data.labels import keypoints
from raytrain.storage import StoragePath
from raytrain.tasks.local_features.extraction import extract
from raytrain.tasks.local_features.metrics import distances, mutual_matches
from raytrain.tasks.reporting import Collected, Prediction, Reporter, nested, png, write_lines

_MAX_MATCHES_DRAWN = 100
_COLMAP_LENGTH, _COLMAP_FLOOR = 512, 2.5


class KeypointReporter(Reporter):
    sees_whole_images = True

    def of_whole(self, head: Any, image: Image.Image) -> Prediction:
        features = extract(self.spec, head, np.asarray(image.convert("L")))
        opencv = keypoints.as_opencv(features.keypoints)
        return {"keypoints": features.keypoints, "descriptors": features.descriptors, "opencv": opencv}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return dict.fromkeys(("keypoints", "descriptors"), nested(pa.float32(), 2))

    def files(self, name: str, prediction: Prediction, extras: Collection[str]) -> dict[str, bytes]:
        """LIFT's own two files. Angles are in degrees in the first, and in radians in the second."""
        import h5py

        x, y, scale, angle, response = prediction["keypoints"].astype(float).T
        cos, sin, zeros = scale * np.cos(angle), scale * np.sin(angle), np.zeros_like(x)
        rows = np.column_stack([x, y, scale, angle, response, zeros, scale**-2, zeros, scale**-2, cos, -sin, sin, cos])
        descriptors, text = io.BytesIO(), io.BytesIO()
        with h5py.File(descriptors, "w") as file:
            file.update(keypoints=rows, descriptors=prediction["descriptors"])
        rows[:, 3] = np.degrees(angle)
        np.savetxt(text, rows, "%.7g", header=f"13\n{len(rows)}", comments="")
        return {f"{name}_kp.txt": text.getvalue(), f"{name}_desc.h5": descriptors.getvalue()}

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        """`colmap/` is what `colmap feature_importer` reads. Two images also get their matches drawn."""
        pair = []
        for row in predictions.rows():
            points, descriptors = np.reshape(row["keypoints"], (-1, 5)), np.reshape(row["descriptors"], (-1, 128))
            suffix = posixpath.splitext(row["input"])[1]
            lines = (
                f"{x + 0.5:.3f} {y + 0.5:.3f} {scale:.3f} {angle:.4f} {' '.join(map(str, values))}"
                for (x, y, scale, angle, _), values in zip(points.tolist(), as_bytes(descriptors).tolist(), strict=True)
            )
            file = folder / f"colmap/{row['name'].removesuffix(suffix)}{suffix}.txt"
            write_lines(file, [f"{len(points)} 128", *lines])
            if predictions.count == 2 and row["frame"] is None:
                pair.append((np.asarray(open_rgb(StoragePath.parse(row["input"]).read_within())), points, descriptors))
        if len(pair) == 2:
            (folder / "matches.png").write(png(draw_matches(*pair)))

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        flags = cv2.DRAW_MATCHES_FLAGS_DRAW_RICH_KEYPOINTS
        return Image.fromarray(cv2.drawKeypoints(np.asarray(image), prediction["opencv"], None, (60, 255, 60), flags))


def as_bytes(descriptors: np.ndarray) -> np.ndarray:
    """COLMAP matches bytes whose length is 512, as SIFT's. Signed values are lifted above 0 first."""

    def unit(values: np.ndarray) -> np.ndarray:
        return np.asarray(values / np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-12))

    lifted = unit(descriptors) + (descriptors.min(initial=0) < 0) * _COLMAP_FLOOR / 128**0.5
    return np.asarray((_COLMAP_LENGTH * unit(lifted.clip(min=0))).round().clip(0, 255), np.uint8)


def draw_matches(one: tuple[np.ndarray, ...], other: tuple[np.ndarray, ...]) -> Image.Image:
    """Each is an image, its keypoints and their descriptors. The most distinctive mutual matches are drawn."""
    gaps = distances(one[2], other[2])
    pairs = mutual_matches(gaps)
    nearest = np.sort(gaps[pairs[:, 0]], 1)[:, :2]
    best = np.argsort(nearest[:, 0] / nearest[:, -1].clip(min=1e-12)) if len(pairs) else pairs[:, 0]
    matches = [cv2.DMatch(first, second, 0) for first, second in pairs[best[:_MAX_MATCHES_DRAWN]].tolist()]
    points = [keypoints.as_opencv(view[1]) for view in (one, other)]
    flags = cv2.DRAW_MATCHES_FLAGS_NOT_DRAW_SINGLE_POINTS
    return Image.fromarray(cv2.drawMatches(one[0], points[0], other[0], points[1], matches, None, flags=flags))
