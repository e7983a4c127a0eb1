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
from raytrain.formats.merged import formats_of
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
_ROWS_PER_READ = 128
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
    second: float | None = None

    @property
    def name(self) -> str:
        return self.of.name if self.number is None else f"{self.of.name}/{self.number:06d}"


class Writer:
    """Writes each image's own files, and yields the table's rows. An unreadable input's row has an `error`."""

    def __init__(self, predictor: Predictor, destination: Destination, threads: int) -> None:
        self.predictor, self.to, self.threads = predictor, destination, threads
        example = predictor.example()
        reporters = predictor.reporters.items()
        self._columns = {task: reporter.columns(example.get(task, {})) for task, reporter in reporters}
        types = {f"{task}/{key}": dtype for task, columns in self._columns.items() for key, dtype in columns.items()}
        self.schema = pa.schema(_COMMON | types | {"error": pa.string()})

    def tables(self, inputs: Sequence[Input]) -> Iterator[pa.Table]:
        predictor = self.predictor
        images = [_Frame(given) for given in inputs if not given.is_video]
        videos = [given for given in inputs if given.is_video]
        # Whole batches side by side keep the cores busier than threads within one batch do.
        workers = self.threads if videos or len(images) > self.threads * predictor.batch else 1
        with tuned(predictor.device, self.threads // workers), ThreadPoolExecutor(workers) as pool:
            for table, _ in _in_order(pool, workers, self._predict, batched(images, predictor.batch)):
                yield table
            per_video = _in_order(pool, workers, self._predict_video, videos)
            for given in videos:
                table, of_video = next(per_video) if predictor.clip_tasks else (None, {})
                if table:
                    yield table
                is_unreadable = table and not of_video
                if is_unreadable or not (predictor.image_tasks or (self.to.overlays and given.file.is_file())):
                    continue
                try:
                    yield from self._video(given, of_video, pool, workers)
                except video.Unreadable as error:
                    yield self._table([{"error": f"{given.file}: {error}"}])

    def _video(self, given: Input, of_video: Predictions, pool: ThreadPoolExecutor, workers: int) -> Iterator[pa.Table]:
        with contextlib.ExitStack() as stack:
            clip = stack.enter_context(video.opened(given.file))
            append = None
            if self.to.overlays:
                overlay = stack.enter_context(self.to.folder.staging()) / f"{OVERLAYS}/{given.name}.mp4"
                append = stack.enter_context(video.writing(overlay, clip.rate))
            timed = enumerate(clip.timed_images())
            frames = (_Frame(given, number, image, of_video, second) for number, (second, image) in timed)
            size = max(1, min(self.predictor.batch, _FRAME_PIXELS_PER_BATCH // max(1, clip.pixels)))
            for table, drawn in _in_order(pool, workers, self._predict, batched(frames, size)):
                if append:
                    for image, second in drawn:
                        append(image, second)
                if self.predictor.image_tasks:
                    yield table

    def _predict_video(self, given: Input) -> tuple[pa.Table, Predictions]:
        """One row for the whole of it."""
        try:
            predictions = self.predictor.video(given.file.uri)
        except InputError as error:
            return self._table([{"error": str(error)}]), {}
        self.to.folder.write(self._files(given.name, predictions))
        return self._table([{"input": str(given.file), "name": given.name, **self._cells(predictions)}]), predictions

    def _files(self, name: str, predictions: Predictions) -> dict[str, bytes]:
        return {
            f"{task}/{file}": content
            for task, prediction in predictions.items()
            for file, content in self.predictor.reporters[task].files(name, prediction, self.to.extras).items()
        }

    def _cells(self, predictions: Predictions) -> dict[str, Any]:
        return {f"{task}/{key}": predictions[task][key] for task in predictions for key in self._columns[task]}

    def _predict(self, frames: list[_Frame]) -> tuple[pa.Table, list[tuple[Image.Image, float | None]]]:
        """Also returns the overlays of a video's frames, with their times."""
        rows: list[dict[str, Any]] = []
        files: dict[str, bytes] = {}
        read, drawn = [], []
        for frame in frames:
            try:
                given = frame.image or frame.of.file
                read.append((frame, Picture.of(given, self.predictor.canvases, self.predictor.rendering)))
            except InputError as error:
                rows.append({"error": str(error)})
        results = self.predictor.predictions([picture for _, picture in read]) if read else ()
        for (frame, picture), predictions in zip(read, results, strict=True):
            row = dict(zip(_COMMON, (str(frame.of.file), frame.name, frame.number, *picture.frame), strict=True))
            rows.append(row | self._cells(predictions))
            files |= self._files(frame.name, predictions)
            if self.to.overlays and frame.image:
                drawn.append((self.predictor.drawn(picture, predictions | frame.of_video), frame.second))
            elif self.to.overlays:
                encoded = io.BytesIO()
                self.predictor.drawn(picture, predictions).save(encoded, "JPEG", quality=90)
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
        schema = self.schema.remove(len(self.schema) - 1)
        faults, pending = [], []
        with target.writing() as file, pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for table in tables:
                faults += table["error"].drop_null().to_pylist()
                pending.append(table.filter(pc.is_null(table["error"])).drop_columns("error").cast(schema))
                if sum(part.nbytes for part in pending) > _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(pending))
                    pending.clear()
            writer.write_table(pa.concat_tables([schema.empty_table(), *pending]))
        return faults

    def _collect(self, folder: StoragePath, inputs: Sequence[Input], seconds: float) -> int:
        with (folder / TABLE).open() as file:
            stored = pq.ParquetFile(file, pre_buffer=False)
            for task, reporter in self.predictor.reporters.items():
                names = {name: name for name in _COMMON} | {f"{task}/{key}": key for key in self._columns[task]}
                mark = f"{task}/{next(iter(self._columns[task]))}"  # a task on clips has no value in a frame's row
                count = sum(len(rows[mark].drop_null()) for rows in stored.iter_batches(_ROWS_PER_READ, columns=[mark]))
                all_rows = stored.iter_batches(_ROWS_PER_READ, columns=list(names))
                task_rows = (rows.filter(rows[mark].is_valid()) for rows in all_rows)
                batches = (rows.rename_columns(names) for rows in task_rows if len(rows))
                formats = [data for data in formats_of(reporter.spec.data) if isinstance(data, Coco | CocoCaptions)]
                image_ids = coco_image_ids(inputs, *formats) if formats else {}
                reporter.collect(Collected(count, seconds, batches, image_ids), folder / task, self.to.extras)
            return int(stored.metadata.num_rows)


def _as_cell(value: Any) -> Any:
    return [_as_cell(row) for row in value] if isinstance(value, np.ndarray) and value.ndim > 1 else value


def _in_order(pool: ThreadPoolExecutor, ahead: int, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `pool.map`, which would take all the items at once."""
    pending: collections.deque[Future[R]] = collections.deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
