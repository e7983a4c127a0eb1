"""Appearance features of boxes, as DeepSORT and trackers like it want them."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image

from raytrain.data.decoders import UNREADABLE, ImageDecoder, open_rgb
from raytrain.errors import InputError
from raytrain.formats.mot import frames_of, read_rows
from raytrain.serving.predictor import batched
from raytrain.storage import StoragePath

_BATCH = 64
_MOT_COLUMNS = 10


class BoxEncoder:
    """`encoder(bgr_image, boxes)` gives a unit vector for each box of x, y, width and height."""

    def __init__(self, features: Callable[[np.ndarray], np.ndarray], size: tuple[int, int]) -> None:
        """`features` takes uint8 RGB crops of that size."""
        self._features, self.size = features, size
        self.length = features(np.zeros((1, *size, 3), np.uint8)).shape[1]

    def __call__(self, bgr_image: np.ndarray, boxes: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
        crops = (self._crop(bgr_image, box) for box in boxes)
        features = [self._features(np.stack(batch)) for batch in batched(crops, _BATCH)]
        return np.concatenate([np.zeros((0, self.length), np.float32), *features])

    def _crop(self, image: np.ndarray, box: Sequence[float] | np.ndarray) -> np.ndarray:
        left, top, right, bottom = crop_of(box, self.size, image.shape[:2])
        if left >= right or top >= bottom:
            warnings.warn(f"the box {list(box)} shows nothing of the image; noise takes its place", stacklevel=2)
            return np.random.default_rng(0).integers(0, 256, (*self.size, 3), np.uint8)
        return ImageDecoder(self.size).resized(Image.fromarray(image[top:bottom, left:right, ::-1]))


def crop_of(box: Sequence[float] | np.ndarray, size: Sequence[int], frame: Sequence[int]) -> list[int]:
    """Left, top, right and bottom: the box's height, and about its centre the width that the model's shape asks for."""
    x, y, width, height = box
    half_width = height * size[1] / size[0] / 2
    corners = np.array([x + width / 2 - half_width, y, x + width / 2 + half_width, y + height]).astype(int)
    return list(corners.clip(0, [frame[1] - 1, frame[0] - 1] * 2).tolist())


def sequence_features(encoder: BoxEncoder, sequence: StoragePath) -> np.ndarray:
    """The ten MOTChallenge columns of each line of `det/det.txt`, followed by its features, in order of frame."""
    frames = frames_of(sequence)
    by_frame: dict[int, list[list[float]]] = {}
    for number, row in read_rows(sequence / "det/det.txt", frames):
        by_frame.setdefault(number, []).append([*row, *[-1] * _MOT_COLUMNS][:_MOT_COLUMNS])

    def blocks() -> Iterator[np.ndarray]:
        for number, rows in sorted(by_frame.items()):
            try:
                image = np.asarray(open_rgb(sequence.at(frames[number]).read_within()))[..., ::-1]
            except UNREADABLE as error:
                raise InputError(f"{sequence.at(frames[number])}: {error}") from None
            yield np.hstack([rows, encoder(image, [row[2:6] for row in rows])])

    return np.concatenate([np.zeros((0, _MOT_COLUMNS + encoder.length)), *blocks()])
