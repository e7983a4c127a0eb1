"""Overlapping tiles of a large image, each of which the model sees as an image of its own."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

_OVERLAP = 0.25
_GROWTH = 3  # an object too large for one overlap is still large enough to be found in the next tiles


@dataclass(frozen=True)
class Tile:
    window: tuple[slice, slice]
    """Its rows and columns in the image."""
    core: tuple[slice, slice]
    """Within the tile: up to the middle of each overlap. The cores of one size cover the image once."""

    @property
    def frame(self) -> tuple[int, int]:
        rows, columns = self.window
        return rows.stop - rows.start, columns.stop - columns.start


def tiles_of(frame: tuple[int, int], size: tuple[int, int], longest_side: int, pyramid: bool) -> list[Tile]:
    """They have the proportions of the model's `size`. A `pyramid` adds ever larger ones, up to the whole image."""
    sides = (max(1, round(longest_side * side / max(size))) for side in size)
    rows, columns = map(_spans, frame, sides)
    tiles = [Tile((row[0], column[0]), (row[1], column[1])) for row, column in itertools.product(rows, columns)]
    return tiles + tiles_of(frame, size, _GROWTH * longest_side, True) if pyramid and len(tiles) > 1 else tiles


def _spans(length: int, side: int) -> list[tuple[slice, slice]]:
    side = min(side, length)
    count = 1 + math.ceil((length - side) / (side * (1 - _OVERLAP)))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    borders = [0, *((start + side + following) // 2 for start, following in itertools.pairwise(starts)), length]
    return [
        (slice(start, start + side), slice(first - start, last - start))
        for start, (first, last) in zip(starts, itertools.pairwise(borders), strict=True)
    ]
