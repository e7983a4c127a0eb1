"""Where an image lies in the model's input: stretched over all of it, or letterboxed in its middle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raytrain.recipe.input_spec import Fit

PADDING = 114
"""The grey around a letterboxed image, as most detectors have it."""


@dataclass(frozen=True)
class Canvas:
    """A `frame` is the height and width of an original image, and `frames` may be an array of those."""

    size: tuple[int, int]
    fit: Fit = "stretch"

    def inner_size(self, frame: tuple[int, int]) -> tuple[int, int]:
        height, width = self._placed(frame)[1].tolist()
        return height, width

    def window(self, frame: tuple[int, int]) -> tuple[slice, slice]:
        """The rows and columns that show the image."""
        (top, left), (height, width) = (pair.tolist() for pair in self._placed(frame))
        return slice(top, top + height), slice(left, left + width)

    def padded(self, pixels: NDArray[Any], value: int) -> NDArray[Any]:
        """From an array of `inner_size`."""
        spare = [side - inner for side, inner in zip(self.size, pixels.shape, strict=False)]
        margins = [(count // 2, count - count // 2) for count in spare] + [(0, 0)] * (pixels.ndim - 2)
        return np.pad(pixels, margins, constant_values=value) if any(spare) else pixels

    def boxes_from(self, frames: ArrayLike, boxes: NDArray[Any]) -> NDArray[Any]:
        """From the original images' pixels to the model's."""
        corner, inner = self._placed(frames)
        return np.asarray(boxes * _for_boxes(inner / np.asarray(frames)) + _for_boxes(corner))

    def boxes_to(self, frame: tuple[int, int], boxes: NDArray[Any]) -> NDArray[np.float32]:
        """The other way. What lies on the padding is cut."""
        corner, inner = self._placed(frame)
        in_frame = (boxes - _for_boxes(corner)) * _for_boxes(np.divide(frame, inner))
        return np.asarray(in_frame.clip(0, _for_boxes(np.asarray(frame))), np.float32)

    def _placed(self, frames: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Top and left, and height and width."""
        size, frames = np.array(self.size), np.asarray(frames)
        inner = np.broadcast_to(size, frames.shape)
        if self.fit == "letterbox":
            inner = np.round(frames * (size / frames).min(-1, keepdims=True)).clip(min=1).astype(np.int64)
        return (size - inner) // 2, inner


def _for_boxes(rows_and_columns: NDArray[Any]) -> NDArray[Any]:
    return np.tile(rows_and_columns[..., ::-1], 2)
