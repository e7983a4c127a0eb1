"""Masks that are kept as the outlines that were drawn, and painted when they are read."""

import warnings
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

_MAGIC = b"raytrain outlines 1\0"


class Polygons(msgspec.Struct, array_like=True, tag=True):
    """One object, which may be in several pieces."""

    rings: list[bytes]
    """Each is x and y in turn, as float32."""

    @classmethod
    def of(cls, rings: Sequence[Sequence[float] | np.ndarray]) -> "Polygons":
        return cls([np.asarray(ring, "<f4").tobytes() for ring in rings])

    def points(self) -> np.ndarray:
        return np.frombuffer(b"".join(self.rings), "<f4").reshape(-1, 2)


class Runs(msgspec.Struct, array_like=True, tag=True):
    """Run-length encoding of a rectangle of the image: pixels outside the object and inside it, in turn."""

    lengths: bytes
    """As uint32."""
    place: tuple[int, int, int, int]
    """Left, top, width and height."""
    order: Literal["C", "F"] = "C"
    """By rows, or by columns."""

    @classmethod
    def of(cls, lengths: Sequence[int], place: tuple[int, int, int, int], order: Literal["C", "F"] = "C") -> "Runs":
        if min((*lengths, *place[2:])) < 0 or sum(lengths) != place[2] * place[3]:
            raise ValueError(f"its run lengths do not add up to {place[2]} x {place[3]} pixels")
        return cls(np.asarray(lengths, "<u4").tobytes(), place, order)

    @classmethod
    def of_pixels(cls, is_inside: np.ndarray, left: int = 0, top: int = 0) -> "Runs":
        changes = np.flatnonzero(np.diff(is_inside.ravel(), prepend=False))
        lengths = np.diff(changes, prepend=0, append=is_inside.size)
        return cls.of(lengths.tolist(), (left, top, is_inside.shape[1], is_inside.shape[0]))

    def pixels(self) -> NDArray[np.bool_]:
        lengths = np.frombuffer(self.lengths, "<u4")
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(self.place[:1:-1], order=self.order)

    def points(self) -> np.ndarray:
        """Two corners of the box around the object, or none."""
        pixels = self.pixels()
        columns, rows = (np.flatnonzero(pixels.any(axis)) for axis in (0, 1))
        corners = [[columns[0], rows[0]], [columns[-1] + 1, rows[-1] + 1]] if len(rows) else np.zeros((0, 2))
        return np.add(corners, self.place[:2])


Outline = Polygons | Runs
_Drawing = tuple[tuple[int, int], list[tuple[int, Outline]]]


def packed(frame: tuple[int, int], layers: Sequence[tuple[int, Outline]]) -> bytes:
    """Each layer is a mask value and its place. Later ones lie on top."""
    return _MAGIC + msgspec.msgpack.encode((frame, layers))


def is_packed(content: bytes) -> bool:
    return content.startswith(_MAGIC)


def painted(content: bytes, most_pixels: int) -> NDArray[np.uint8]:
    (height, width), layers = msgspec.msgpack.decode(content[len(_MAGIC) :], type=_Drawing)
    if height * width > most_pixels:
        raise ValueError(f"{width}x{height} is more than {most_pixels:,} pixels")
    mask = np.zeros((height, width), np.uint8)
    for value, outline in layers:
        if isinstance(outline, Polygons):
            mask[_filled(outline, height, width)] = value
        else:
            left, top, columns, rows = outline.place
            visible = mask[max(top, 0) : max(top + rows, 0), max(left, 0) : max(left + columns, 0)]
            pixels = outline.pixels()[max(-top, 0) :, max(-left, 0) :]
            visible[pixels[: visible.shape[0], : visible.shape[1]]] = value
    return mask


def _filled(polygons: Polygons, height: int, width: int) -> NDArray[np.bool_]:
    """By COCO's own code, which takes the pixels whose centres are inside. Pillow and OpenCV add the border's."""
    from pycocotools import mask as coco_mask

    rings = [np.frombuffer(ring, "<f4").tolist() for ring in polygons.rings]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its use of NumPy
        return np.asarray(coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(rings, height, width))), bool)
