"""Copies a run folder to MLflow from a thread of the driver. Training never waits for it.

What MLflow already holds decides what is sent, so a run that was cut off or out of reach catches up without repeats.
"""

import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from raytrain.background import repeating
from raytrain.checkpoint.store import MANIFEST, WEIGHTS
from raytrain.errors import InputError, redact
from raytrain.folders.metrics_file import MetricsTail
from raytrain.folders.run import RunFolder, write_json
from raytrain.object_store import best_effort
from raytrain.plan.seeds import key_of
from raytrain.recipe.changes import is_free
from raytrain.recipe.fields import flatten, with_parts_flattened
from raytrain.recipe.schema import Recipe
from raytrain.storage import StoragePath
from raytrain.tracking.mlflow_model import log_model
from raytrain.tracking.mlflow_run import REQUEST_SECONDS, MlflowRun, patient_with_uploads
from raytrain.tracking.mlflow_store import Store, settings

LINK = "mlflow.json"
_SYNC_SECONDS = 1.0


@dataclass(frozen=True)
class Link:
    """Where a run or sweep is in MLflow."""

    uri: str | None = None
    run_id: str | None = None


def read_link(folder: StoragePath) -> Link:
    return Link(**json.loads((folder / LINK).read())) if (folder / LINK).is_file() else Link()


def linked_run(store: Store, folder: StoragePath, key: str, name: str, parent_id: str | None = None) -> MlflowRun:
    """A folder keeps its MLflow run when it moves. A copy gets one of its own."""
    link = read_link(folder)
    is_stage = (folder.parent / "stages.json").is_file()
    remote = store.existing_run(link.run_id) if link.run_id else None
    remote = remote or store.run(key, name, parent_id, is_stage)
    if _belongs_elsewhere(remote, folder):
        remote = store.run(f"{key}-{key_of(str(folder)):016x}", name, parent_id, is_stage)
    remote.describe({}, {"folder": folder})
    write_json(folder / LINK, dataclasses.asdict(Link(store.uri, remote.id)))
    return remote


def _belongs_elsewhere(remote: MlflowRun, folder: StoragePath) -> bool:
    home = StoragePath.parse(remote.tags.get("folder", folder.uri))
    with best_effort(), contextlib.suppress(InputError):  # a folder that cannot be reached from here has moved
        are_local = home.is_local and folder.is_local
        is_same = home.path == folder.path or (are_local and os.path.samefile(home.path, folder.path))
        return not is_same and read_link(home).run_id == remote.id
    return False


def tracking_uri(folder: StoragePath) -> str:
    """The store for a run or sweep in `folder`. Unless told otherwise, one that began in a store stays there."""
    given = os.environ.get("MLFLOW_TRACKING_URI")
    if given and given.startswith("sqlite:///"):
        given = f"sqlite:///{os.path.abspath(given.removeprefix('sqlite:///'))}"
    beside = folder.parent.path if folder.is_local else Path.home() / ".local/share/raytrain"
    linked = read_link(folder).uri or ""
    is_gone = linked.startswith("sqlite:///") and not os.path.isfile(linked.removeprefix("sqlite:///"))
    return given or (not is_gone and linked) or f"sqlite:///{beside}/mlflow.db"


class Mirror(Protocol):
    def connect(self, store: Store) -> None: ...

    def send(self) -> None: ...

    def finish(self) -> None: ...


@contextlib.contextmanager
def following(mirror: Mirror, folder: StoragePath, recipe: Recipe, say: Callable[[str], None]) -> Iterator[None]:
    """Keep the mirror up to date while inside, and finish it at the end, if the recipe wants MLflow."""
    if not recipe.tracking.mlflow:
        yield
        return
    uri = tracking_uri(folder)
    connected = warned = False
    timed_out_at = -math.inf

    def attempt(action: Callable[[], None]) -> None:
        nonlocal connected, warned, timed_out_at
        started = time.monotonic()
        try:
            if not connected:
                mirror.connect(Store(uri, recipe, say))
            action()
            connected = True
        except Exception as error:  # whatever goes wrong there, training goes on
            if not warned:
                reason = str(error).partition("\n")[0][:200]
                say(redact(f"MLflow at {uri} cannot be written to; training goes on. {reason}"))
            connected, warned = False, True
            if time.monotonic() - started >= float(REQUEST_SECONDS):
                timed_out_at = time.monotonic()

    with settings():
        try:
            with repeating(lambda: attempt(mirror.send), folder.poll_seconds(_SYNC_SECONDS)):
                yield
        finally:
            if time.monotonic() - timed_out_at > _SYNC_SECONDS:  # a silent server is not waited for twice
                attempt(mirror.finish)
            if not connected:
                say(f"MLflow is not up to date. It catches up when {folder} is next resumed, even if it has finished.")


