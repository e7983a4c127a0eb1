"""A connection to one MLflow experiment."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from raytrain.errors import redact
from raytrain.storage import Place

_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # By default one call to an absent server blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
}


def connect(uri: str) -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("alembic").setLevel(logging.ERROR)
    return mlflow.MlflowClient(uri)


class Store:
    def __init__(self, uri: str, experiment: str) -> None:
        self.uri = redact(uri)
        database = Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:///") else None
        if database:
            database.parent.mkdir(parents=True, exist_ok=True)
        # MLflow takes no lock while it creates a database's tables.
        with FileLock(database.with_name(f".{database.name}.lock")) if database else contextlib.nullcontext():
            self.client = connect(uri)
            found = self.client.get_experiment_by_name(experiment)
            if found and found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            artifacts = (database.parent / "mlflow-artifacts").as_uri() if database else None
            self.experiment_id = found.experiment_id if found else self.client.create_experiment(experiment, artifacts)

    def run(self, known_id: str | None, key: str, name: str, tags: Mapping[str, str]) -> "Remote":
        """The run of this id or key, made if need be. Searching by key survives a crash just after it was made."""
        if known_id:
            return Remote(self.client, self.client.get_run(known_id))
        found = self.client.search_runs([self.experiment_id], f"tags.`raytrain.id` = '{key}'", max_results=1)
        tags = {**tags, "raytrain.id": key}
        return Remote(
            self.client, found[0] if found else self.client.create_run(self.experiment_id, tags=tags, run_name=name)
        )


class Remote:
    """One MLflow run. What it already holds is never sent again."""

    def __init__(self, client: Any, run: Any) -> None:
        self.client, self.id, self.status = client, str(run.info.run_id), run.info.status
        self.started: float = run.info.start_time / 1000
        self._params = set(run.data.params)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def describe(self, params: Mapping[str, object], tags: Mapping[str, object]) -> None:
        """A parameter can never change in MLflow, so whatever may change is a tag."""
        from mlflow.entities import Param, RunTag

        new = [Param(_key(key), redact(str(value))) for key, value in params.items() if _key(key) not in self._params]
        self.client.log_batch(
            self.id, params=new, tags=[RunTag(_key(key), redact(str(each))) for key, each in tags.items()]
        )
        self._params |= {param.key for param in new}

    def log(self, points: Iterable[tuple[str, float, float, int]]) -> None:
        """Each point is a name, a value, a time in seconds and a step. Steps rise."""
        from mlflow.entities import Metric

        metrics = [Metric(_key(name), value, int(1000 * when), step) for name, value, when, step in points]
        if new := [metric for metric in metrics if metric.step > self._last_steps.get(metric.key, -1)]:
            self.client.log_batch(self.id, new)
            self._last_steps |= {metric.key: metric.step for metric in new}

    def artifacts(self, folder: str) -> set[str]:
        return {Path(each.path).name for each in self.client.list_artifacts(self.id, folder)}

    def upload(self, file: Place, folder: str | None = None) -> None:
        if file.is_local:
            self.client.log_artifact(self.id, file.path, folder)
            return
        with tempfile.TemporaryDirectory() as temporary:
            Path(temporary, file.name).write_bytes(file.read())
            self.client.log_artifact(self.id, os.path.join(temporary, file.name), folder)

    def set_status(self, status: str) -> None:
        if status != self.status:
            (self.client.update_run if status == "RUNNING" else self.client.set_terminated)(self.id, status)
            self.status = status


def _key(name: str) -> str:
    """MLflow allows few characters in a key."""
    return re.sub(r"[^\w\-./ ]", "_", name)[:250]
