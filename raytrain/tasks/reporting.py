"""How a task type turns its served outputs into predictions, files and pictures."""

import io
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.data.tiles import Tile
from raytrain.storage import StoragePath

Prediction = dict[str, Any]
"""Plain values and numpy arrays, in the pixels of the image as it was given."""


@dataclass(frozen=True)
class Collected:
    """A task's predictions for all inputs, once they are made."""

    count: int
    seconds: float
    """That making them took."""
    batches: Iterator[pa.RecordBatch]
    """With `input`, `name`, `height`, `width` and the task's columns."""
    image_ids: Mapping[str, Any] = field(default_factory=dict)
    """By name, for the inputs that COCO annotations list."""

    def image_id(self, name: str) -> Any:
        """An input that has no id goes by its name, which no other input has."""
        return self.image_ids.get(name, name)

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for batch in self.batches for row in batch.to_pylist())


class Reporter:
    """As it is, this reports the outputs unchanged, in the table alone."""

    extras: ClassVar[Mapping[str, str]] = {}
    """Further files that `predict --also NAME` writes, each with a description."""
    sees_whole_images: ClassVar[bool] = False
    """Then `of_whole` makes the predictions, in place of the served outputs and `prediction`."""
    tiling: ClassVar[Literal["finest", "pyramid"] | None] = None
    """The tiles that `of_tiles` takes: those of the given side, or also ever larger ones up to the whole image."""

    def __init__(self, task: Any) -> None:
        self.task, self.spec, self.classes = task, task.spec, task.classes

    def of_whole(self, head: Any, image: Image.Image) -> Prediction:
        raise NotImplementedError

    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        """Of one image, whose own height and width are `frame`."""
        return dict(outputs)

    def of_tiles(self, tiles: Iterable[tuple[Tile, Mapping[str, np.ndarray]]], frame: tuple[int, int]) -> Prediction:
        raise NotImplementedError

    def of_clips(self, outputs: Mapping[str, np.ndarray]) -> Prediction:
        """Of one video, from the outputs of the clips that its input's `frames_to_predict` names."""
        return self.prediction({name: by_clip[0] for name, by_clip in outputs.items()}, (0, 0))

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        """The parts of a prediction that go into the table. `outputs` are one image's."""
        return {name: nested(pa.from_numpy_dtype(array.dtype), array.ndim) for name, array in outputs.items()}

    def files(self, name: str, prediction: Prediction, extras: Collection[str]) -> dict[str, bytes]:
        """One image's native files, by path. `name` is the image's own, without its suffix."""
        return {}

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        """Write the native files that hold all images."""

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image | None:
        return None


def nested(kind: pa.DataType, depth: int) -> pa.DataType:
    return pa.list_(nested(kind, depth - 1)) if depth else kind


def png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def write_lines(file: StoragePath, lines: Iterable[str]) -> None:
    with file.writing() as opened:
        for line in lines:
            opened.write(f"{line}\n".encode())


def write_json_list(file: StoragePath, records: Iterable[object]) -> None:
    lines = (f"{',' if index else ''}{json.dumps(record)}" for index, record in enumerate(records))
    write_lines(file, itertools.chain("[", lines, "]"))
