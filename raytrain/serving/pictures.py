"""An input image, however it was given."""

import io
import os
from dataclasses import dataclass

import numpy as np
from PIL import Image

from raytrain.data.decoders import UNREADABLE, ImageDecoder, Pixels, as_rgb, open_rgb, upright_size
from raytrain.errors import InputError
from raytrain.storage import Place

Given = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Picture:
    source: bytes | Image.Image
    frame: tuple[int, int]
    """Its height and width."""
    pixels: dict[tuple[int, int], Pixels]
    """At each size that the model takes, decoded as in training."""

    @classmethod
    def of(cls, given: Given | Place, sizes: list[tuple[int, int]]) -> "Picture":
        if isinstance(given, np.ndarray):
            given = _from_array(given)
        if isinstance(given, Image.Image):
            image = as_rgb(given)
            return cls(image, image.size[::-1], {size: ImageDecoder(size).resized(image) for size in sizes})
        file = given if isinstance(given, Place) else Place.parse(given)
        try:
            content = file.read()
            return cls(
                content, upright_size(io.BytesIO(content)), {size: ImageDecoder(size)(content) for size in sizes}
            )
        except UNREADABLE as error:
            raise InputError(f"{file}: {getattr(error, 'strerror', None) or error}") from None

    def whole(self) -> Image.Image:
        """A copy to draw on."""
        return open_rgb(self.source) if isinstance(self.source, bytes) else self.source.copy()


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or not pixels.size or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or pixels.ndim < 2:
        raise InputError(f"expected an image as uint8 height x width x RGB, not {pixels.dtype} {list(pixels.shape)}")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
