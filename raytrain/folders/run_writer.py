"""Rank 0's writes to the run folder: rows, previews and checkpoints, in order, on one background thread."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from raytrain.background import repeating, throttled
from raytrain.checkpoint.store import Checkpoint, Snapshot
from raytrain.errors import TrainingError
from raytrain.evaluation.previews import Preview
from raytrain.folders.control import Control
from raytrain.folders.metrics_file import MetricsWriter
from raytrain.folders.run import RunFolder, write_json
from raytrain.object_store import best_effort
from raytrain.recipe.schema import Recipe
from raytrain.storage import whole_name
from raytrain.tasks.reporting import png

_POLL_SECONDS = 0.1


class RunWriter:
    def __init__(self, run: RunFolder, attempt_id: str, recipe: Recipe, is_recalled: Callable[[], bool] = bool) -> None:
        """`is_recalled` is a quicker way than the folder by which the driver can ask these workers to return."""
        self.run, self.attempt_id, self.recipe, self.control = run, attempt_id, recipe, Control(run)
        self._is_recalled = is_recalled
        self._folder_says_return = throttled(lambda: self.control.should_return(attempt_id), run.root.poll_seconds(0))
        self._is_upload_due = throttled(lambda: True, run.root.poll_seconds(0))
        self.stop_requested = False
        self._writer = ThreadPoolExecutor(1, "run writer")
        self._pending: deque[Future[None]] = deque()
        self._saving: Future[None] | None = None
        self._failed = False

    @contextlib.contextmanager
    def opened(self) -> Iterator["RunWriter"]:
        with self._writer, repeating(self._poll, _POLL_SECONDS):
            yield self

    def rewind(self) -> Checkpoint | None:
        self._refuse_if_replaced()
        checkpoint = self.run.to_resume()
        step = checkpoint.state.step if checkpoint else 0
        self.run.checkpoints.drop_after(step)
        for shown_at, files in self.run.previews_by_step().items():
            for file in files if shown_at > step else ():
                file.remove()
        for file in (*self.run.root.children(), *self.run.previews.children(), *self.run.details.children()):
            if whole_name(file.name) != file.name and not file.name.startswith((".", "mlflow")):  # cut short by a kill
                file.remove()
        self._metrics = MetricsWriter(self.run.metrics_file, step)
        return checkpoint

    def log(self, row: Mapping[str, float], previews: Mapping[str, Preview], is_peak: bool = False) -> None:
        def write() -> None:
            for task, preview in previews.items():
                if preview.typical:
                    self.run.preview(task, int(row["step"])).write(png(preview.typical))
                for of_peak in {False, is_peak}:
                    if preview.worst:
                        self.run.worst_file(task, of_peak).write(png(preview.worst))
                    write_json(self.run.details_file(task, of_peak), {"step": row["step"], **preview.details})
            self._metrics.append(row)
            if not self.run.root.is_local and self._is_upload_due():
                with best_effort():  # the rows stay in memory, and the next checkpoint waits for them
                    self._refuse_if_replaced()
                    self._metrics.make_durable()

        self._submit(write, writes_at_once=self.run.root.is_local or bool(previews))

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        if self._saving:  # storage slower than the cadence slows training, instead of filling the memory
            self._saving.result()
        snapshot = take_snapshot()

        def write() -> None:
            self._metrics.make_durable()
            self.run.checkpoints.write(snapshot)
            keep, expects_watcher = self.recipe.keep_checkpoints, self.recipe.validation.watcher
            self.run.checkpoints.prune(keep, snapshot.state, expects_watcher)

        self._saving = self._submit(write)

    def write_trace(self, content: bytes) -> None:
        self._submit(lambda: self.run.trace_file.write(content))

    def flush(self) -> None:
        self._submit(self._metrics.make_durable)
        while self._pending:
            self._pending.popleft().result()

    def _submit(self, write: Callable[[], None], writes_at_once: bool = True) -> Future[None]:
        self._raise_failures()
        self._pending.append(self._writer.submit(self._write, write, writes_at_once))
        return self._pending[-1]

    def _write(self, write: Callable[[], None], writes_at_once: bool) -> None:
        if self._failed:  # a checkpoint after a lost row would make the gap permanent
            return
        self._failed = True
        try:
            if writes_at_once:
                self._refuse_if_replaced()
            write()
        except OSError as error:
            raise TrainingError(
                f"cannot write to {self.run}: {error.strerror or error}. "
                f"The last whole checkpoint is safe; once that is mended: raytrain resume {self.run}"
            ) from error
        self._failed = False

    def _raise_failures(self) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def _poll(self) -> None:
        self.stop_requested = self.stop_requested or self._is_recalled() or self._folder_says_return()

    def _refuse_if_replaced(self) -> None:
        if not self.control.is_current(self.attempt_id):
            raise TrainingError(f"another process has taken over {self.run}")
