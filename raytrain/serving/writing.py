"""Predicts many inputs into a folder. Only a few batches are in memory at a time."""

import collections
import contextlib
import io
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from raytrain.data import video
from raytrain.engine.machine import tuned
from raytrain.errors import InputError
from raytrain.serving.inputs import Input
from raytrain.serving.pictures import Picture
from raytrain.serving.predictor import Predictor, batched
from raytrain.storage import Place
from raytrain.tasks.reporting import Collected

TABLE, OVERLAYS = "predictions.parquet", "overlays"
_COMMON = {"input": pa.string(), "name": pa.string(), "frame": pa.int32(), "height": pa.int32(), "width": pa.int32()}
_FRAME_PIXELS_PER_BATCH = 1 << 23
_ROW_GROUP_BYTES = 16 << 20
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Destination:
    folder: Place
    overlays: bool
    extras: Collection[str]


@dataclass(frozen=True)
class _Frame:
    of: Input
    number: int | None = None
    image: Image.Image | None = None

    @property
    def name(self) -> str:
        return self.of.name if self.number is None else f"{self.of.name}/{self.number:06d}"


class Writer:
    """Writes each image's own files, and yields the table's rows. An unreadable input's row has an `error`."""

    def __init__(self, predictor: Predictor, destination: Destination, threads: int) -> None:
        self.predictor, self.to, self.threads = predictor, destination, threads
        blank = predictor.outputs({size: np.zeros((1, *size, 3), np.uint8) for size in predictor.sizes})
        self._columns = {
            name: reporter.columns({key: each[0] for key, each in blank.get(name, {}).items()})
            for name, reporter in predictor.reporters.items()
        }
        own = {f"{name}/{key}": kind for name, columns in self._columns.items() for key, kind in columns.items()}
        self.schema = pa.schema(_COMMON | own | {"error": pa.string()})

    def tables(self, inputs: Sequence[Input]) -> Iterator[pa.Table]:
        images = [_Frame(each) for each in inputs if not each.is_video]
        # Whole batches side by side keep the cores busier than threads within one batch do.
        lanes = self.threads if len(images) > self.threads * self.predictor.batch or len(images) < len(inputs) else 1
        with tuned(self.predictor.device, self.threads // lanes), ThreadPoolExecutor(lanes) as pool:
            yield from (
                table for table, _ in _in_order(pool, lanes, self._predict, batched(images, self.predictor.batch))
            )
            for each in (each for each in inputs if each.is_video):
                try:
                    yield from self._video(each, pool, lanes)
                except video.Unreadable as error:
                    yield self._table([{"error": f"{each.file}: {error}"}])

    def _video(self, given: Input, pool: ThreadPoolExecutor, lanes: int) -> Iterator[pa.Table]:
        with contextlib.ExitStack() as stack:
            clip = stack.enter_context(video.opened(given.file))
            overlay = self.to.folder / f"{OVERLAYS}/{given.name}.mp4"
            append = stack.enter_context(video.writing(overlay, clip.rate)) if self.to.overlays else None
            frames = (_Frame(given, number, image) for number, image in enumerate(clip.images()))
            size = max(1, min(self.predictor.batch, _FRAME_PIXELS_PER_BATCH // max(1, clip.pixels)))
            for table, drawn in _in_order(pool, lanes, self._predict, batched(frames, size)):
                for image in drawn if append else ():
                    append(image)  # type: ignore[misc]
                yield table

    def _predict(self, frames: list[_Frame]) -> tuple[pa.Table, list[Image.Image]]:
        """Also returns the overlays of a video's frames."""
        rows: list[dict[str, Any]] = []
        read, drawn = [], []
        for frame in frames:
            try:
                read.append((frame, Picture.of(frame.image or frame.of.file, self.predictor.sizes)))
            except InputError as error:
                rows.append({"error": str(error)})
        found = self.predictor.predictions([picture for _, picture in read]) if read else ()
        for (frame, picture), predictions in zip(read, found, strict=True):
            row = dict(zip(_COMMON, (str(frame.of.file), frame.name, frame.number, *picture.frame), strict=True))
            for task, prediction in predictions.items():
                row |= {f"{task}/{key}": prediction[key] for key in self._columns[task]}
                for name, content in (
                    self.predictor.reporters[task].files(frame.name, prediction, self.to.extras).items()
                ):
                    self._write(f"{task}/{name}", content)
            rows.append(row)
            if self.to.overlays and frame.image:
                drawn.append(self.predictor.drawn(picture, predictions))
            elif self.to.overlays:
                self.predictor.drawn(picture, predictions).save(encoded := io.BytesIO(), "JPEG", quality=90)
                self._write(f"{OVERLAYS}/{frame.name}.jpg", encoded.getvalue())
        return self._table(rows), drawn

    def _table(self, rows: list[dict[str, Any]]) -> pa.Table:
        columns = [[_as_cell(row.get(name)) for row in rows] for name in self.schema.names]
        return pa.table(columns, schema=self.schema)

    def _write(self, name: str, content: bytes) -> None:
        with (self.to.folder / name).writing(durable=False) as file:
            file.write(content)

    def finish(self, tables: Iterable[pa.Table]) -> tuple[int, list[str]]:
        """Write the table, and the files that hold all images. Returns the count of rows, and the inputs' faults."""
        schema, faults, waiting = self.schema.remove(len(self.schema) - 1), [], []
        started = time.monotonic()
        with (self.to.folder / TABLE).writing() as file, pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for table in tables:
                faults += table["error"].drop_null().to_pylist()
                waiting.append(table.filter(pc.is_null(table["error"])).drop_columns("error").cast(schema))
                if sum(each.nbytes for each in waiting) > _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(waiting))
                    waiting.clear()
            writer.write_table(pa.concat_tables([schema.empty_table(), *waiting]))
        seconds = time.monotonic() - started
        with (self.to.folder / TABLE).open() as file:
            stored = pq.ParquetFile(file, pre_buffer=False)
            for task, reporter in self.predictor.reporters.items():
                names = {name: name for name in _COMMON} | {f"{task}/{key}": key for key in self._columns[task]}
                batches = (each.rename_columns(names) for each in stored.iter_batches(1024, columns=list(names)))
                reporter.collect(
                    Collected(stored.metadata.num_rows, seconds, batches), self.to.folder / task, self.to.extras
                )
            return stored.metadata.num_rows, faults


def _as_cell(value: Any) -> Any:
    return [_as_cell(each) for each in value] if isinstance(value, np.ndarray) and value.ndim > 1 else value


def _in_order(pool: ThreadPoolExecutor, ahead: int, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `pool.map`, which would take all the items at once."""
    pending: collections.deque[Future[R]] = collections.deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (each.result() for each in pending)
