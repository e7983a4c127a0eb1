"""The leading worker's writes to the run folder: rows, previews and checkpoints, in order, on one background thread."""

import contextlib
import io
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from PIL import Image

from raytrain.engine.checkpoints import Checkpoint, Snapshot
from raytrain.errors import TrainingError
from raytrain.tracking.background import repeating
from raytrain.tracking.metrics_file import MetricsWriter
from raytrain.tracking.run_folder import RunFolder, write_json

_POLL_SECONDS = 0.1


def direct(run: RunFolder, owner: str, stop: bool = False) -> None:
    """The driver's word to the workers: whose turn it is to write, and whether to stop."""
    write_json(run.control_file, {"owner": owner, "stop": stop})


class FolderJournal:
    def __init__(self, run: RunFolder, owner: str, keep: int) -> None:
        self.run, self.owner, self.keep = run, owner, keep
        self.stop_requested = False
        self._writer = ThreadPoolExecutor(1, "journal")
        self._pending: deque[Future[None]] = deque()
        self._saving: Future[None] | None = None
        self._failed = False

    @contextlib.contextmanager
    def opened(self) -> Iterator["FolderJournal"]:
        with self._writer, repeating(self._poll, _POLL_SECONDS):
            yield self

    def rewind(self) -> Checkpoint | None:
        self._refuse_if_replaced()
        checkpoint = self.run.checkpoints.latest()
        step = checkpoint.state.step if checkpoint else 0
        self.run.checkpoints.drop_after(step)
        for shown_at, files in self.run.previews_by_step().items():
            for file in files if shown_at > step else ():
                file.remove()
        self._metrics = MetricsWriter(self.run.metrics_file, step)
        return checkpoint

    def log(self, row: Mapping[str, float], previews: Mapping[str, Image.Image]) -> None:
        def write() -> None:
            for task, picture in previews.items():
                picture.save(encoded := io.BytesIO(), "PNG", compress_level=3)
                self.run.preview(task, int(row["step"])).write(encoded.getvalue())
            self._metrics.append(row)

        self._submit(write)

    def save(self, snapshot: Snapshot) -> None:
        def write() -> None:
            self._metrics.make_durable()
            self.run.checkpoints.write(snapshot)
            self.run.checkpoints.prune(self.keep, snapshot.state.best_step)

        if self._saving:  # storage slower than the cadence slows training, instead of filling the memory
            self._saving.result()
        self._saving = self._submit(write)

    def flush(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def _submit(self, write: Callable[[], None]) -> Future[None]:
        self._raise_failures()
        self._pending.append(self._writer.submit(self._write, write))
        return self._pending[-1]

    def _write(self, write: Callable[[], None]) -> None:
        if self._failed:  # a checkpoint after a lost row would make the gap permanent
            return
        self._failed = True
        try:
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

    def _control(self) -> dict[str, Any]:
        return dict(json.loads(self.run.control_file.read()))

    def _poll(self) -> None:
        control = self._control()
        self.stop_requested = control["stop"] or control["owner"] != self.owner

    def _refuse_if_replaced(self) -> None:
        """Workers can outlive a killed driver for a moment, and must not write beside its successor's."""
        if self._control()["owner"] != self.owner:
            raise TrainingError(f"another process has taken over {self.run}")
