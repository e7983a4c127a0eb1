"""The type of a batch's column: its shape and dtype per sample, and how it moves under augmentation."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from raytrain.data.decoders import IGNORE, Decoder
from raytrain.errors import InputError, some

Geometry = Literal["mask", "points", "boxes"]
"""A value per pixel, pixel coordinates as (x, y), or boxes as x1 y1 x2 y2."""


@dataclass(frozen=True)
class Field:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    geometry: Geometry | None = None

    def __post_init__(self) -> None:
        if self.geometry not in (None, *get_args(Geometry)):
            raise InputError(f"geometry: '{self.geometry}' is none of {some(get_args(Geometry))}")
        if self.geometry == "mask" and len(self.shape) != 2:
            raise InputError(f"geometry: a mask has one value per pixel, but this has the shape {list(self.shape)}")

    @classmethod
    def decoded_by(cls, decoder: Decoder) -> "Field":
        return cls(tuple(decoder.shape), np.dtype(getattr(decoder, "dtype", np.uint8)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def unlabelled(self) -> float:
        """What a mask holds where augmentation shows the outside of the image."""
        return math.nan if self.dtype.kind == "f" else IGNORE

    def zeros(self, count: int) -> NDArray[Any]:
        return np.zeros((count, *self.shape), self.dtype)

    def view(self, buffer: Any, count: int, offset: int) -> NDArray[Any]:
        """`count` samples that begin `offset` bytes into a buffer, without a copy."""
        return np.frombuffer(buffer, self.dtype, count * math.prod(self.shape), offset).reshape(count, *self.shape)
