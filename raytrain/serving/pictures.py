"""Input images and videos, however they were given."""

import io
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from raytrain.data.canvas import Canvas
from raytrain.data.decoders import UNREADABLE, ImageDecoder, Pixels, as_rgb, open_rgb, upright_size
from raytrain.data.media import video
from raytrain.data.media.rendering import Rendering
from raytrain.errors import InputError
from raytrain.formats.base import files_in
from raytrain.formats.videos import in_numeric_order
from raytrain.storage import StoragePath

Given = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Picture:
    source: bytes | Image.Image
    frame: tuple[int, int]
    """Its height and width."""
    pixels: dict[Canvas, Pixels]
    """On each canvas that the model takes, decoded as in training."""
    rendering: Rendering

    @classmethod
    def of(cls, given: Given | StoragePath, canvases: Sequence[Canvas], rendering: Rendering) -> "Picture":
        decoders = {canvas: ImageDecoder(canvas.size, rendering, canvas.fit) for canvas in canvases}
        if isinstance(given, np.ndarray):
            given = _from_array(given)
        if isinstance(given, Image.Image):
            image = as_rgb(given, rendering)
            return cls(
                image, image.size[::-1], {canvas: decoders[canvas].resized(image) for canvas in canvases}, rendering
            )
        file = given if isinstance(given, StoragePath) else StoragePath.parse(given)
        try:
            content = file.read_within()
            pixels = {canvas: decoders[canvas](content) for canvas in canvases}
            return cls(content, upright_size(io.BytesIO(content)), pixels, rendering)
        except UNREADABLE as error:
            raise InputError(f"{file}: {getattr(error, 'strerror', None) or error}") from None

    def whole(self) -> Image.Image:
        """A copy to draw on."""
        return open_rgb(self.source, None, self.rendering) if isinstance(self.source, bytes) else self.source.copy()


class Frames:
    """A video, however it was given."""

    def __init__(self, given: str | os.PathLike[str] | Sequence[Given] | np.ndarray) -> None:
        self._file = StoragePath.parse(given) if isinstance(given, str | os.PathLike) else None
        self._images: Sequence[Any] = [] if isinstance(given, str | os.PathLike) else given  # type: ignore[assignment]
        if self._file and self._file.is_folder():
            paths = [path for path in files_in(self._file) if not posixpath.basename(path).lower().startswith("flow_")]
            self._images, self._file = [self._file.at(path) for path in in_numeric_order(paths)], None
        self.count = self._from_file(lambda opened: opened.count()) if self._file else len(self._images)
        if not self.count:
            raise InputError(f"{given}: it has no frames")

    def clips(self, numbers: np.ndarray, size: tuple[int, int], rendering: Rendering) -> list[np.ndarray]:
        wanted = set(numbers.ravel().tolist())
        if self._file:
            frames = self._from_file(lambda opened: dict(opened.frames(wanted, size)))
        else:
            canvas = Canvas(size)
            frames = {number: Picture.of(self._images[number], [canvas], rendering).pixels[canvas] for number in wanted}
        return [np.stack([frames[number] for number in clip]) for clip in numbers.tolist()]

    def _from_file(self, read: Callable[[video.Video], Any]) -> Any:
        assert self._file
        try:
            with video.opened(self._file) as opened:
                return read(opened)
        except video.Unreadable as error:
            raise InputError(f"{self._file}: {error}") from None


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or not pixels.size or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or pixels.ndim < 2:
        raise InputError(f"expected an image as uint8 height x width x RGB, not {pixels.dtype} {list(pixels.shape)}")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
