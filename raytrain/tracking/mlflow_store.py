"""A connection to an MLflow store, and the experiment that new runs go to."""

import contextlib
import functools
import itertools
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from raytrain.errors import InputError, redact
from raytrain.host import default_environment
from raytrain.recipe.schema import Recipe
from raytrain.tracking.mlflow_run import KEY_TAG, PARENT_TAG, REQUEST_SECONDS, TIMEOUT_VARIABLE, MlflowRun

# MLflow takes these from the environment alone. By default one call to an absent server blocks for minutes.
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    TIMEOUT_VARIABLE: REQUEST_SECONDS,
}
_ARTIFACTS = "mlflow-artifacts"
_ARTIFACT_COLUMNS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}
_databases_made: Counter[Path] = Counter()


@contextlib.contextmanager
def settings() -> Iterator[None]:
    """Use MLflow inside. A notebook's own calls find it as it was afterwards."""
    logger = logging.getLogger("mlflow")
    level = logger.level or logging.INFO  # as MLflow sets it when it is imported
    try:
        with default_environment(_SETTINGS):
            logger.setLevel(os.environ["MLFLOW_LOGGING_LEVEL"].upper())
            yield
    finally:
        logger.setLevel(level)


def connect(uri: str) -> Any:
    import mlflow

    logging.getLogger("alembic").setLevel(logging.ERROR)
    return mlflow.MlflowClient(uri)


class Store:
    def __init__(self, uri: str, recipe: Recipe, say: Callable[[str], None]) -> None:
        self.uri, self.recipe, self.say = redact(uri), recipe, say
        self.database = Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:///") else None
        with self._locked():
            self.client = connect(_as_new_connection(self.database) if self.database else uri)
            if self.database:
                _follow_moved_artifacts(self.database)

    def existing_run(self, run_id: str) -> MlflowRun | None:
        """None if the run, or the store that held it, was deleted."""
        from mlflow.exceptions import MlflowException

        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return self._remote(run) if run.info.lifecycle_stage == "active" else None

    def run(self, key: str, name: str, parent_id: str | None, nested: bool = False) -> MlflowRun:
        """The run of this key, made if need be. Searching by key survives a crash just after it was made.

        The run that `MLFLOW_RUN_ID` names serves the first key that asks. Others, and `nested` ones, are its children.
        """
        if parent_id is None and (given := os.environ.get("MLFLOW_RUN_ID")):
            if (remote := self.existing_run(given)) is None:
                raise InputError(f"MLFLOW_RUN_ID: there is no run {given}")
            if not nested and remote.tags.get(KEY_TAG, key) == key:
                remote.describe({}, {KEY_TAG: key})
                return remote
            parent_id = given
        experiment_id = self.client.get_run(parent_id).info.experiment_id if parent_id else self._experiment_id
        runs = self.client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        tags: Mapping[str, str] = {KEY_TAG: key} | ({PARENT_TAG: parent_id} if parent_id else {})
        return self._remote(runs[0] if runs else self.client.create_run(experiment_id, tags=tags, run_name=name))

    def _remote(self, run: Any) -> MlflowRun:
        return MlflowRun(self.client, run, self.database)

    @functools.cached_property
    def _experiment_id(self) -> str:
        given_id = None if self.recipe.tracking.experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        given_name = self.recipe.tracking.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        name = given_name or self.recipe.name
        if self.uri.startswith("databricks") and not name.startswith("/"):  # there it is a path in the workspace
            name = f"/Shared/{name}"
        # MLflow keeps a deleted experiment's name taken.
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        with self._locked():
            for candidate in names:
                if given_id:
                    experiment = self.client.get_experiment(given_id)
                else:
                    experiment = self.client.get_experiment_by_name(candidate)
                if experiment is None or experiment.lifecycle_stage == "active":
                    break
                if given_id or given_name:
                    raise InputError(f"The experiment '{experiment.name}' was deleted; restore it, or name another")
            if candidate != name:
                self.say(f"The MLflow experiment '{name}' was deleted, so this run goes to '{candidate}'.")
            artifacts = (self.database.parent / _ARTIFACTS).as_uri() if self.database else None
            return str(experiment.experiment_id if experiment else self.client.create_experiment(candidate, artifacts))

    def _locked(self) -> contextlib.AbstractContextManager[Any]:
        """MLflow takes no lock while it creates a database's tables."""
        if self.database is None:
            return contextlib.nullcontext()
        self.database.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.database.with_name(f".{self.database.name}.lock"))


def _follow_moved_artifacts(database: Path) -> None:
    """MLflow stores their folder's full path, and would make it anew after the project has been renamed."""
    beside = database.parent / _ARTIFACTS
    with contextlib.closing(sqlite3.connect(database, 20)) as store, store:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (old,) in store.execute(query, [f"file://%/{_ARTIFACTS}"]).fetchall():
            if beside.is_dir() and not os.path.isdir(unquote(old.removeprefix("file://"))):
                for table, column in _ARTIFACT_COLUMNS.items():
                    store.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, beside.as_uri()))


def _as_new_connection(database: Path) -> str:
    """MLflow keeps a URI's connection for good, even to a deleted file. Another spelling of the path gets a new one."""
    _databases_made[database] += not (database.is_file() and database.stat().st_size)
    return f"sqlite:///{database.parent}/{'./' * _databases_made[database]}{database.name}"
