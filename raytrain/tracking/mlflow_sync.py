"""Copies a run folder to MLflow from a thread of the driver. Training never waits for it.

What MLflow already holds decides what is sent, so a run that was cut off or out of reach catches up without repeats.
"""

import contextlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from raytrain.engine.checkpoints import MANIFEST, WEIGHTS
from raytrain.errors import redact
from raytrain.recipe.changes import fixed_keys
from raytrain.recipe.schema import Recipe, flatten
from raytrain.storage import Place
from raytrain.tracking.background import repeating
from raytrain.tracking.metrics_file import MetricsTail
from raytrain.tracking.run_folder import RunFolder

_SYNC_SECONDS = 3.0
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # By default one call to an absent server blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
}


def tracking_uri(folder: Place, used_before: str | None) -> str:
    """The store for a run or sweep in `folder`. One that began in a store stays there."""
    given = os.environ.get("MLFLOW_TRACKING_URI")
    if given and given.startswith("sqlite:///"):
        given = f"sqlite:///{os.path.abspath(given.removeprefix('sqlite:///'))}"
    beside = folder.parent.path if folder.is_local else Path.home() / ".local/share/raytrain"
    return given or used_before or f"sqlite:///{beside}/mlflow.db"


class Store:
    """A connection to one experiment."""

    def __init__(self, uri: str, experiment: str) -> None:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.getLogger("alembic").setLevel(logging.ERROR)
        database = Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:///") else None
        if database:
            database.parent.mkdir(parents=True, exist_ok=True)
        # MLflow takes no lock while it creates a database's tables.
        with FileLock(database.with_name(f".{database.name}.lock")) if database else contextlib.nullcontext():
            self.client = mlflow.MlflowClient(uri)
            found = self.client.get_experiment_by_name(experiment)
            if found and found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            artifacts = (database.parent / "mlflow-artifacts").as_uri() if database else None
            self.experiment_id = found.experiment_id if found else self.client.create_experiment(experiment, artifacts)

    def run(self, key: str, name: str, tags: Mapping[str, str]) -> Any:
        """The MLflow run with this key, made if need be. Searching by key survives a crash just after it was made."""
        found = self.client.search_runs([self.experiment_id], f"tags.`raytrain.id` = '{key}'", max_results=1)
        if found:
            return found[0]
        return self.client.create_run(self.experiment_id, tags={**tags, "raytrain.id": key}, run_name=name)

    def upload(self, run_id: str, file: Place, folder: str | None = None) -> None:
        if file.is_local:
            self.client.log_artifact(run_id, file.path, folder)
            return
        with tempfile.TemporaryDirectory() as temporary:
            Path(temporary, file.name).write_bytes(file.read())
            self.client.log_artifact(run_id, os.path.join(temporary, file.name), folder)


def experiment_name(recipe: Recipe) -> str:
    return recipe.tracking.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or recipe.name


class MlflowSync:
    def __init__(self, run: RunFolder, recipe: Recipe, say: Callable[[str], None]) -> None:
        self.run, self.recipe, self.say = run, recipe, say
        self.identity = run.identity()
        self.uri = tracking_uri(run.place, self.identity.mlflow_uri)
        self.status = "FAILED"
        """What the MLflow run ends as."""
        self._store: Store | None = None
        self._warned = False

    @property
    def run_id(self) -> str | None:
        return self.identity.mlflow_run_id

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        try:
            with repeating(lambda: self._attempt(ending=False), _SYNC_SECONDS):
                yield
        finally:
            if not self._attempt(ending=True):
                self.say(f"MLflow is not up to date. It catches up at the next: raytrain resume {self.run}")

    def _attempt(self, ending: bool) -> bool:
        try:
            store = self._store = self._store or self._connect()
            self._send_rows(store)
            if ending:
                self._finish(store)
            return True
        except Exception as error:  # whatever goes wrong there, training goes on
            self._store = None
            if not self._warned:
                self._warned = True
                reason = str(error).partition("\n")[0][:200]
                self.say(redact(f"MLflow at {self.uri} cannot be written to; training goes on. {reason}"))
            return False

    def _connect(self) -> Store:
        store = Store(self.uri, experiment_name(self.recipe))
        from mlflow.entities import Param, RunTag

        if self.run_id and self.identity.mlflow_uri == redact(self.uri):
            remote = store.client.get_run(self.run_id)
        else:
            remote = store.run(self.identity.id, self.run.place.name, {})
            self.identity.mlflow_uri, self.identity.mlflow_run_id = redact(self.uri), remote.info.run_id
            self.run.write_identity(self.identity)
        # A parameter can never change in MLflow, so the keys that a resume may change are tags.
        fixed = fixed_keys(self.recipe)
        free = {key: value for key, value in flatten(self.recipe.as_dict()).items() if key not in fixed}
        known = remote.data.params
        params = [Param(_key(key), str(value)) for key, value in fixed.items() if _key(key) not in known]
        tags = [RunTag(_key(key), redact(str(value))) for key, value in {**free, "folder": self.run}.items()]
        store.client.log_batch(self.run_id, params=params, tags=tags)
        store.client.update_run(self.run_id, "RUNNING")
        store.upload(remote.info.run_id, self.run.recipe_file)
        self._sent_until = {metric.key: metric.step for metric in remote.data.to_proto().metrics}
        self._sent_previews = {Path(each.path).name for each in store.client.list_artifacts(self.run_id, "previews")}
        self._tail = MetricsTail(self.run.metrics_file)
        return store

    def _send_rows(self, store: Store) -> None:
        from mlflow.entities import Metric

        rows, now = self._tail.new_rows(), int(time.time() * 1000)
        metrics = [
            Metric(_key(name), value, now - int(1000 * (rows[-1]["seconds"] - row["seconds"])), int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step" and row["step"] > self._sent_until.get(_key(name), -1)
        ]
        if metrics:
            store.client.log_batch(self.run_id, metrics)
        if any("val/score" in row for row in rows):
            for file in (file for files in self.run.previews_by_step().values() for file in files):
                if file.name not in self._sent_previews:
                    store.upload(str(self.run_id), file, "previews")
                    self._sent_previews.add(file.name)

    def _finish(self, store: Store) -> None:
        if self.status == "FINISHED":
            kept = {"best": self.run.checkpoints.best(), "final": self.run.checkpoints.latest(verify=False)}
            for role, checkpoint in kept.items():
                for name in (WEIGHTS, MANIFEST) if checkpoint else ():
                    store.upload(str(self.run_id), checkpoint.folder / name, f"checkpoints/{role}")  # type: ignore[union-attr]
        store.client.set_terminated(self.run_id, self.status)


def _key(name: str) -> str:
    """MLflow allows few characters in a key."""
    return re.sub(r"[^\w\-./ ]", "_", name)[:250]
