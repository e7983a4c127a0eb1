"""Predicts many inputs into a folder. Only a few batches are in memory at a time."""

import collections
import contextlib
import io
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from raytrain.data.media import video
from raytrain.devices import tuned
from raytrain.errors import InputError
from raytrain.formats.coco import Coco
from raytrain.formats.coco_captions import CocoCaptions
from raytrain.serving.coco_ids import coco_image_ids
from raytrain.serving.inputs import Input
from raytrain.serving.outputs import OutputFolder
from raytrain.serving.pictures import Picture
from raytrain.serving.predictor import Predictions, Predictor, batched
from raytrain.storage import StoragePath
from raytrain.tasks.reporting import Collected

TABLE, OVERLAYS = "predictions.parquet", "overlays"
_COMMON = {"input": pa.string(), "name": pa.string(), "frame": pa.int32(), "height": pa.int32(), "width": pa.int32()}
_FRAME_PIXELS_PER_BATCH = 1 << 23
_ROWS_READ = 128
_ROW_GROUP_BYTES = 16 << 20
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Destination:
    folder: OutputFolder
    overlays: bool
    extras: Collection[str]


@dataclass(frozen=True)
class _Frame:
    of: Input
    number: int | None = None
    image: Image.Image | None = None
    of_video: Predictions = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.of.name if self.number is None else f"{self.of.name}/{self.number:06d}"


class Writer:
    """Writes each image's own files, and yields the table's rows. An unreadable input's row has an `error`."""

    def __init__(self, predictor: Predictor, destination: Destination, threads: int) -> None:
        self.predictor, self.to, self.threads = predictor, destination, threads
        example = predictor.example()
        self._columns = {name: each.columns(example.get(name, {})) for name, each in predictor.reporters.items()}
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
            videos = [each for each in inputs if each.is_video]
            wholes = (
                _in_order(pool, lanes, self._predict_video, videos)
                if self.predictor.clip_tasks
                else [None] * len(videos)
            )
            for each, whole in zip(videos, wholes, strict=True):
                table, of_video = whole or (None, {})
                if table:
                    yield table
                if (table and not of_video) or not (
                    self.predictor.image_tasks or (self.to.overlays and each.file.is_file())
                ):
                    continue
                try:
                    yield from self._video(each, of_video, pool, lanes)
                except video.Unreadable as error:
                    yield self._table([{"error": f"{each.file}: {error}"}])

    def _video(self, given: Input, of_video: Predictions, pool: ThreadPoolExecutor, lanes: int) -> Iterator[pa.Table]:
        with contextlib.ExitStack() as stack:
            clip = stack.enter_context(video.opened(given.file))
            append = None
            if self.to.overlays:
                overlay = stack.enter_context(self.to.folder.staging()) / f"{OVERLAYS}/{given.name}.mp4"
                append = stack.enter_context(video.writing(overlay, clip.rate))
            frames = (_Frame(given, number, image, of_video) for number, image in enumerate(clip.images()))
            size = max(1, min(self.predictor.batch, _FRAME_PIXELS_PER_BATCH // max(1, clip.pixels)))
            for table, drawn in _in_order(pool, lanes, self._predict, batched(frames, size)):
                for image in drawn if append else ():
                    append(image)  # type: ignore[misc]
                if self.predictor.image_tasks:
                    yield table

    def _predict_video(self, given: Input) -> tuple[pa.Table, Predictions]:
        """One row for the whole of it."""
        try:
            found = self.predictor.video(given.file.uri)
        except InputError as error:
            return self._table([{"error": str(error)}]), {}
        self.to.folder.write(self._files(given.name, found))
        return self._table([{"input": str(given.file), "name": given.name, **self._cells(found)}]), found

    def _files(self, name: str, predictions: Predictions) -> dict[str, bytes]:
        return {
            f"{task}/{file}": content
            for task, prediction in predictions.items()
            for file, content in self.predictor.reporters[task].files(name, prediction, self.to.extras).items()
        }

    def _cells(self, predictions: Predictions) -> dict[str, Any]:
        return {f"{task}/{key}": own[key] for task, own in predictions.items() for key in self._columns[task]}

    def _predict(self, frames: list[_Frame]) -> tuple[pa.Table, list[Image.Image]]:
        """Also returns the overlays of a video's frames."""
        rows: list[dict[str, Any]] = []
        files: dict[str, bytes] = {}
        read, drawn = [], []
        for frame in frames:
            try:
                given = frame.image or frame.of.file
                read.append((frame, Picture.of(given, self.predictor.sizes, self.predictor.rendering)))
            except InputError as error:
                rows.append({"error": str(error)})
        found = self.predictor.predictions([picture for _, picture in read]) if read else ()
        for (frame, picture), predictions in zip(read, found, strict=True):
            row = dict(zip(_COMMON, (str(frame.of.file), frame.name, frame.number, *picture.frame), strict=True))
            rows.append(row | self._cells(predictions))
            files |= self._files(frame.name, predictions)
            if self.to.overlays and frame.image:
                drawn.append(self.predictor.drawn(picture, predictions | frame.of_video))
            elif self.to.overlays:
                self.predictor.drawn(picture, predictions).save(encoded := io.BytesIO(), "JPEG", quality=90)
                files[f"{OVERLAYS}/{frame.name}.jpg"] = encoded.getvalue()
        self.to.folder.write(files)
        return self._table(rows), drawn

    def _table(self, rows: list[dict[str, Any]]) -> pa.Table:
        columns = [[_as_cell(row.get(name)) for row in rows] for name in self.schema.names]
        return pa.table(columns, schema=self.schema)

    def finish(self, tables: Iterable[pa.Table], inputs: Sequence[Input]) -> tuple[int, list[str]]:
        """Write the table, and the files that hold all images. Returns the count of rows, and the inputs' faults."""
        with self.to.folder.staging() as folder:
            started = time.monotonic()
            faults = self._write_table(tables, folder / TABLE)
            return self._collect(folder, inputs, time.monotonic() - started), faults

    def _write_table(self, tables: Iterable[pa.Table], target: StoragePath) -> list[str]:
        schema, faults, waiting = self.schema.remove(len(self.schema) - 1), [], []
        with target.writing() as file, pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for table in tables:
                faults += table["error"].drop_null().to_pylist()
                waiting.append(table.filter(pc.is_null(table["error"])).drop_columns("error").cast(schema))
                if sum(each.nbytes for each in waiting) > _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(waiting))
                    waiting.clear()
            writer.write_table(pa.concat_tables([schema.empty_table(), *waiting]))
        return faults

    def _collect(self, folder: StoragePath, inputs: Sequence[Input], seconds: float) -> int:
        with (folder / TABLE).open() as file:
            stored = pq.ParquetFile(file, pre_buffer=False)
            for task, reporter in self.predictor.reporters.items():
                names = {name: name for name in _COMMON} | {f"{task}/{key}": key for key in self._columns[task]}
                mark = f"{task}/{next(iter(self._columns[task]))}"  # a task on clips has no value in a frame's row
                count = sum(len(each[mark].drop_null()) for each in stored.iter_batches(_ROWS_READ, columns=[mark]))
                own = (
                    each.filter(each[mark].is_valid()) for each in stored.iter_batches(_ROWS_READ, columns=list(names))
                )
                batches = (each.rename_columns(names) for each in own if len(each))
                data = reporter.spec.data
                image_ids = coco_image_ids(inputs, data) if isinstance(data, Coco | CocoCaptions) else {}
                reporter.collect(Collected(count, seconds, batches, image_ids), folder / task, self.to.extras)
            return int(stored.metadata.num_rows)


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
