"""One MLflow run. What it already holds is never sent again."""

import contextlib
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from raytrain.errors import redact
from raytrain.host import environment
from raytrain.storage import StoragePath

KEY_TAG, PARENT_TAG = "raytrain.id", "mlflow.parentRunId"
TIMEOUT_VARIABLE, REQUEST_SECONDS, _UPLOAD_SECONDS = "MLFLOW_HTTP_REQUEST_TIMEOUT", "15", "900"


def patient_with_uploads() -> contextlib.AbstractContextManager[None]:
    """A server answers only once it has stored the file. A timeout of the user's own stays."""
    is_ours = os.environ.get(TIMEOUT_VARIABLE) == REQUEST_SECONDS
    return environment({TIMEOUT_VARIABLE: _UPLOAD_SECONDS} if is_ours else {})


class MlflowRun:
    def __init__(self, client: Any, run: Any, database: Path | None) -> None:
        self.client, self.id, self.status = client, str(run.info.run_id), run.info.status
        self.started: float = run.info.start_time / 1000
        self.tags: dict[str, str] = run.data.tags
        self._database = database
        self._params = set(run.data.params)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._histories: dict[str, dict[int, Any]] = {}

    def describe(self, params: Mapping[str, object], tags: Mapping[str, object]) -> None:
        """A parameter can never change in MLflow, so whatever may change is a tag."""
        from mlflow.entities import Param, RunTag

        new = [Param(_key(key), redact(str(value))) for key, value in params.items() if _key(key) not in self._params]
        new_tags = [RunTag(_key(key), redact(str(value))) for key, value in tags.items()]
        self.client.log_batch(self.id, params=new, tags=new_tags)
        self._params |= {param.key for param in new}

    def log(self, points: Iterable[tuple[str, float, float, int]]) -> None:
        """Each point is a name, a value, a time in seconds and a step. Steps rise."""
        from mlflow.entities import Metric

        metrics = [Metric(_key(name), value, int(1000 * when), step) for name, value, when, step in points]
        new = [metric for metric in metrics if metric.step > self._last_steps.get(metric.key, -1)]
        self._send(new)
        self._last_steps |= {metric.key: metric.step for metric in new}

    def value_at(self, name: str, step: int) -> float | None:
        stored = self._history(_key(name)).get(step)
        return None if stored is None else float(stored.value)

    def correct(self, points: Iterable[tuple[str, float, int]]) -> None:
        """Give earlier steps other values. A server deletes no value, but its readers take the newest of a step."""
        from mlflow.entities import Metric

        corrections = [
            Metric(stored.key, value, stored.timestamp + 1, step)
            for name, value, step in points
            if (stored := self._history(_key(name)).get(step)) and stored.value != value
        ]
        self._send(corrections)
        if self._database and corrections:
            with contextlib.closing(sqlite3.connect(self._database, 20)) as database, database:
                database.executemany(
                    "DELETE FROM metrics WHERE run_uuid = ? AND key = ? AND step = ? AND timestamp < ?",
                    [(self.id, metric.key, metric.step, metric.timestamp) for metric in corrections],
                )

    def artifacts(self, folder: str) -> set[str]:
        return {Path(artifact.path).name for artifact in self.client.list_artifacts(self.id, folder)}

    def upload(self, file: StoragePath, folder: str | None = None) -> None:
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

    def _send(self, metrics: list[Any]) -> None:
        if metrics:
            self.client.log_batch(self.id, metrics)
        for metric in metrics:
            if metric.key in self._histories:
                self._histories[metric.key][metric.step] = metric

    def _history(self, key: str) -> dict[int, Any]:
        """The newest value of each step."""
        if key not in self._histories:
            metrics = self.client.get_metric_history(self.id, key) if key in self._last_steps else []
            self._histories[key] = {
                metric.step: metric for metric in sorted(metrics, key=lambda point: point.timestamp)
            }
        return self._histories[key]


def _key(name: str) -> str:
    """MLflow allows few characters in a key."""
    return re.sub(r"[^\w\-./ ]", "_", name)[:250]
