"""Lanes as formats, the lanes task and scorers all know them: each is an array of x, y points in the image's pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from raytrain.data.decoders import NoSuchClass, Pixels, mask_values, open_mask
from raytrain.errors import some

Lane = np.ndarray
CATEGORIES = ("normal", "crowd", "hlight", "shadow", "noline", "arrow", "curve", "cross", "night")
CULANE_FRAME, TUSIMPLE_FRAME = (590, 1640), (720, 1280)
FARTHEST_POINT = 100_000
_DRAWING = b"lanes"


def numbered(lanes: Sequence[Lane], numbers: Sequence[int]) -> np.ndarray:
    """All points as rows of their lane's number, x and y. Number 0 is left for padding."""
    rows = [np.column_stack([np.full(len(lane), number), lane]) for lane, number in zip(lanes, numbers, strict=True)]
    return np.concatenate([np.zeros((0, 3)), *rows]).astype(np.float32)


def by_number(points: np.ndarray) -> dict[int, Lane]:
    return {int(number): points[points[:, 0] == number, 1:] for number in np.unique(points[:, 0]) if number}


def slots_of(lanes: Sequence[Lane], slots: int) -> list[int]:
    """From 1, left to right. Each side fills its half from the centre outwards; a lane that finds no room gets 0."""
    angles = {}
    for index, lane in enumerate(lanes):
        if len(lane) >= 2:
            (top_x, top_y), (bottom_x, bottom_y) = lane[lane[:, 1].argmin()], lane[lane[:, 1].argmax()]
            angles[index] = np.arctan2(bottom_y - top_y, top_x - bottom_x)
    left_count = sum(angle <= np.pi / 2 for angle in angles.values())
    chosen = [0] * len(lanes)
    for slot, index in enumerate(sorted(angles, key=angles.__getitem__), (slots + 1) // 2 - left_count + 1):
        chosen[index] = slot if 1 <= slot <= slots else 0
    return chosen


def drawing(lanes: Sequence[Lane], slots: Sequence[int], frame: tuple[int, int], thickness: int) -> bytes:
    """What stands in a table for a mask that is to be drawn."""
    return _DRAWING + np.vstack([(*frame, thickness), numbered(lanes, slots)]).astype("<f4").tobytes()


@dataclass(frozen=True)
class LaneMaskDecoder:
    size: tuple[int, int]
    slots: int
    context = ("flags",)
    covers = "image"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    def __call__(self, content: bytes, *context: Any) -> Pixels:
        mask = _drawn(content) if content.startswith(_DRAWING) else self._checked(open_mask(content, False), *context)
        return np.asarray(mask.resize(self.size[::-1], Image.Resampling.NEAREST), np.uint8)

    def _checked(self, mask: Image.Image, flags: Sequence[bool]) -> Image.Image:
        present = {int(value) for value in mask_values(mask)} - {0}  # type: ignore[arg-type]
        if above := sorted(value for value in present if value > self.slots):
            raise NoSuchClass(
                f"the mask holds {some(above)}, but there are {self.slots} lane slots; mend it, or raise slots"
            )
        if present != {slot for slot, flag in enumerate(flags, 1) if flag}:
            raise NoSuchClass(
                f"the mask holds the lanes {sorted(present)}, but its flags in the list are "
                f"{' '.join(str(int(flag)) for flag in flags)}. Mend either, or set draw_masks: true under data"
            )
        return mask


def _drawn(content: bytes) -> Image.Image:
    import cv2

    rows = np.frombuffer(content, "<f4", offset=len(_DRAWING)).reshape(-1, 3)
    height, width, thickness = map(int, rows[0])
    mask = np.zeros((height, width), np.uint8)
    for slot, lane in by_number(rows[1:]).items():
        cv2.polylines(mask, [np.rint(lane).astype(np.int32)], False, slot, thickness)
    return Image.fromarray(mask)
