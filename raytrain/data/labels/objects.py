"""An image's labelled boxes, as formats and the detection task both know them."""

import enum
from dataclasses import dataclass

import numpy as np

DIFFICULTIES = ("easy", "moderate", "hard")
MIN_HEIGHTS = (40, 25, 25)


class Role(enum.IntEnum):
    NONE = 0
    COUNTED = 1
    NEIGHBOUR = 2
    """Trained as its class. In scores, finding it is neither right nor wrong: a van among cars."""
    UNSCORED = 3
    """Trained as its class, and background in scores."""
    REGION = 4
    """Holds objects without boxes of their own: of its class or, if it has none, of any."""


@dataclass(frozen=True)
class Objects:
    boxes: np.ndarray
    """x1 y1 x2 y2, in the pixels of the upright image."""
    classes: np.ndarray
    """From 1."""
    roles: np.ndarray
    difficulties: np.ndarray
    """The first of KITTI's `DIFFICULTIES` that counts the object; 3 for none."""
    areas: np.ndarray
    """Of their outlines, in pixels, or 0 where the labels state none."""
