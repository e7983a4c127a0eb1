"""Generated road scenes with curves, dashes, shadows and vehicles: lanes to try things on without a download."""

import dataclasses
from typing import Annotated

import cv2
import numpy as np
import pyarrow as pa
from pydantic import Field

from raytrain.data.labels.lanes import CATEGORIES
from raytrain.data.samples import Dataset
from raytrain.formats.base import Format
from raytrain.formats.lanes import Scene, drawn_scene, lane_table, slot_names
from raytrain.host import on_all_cores
from raytrain.recipe.fields import Count
from raytrain.storage import StoragePath

_HEIGHT, _WIDTH, _THICKNESS, _SLOTS = 295, 820, 8, 4  # half of CULane's size
_FARTHEST = 0.16  # of the way from the horizon to the bottom: nearer to the horizon, lanes are not labelled
_SUBPIXEL_BITS = 4


class RoadScenes(Format):
    is_generated = True

    """Half the scenes have vehicles that hide long stretches of the lanes; their category is `crowd`."""

    samples: Annotated[Count, Field(le=200_000)] = 3000
    """Training scenes."""
    val_samples: Annotated[Count, Field(le=200_000)] = 400
    """Validation scenes."""

    def read(self) -> Dataset:
        train, val = self._table(0, self.samples), self._table(1, self.val_samples)
        return Dataset(StoragePath("/"), train, val, classes=slot_names(_SLOTS))

    def _table(self, split: int, count: int) -> pa.Table:
        rngs = (np.random.default_rng([self.split_seed, split, index]) for index in range(count))
        return lane_table(on_all_cores(_scene, rngs, (index % 2 == 1 for index in range(count))))


class _Road:
    """Points on a flat road: `across` is in lane widths from the camera, and `near` from 0 at the horizon to 1."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.horizon, self.vanishing = _HEIGHT * rng.uniform(0.33, 0.42), _WIDTH * rng.uniform(0.42, 0.58)
        self.lane, self.bend = _WIDTH * rng.uniform(0.34, 0.44), _WIDTH * rng.uniform(-0.16, 0.16)

    def at(self, across: float, near: np.ndarray) -> np.ndarray:
        x = self.vanishing + across * self.lane * near + self.bend * (1 - near) ** 3
        return np.column_stack([x, self.horizon + (_HEIGHT - self.horizon) * near])

    def strip(self, left: float, right: float, start: float = 0.02, stop: float = 1.0) -> np.ndarray:
        near = np.linspace(start, stop, 20)
        return np.vstack([self.at(left, near), self.at(right, near[::-1])])


def _scene(rng: np.random.Generator, is_crowded: bool) -> Scene:
    def fill(corners: np.ndarray, colour: np.ndarray) -> None:
        points = np.rint(corners * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(image, [points], colour.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)

    road = _Road(rng)
    offset = rng.uniform(-0.25, 0.25)
    slots = [slot for slot in range(1, _SLOTS + 1) if slot in (2, 3) or rng.random() < 0.7]
    positions = [slot - 2.5 + offset for slot in slots]
    image = cv2.resize(rng.integers(30, 200, (6, 14, 3), np.uint8), (_WIDTH, _HEIGHT))
    surface = road.strip(positions[0] - rng.uniform(0.1, 0.8), positions[-1] + rng.uniform(0.1, 0.8))
    fill(surface, np.full(3, rng.uniform(40, 110)))
    for position in positions:
        colour = rng.uniform(170, 255) * np.array([0.4 if rng.random() < 0.2 else 1, 1, 1])
        depths = np.arange(rng.uniform(0.2, 1), 12, 0.9)  # the inverse of `near`
        dashes = [(1 / (depth + 0.4), min(1, 1 / depth)) for depth in depths if depth > 0.6]
        for start, stop in dashes if rng.random() < 0.6 else [(0.05, 1)]:
            fill(road.strip(position - 0.02, position + 0.02, start, stop), colour)
    shade = cv2.resize(rng.uniform(0.55, 1.2, (5, 9)).astype(np.float32), (_WIDTH, _HEIGHT))
    image = cv2.multiply(image, cv2.merge([shade] * 3), dtype=cv2.CV_8U)
    for near in np.sort(rng.uniform(0.3, 0.95, rng.integers(3, 6))) if is_crowded else ():
        x, y = road.at(rng.uniform(-1.7, 1.7), np.array([near]))[0]
        half_width = rng.uniform(0.22, 0.34) * road.lane * near
        for top, bottom, side, colour in ((1.3, 0, 1, rng.uniform(20, 240, 3)), (1.15, 0.8, 0.8, np.full(3, 30))):
            corners = ((-1, top), (1, top), (1, bottom), (-1, bottom))
            fill(np.array([(x + half_width * side * dx, y - half_width * dy) for dx, dy in corners]), colour)
    lanes = [road.at(position, np.linspace(1, _FARTHEST, 18)) for position in positions]
    lanes = [lane[(lane[:, 0] > -10) & (lane[:, 0] < _WIDTH + 10)] for lane in lanes]
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
    scene = drawn_scene(encoded, (_HEIGHT, _WIDTH), lanes, slots, _SLOTS, _THICKNESS)
    return dataclasses.replace(scene, category=CATEGORIES.index("crowd" if is_crowded else "normal"))
