"""Generated pictures of coloured shapes, with masks, boxes, labels and attributes: data that needs no download."""

import io
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw
from pydantic import Field

from raytrain.data.decoders import MaskCoding
from raytrain.data.labels.attributes import NO_TAGS, PREFIX
from raytrain.data.samples import Dataset
from raytrain.formats.base import Format, file_column, text_column
from raytrain.formats.labels.boxes import Box, Boxes, object_columns
from raytrain.recipe.fields import Count
from raytrain.storage import StoragePath

_SIDE = 64
_CORNERS = {"disc": 32, "square": 4, "triangle": 3}
_CODING = MaskCoding(("background", *_CORNERS), {value: value for value in range(len(_CORNERS) + 1)})


class Shapes(Format):
    is_generated = True

    samples: Annotated[Count, Field(le=200_000)] = 600
    """Training pictures."""
    val_samples: Annotated[Count, Field(le=200_000)] = 150
    """Validation pictures."""
    label: Literal["shape", "identity"] = "shape"
    """An identity is a shape in two colours of its own. Validation identities are not among the training ones."""
    views: Count = 6
    """Pictures of each identity."""

    def read(self) -> Dataset:
        classes = {name: index for index, name in enumerate(_CORNERS)}
        train, val = self._table(0, self.samples), self._table(1, self.val_samples)
        return Dataset(StoragePath("/"), train, val, _CODING, classes)

    def _table(self, split: int, count: int) -> pa.Table:
        images, masks, labels, objects, attributes = [], [], [], [], []
        for index in range(count):
            identity = index // self.views if self.label == "identity" else index
            shape = list(_CORNERS)[identity % len(_CORNERS)]
            colour_rng = np.random.default_rng([self.split_seed, split, 0, identity])
            pose_rng = np.random.default_rng([self.split_seed, split, 1, index])
            image, mask, cells = _draw(shape, colour_rng, pose_rng)
            attributes.append(cells)
            images.append(_encoded(image))
            masks.append(_encoded(mask))
            objects.append([Box("", mask.getbbox() or (), shape)])
            labels.append(f"{split}-{identity}" if self.label == "identity" else shape)
        files = {"image": file_column(images), "mask": file_column(masks)}
        columns = {**files, "label": text_column(labels), **object_columns([(_SIDE, _SIDE)] * count, Boxes.of(objects))}
        for name in attributes[0]:
            columns[PREFIX + name] = text_column([cells[name] for cells in attributes])
        return pa.table(columns)


def _draw(
    shape: str, colour_rng: np.random.Generator, pose_rng: np.random.Generator
) -> tuple[Image.Image, Image.Image, dict[str, str]]:
    """The picture, its mask and its attributes."""
    blotches = Image.fromarray(pose_rng.integers(0, 110, (4, 4, 3), np.uint8))
    image, mask = blotches.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC), Image.new("L", (_SIDE, _SIDE))
    body, dot = (tuple(colour_rng.integers(low, 256, 3).tolist()) for low in (100, 0))
    radius, rotation = pose_rng.uniform(0.25, 0.4) * _SIDE, pose_rng.uniform(-15, 15)
    x, y = pose_rng.uniform(radius, _SIDE - radius, 2).tolist()
    for canvas, fill in ((image, body), (mask, _CODING.classes.index(shape))):
        ImageDraw.Draw(canvas).regular_polygon((x, y, radius), _CORNERS[shape], rotation, fill)
    ImageDraw.Draw(image).circle((x, y), 0.35 * radius, dot)
    tints = [name for name, level in zip(("red", "green", "blue"), body, strict=True) if level > 177]
    large, offset = str(int(radius > 0.325 * _SIDE)), f"{x - _SIDE / 2:.2f}"
    return image, mask, {"shape": shape, "large": large, "offset": offset, "tints": "|".join(tints) or NO_TAGS}


def _encoded(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