class RunCopier:
    """Sends what is new in a run folder to its MLflow run."""

    def __init__(self, run: RunFolder, remote: MlflowRun) -> None:
        self.run, self.remote = run, remote
        self._tail = MetricsTail(run.metrics_file, repeats=True)
        self._previews = remote.artifacts("previews")
        self._is_described = False

    def send(self) -> None:
        rows = self._tail.new_rows()
        if not self._is_described and self.run.recipe_file.is_file():
            keys = with_parts_flattened(flatten(self.run.recipe_keys()))
            tags = {key: value for key, value in keys.items() if is_free(key)}
            self.remote.describe({key: value for key, value in keys.items() if key not in tags}, tags)
            self.remote.upload(self.run.recipe_file)
            self._is_described = True
        # A step that took another time was trained again after a crash, and on a GPU it gives other values.
        trained_again = [
            row for row in rows if self.remote.value_at("seconds", int(row["step"])) not in (None, row["seconds"])
        ]
        self.remote.correct(
            (name, value, int(row["step"]))
            for row in trained_again
            for name, value in row.items()
            if name not in ("step", "seconds") and not name.startswith("speed/")
        )
        # Times count from the run's start, so that MLflow merges a request that arrived late with its repeat.
        self.remote.log(
            (name, value, self.remote.started + row["seconds"], int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step"
        )
        if any(name.startswith("val/") for row in rows for name in row):
            for file in (file for files in self.run.previews_by_step().values() for file in files):
                if file.name not in self._previews:
                    self.remote.upload(file, "previews")
                    self._previews.add(file.name)

    def send_checkpoints(self) -> None:
        checkpoints = {"best": self.run.checkpoints.best(), "final": self.run.checkpoints.latest(verify=False)}
        for role, checkpoint in checkpoints.items():
            if checkpoint:
                with patient_with_uploads():
                    for name in (WEIGHTS, MANIFEST):
                        self.remote.upload(checkpoint.folder / name, f"checkpoints/{role}")

    def send_model(self) -> None:
        if best := self.run.checkpoints.best():
            self.remote.describe({}, {"delivered_step": best.state.step})
            self.send_checkpoints()
            log_model(self.remote, best)


class RunMirror:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.status = "FAILED"
        """What the MLflow run ends as."""
        self.is_stopping = False

    def connect(self, store: Store) -> None:
        remote = linked_run(store, self.run.root, self.run.identity().id, self.run.root.name)
        self._copier = RunCopier(self.run, remote)
        self._copier.remote.set_status("RUNNING")

    def send(self) -> None:
        if self.is_stopping:  # told at once, because `ray job stop` kills three seconds after it asks
            self._copier.remote.set_status("KILLED")
        self._copier.send()

    def finish(self) -> None:
        self._copier.send()
        try:
            if self.status == "FINISHED":
                self._copier.send_model()
        finally:  # a refused upload does not leave the run RUNNING
            self._copier.remote.set_status("KILLED" if self.is_stopping and self.status == "FAILED" else self.status)


class ScoresMirror:
    """A watcher's scores, under names of their own: training may validate the same steps."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def connect(self, store: Store) -> None:
        self._store = store
        self._remote: MlflowRun | None = None

    def send(self) -> None:
        if self._remote is None and (link := read_link(self.run.root)).run_id:  # training makes the run
            self._remote = self._store.existing_run(link.run_id)
        if self._remote:
            self._remote.log(
                (name.replace("val/", "eval/", 1), value, time.time(), int(row["step"]))
                for row in self.run.checkpoints.scoreboard.read().rows
                for name, value in row.items()
                if name != "step"
            )

    def finish(self) -> None:
        self.send()
        if self._remote and self.run.result_file.is_file() and self.run.checkpoints.scoreboard.read().best_step:
            RunCopier(self.run, self._remote).send_model()  # the scores chose it after training had ended
