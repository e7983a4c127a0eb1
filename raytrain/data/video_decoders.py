"""Decoders of a video's rows: frames, and feature vectors."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from raytrain.data.decoders import ImageDecoder, PartsDecoder, Pixels
from raytrain.data.media import video
from raytrain.data.media.rendering import DEFAULT, Rendering

WHOLE_FILE = -1
"""The number of a frame that is a picture file of its own."""


@dataclass(frozen=True)
class FrameDecoder(PartsDecoder):
    size: tuple[int, int]
    context: tuple[str]
    """The column of frame numbers."""
    rendering: Rendering = DEFAULT

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, 3)

    def parts(self, file: IO[bytes], contexts: Sequence[tuple[Any, ...]], out: Pixels) -> None:
        numbers = np.array(contexts)[:, 0]
        if numbers[0] == WHOLE_FILE:
            out[:] = ImageDecoder(self.size, self.rendering)(file.read())
            return
        with video.opened(file) as clip:
            for number, pixels in clip.frames(set(numbers.tolist()), self.size):
                out[numbers == number] = pixels


@dataclass(frozen=True)
class VectorDecoder(PartsDecoder):
    width: int
    context: tuple[str]
    dtype = np.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def parts(self, file: IO[bytes], contexts: Sequence[tuple[Any, ...]], out: Pixels) -> None:
        vectors = read_vectors(file.read())
        if vectors.shape[1] != self.width:
            raise ValueError(f"its vectors have {vectors.shape[1]} values, and the others {self.width}")
        out[:] = vectors[np.array(contexts)[:, 0]]


def read_vectors(content: bytes) -> np.ndarray:
    """Frames x values, from a `.npy` file."""
    vectors = np.array(np.load(io.BytesIO(content), allow_pickle=False), np.float32, ndmin=2, order="C")
    if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
        raise ValueError(f"expected finite vectors as frames x values, not {list(vectors.shape)}")
    return vectors
