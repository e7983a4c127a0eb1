"""Finds what `RUN` stands for: a run folder, a checkpoint, an exported file or an MLflow run."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator

from raytrain.checkpoint.store import MANIFEST, WEIGHTS, Checkpoint, Damaged
from raytrain.errors import InputError, redact, some
from raytrain.folders.run import RunFolder
from raytrain.folders.stages import current_run
from raytrain.recipe import yaml_text
from raytrain.recipe.loading import Overrides
from raytrain.serving.trained import Trained
from raytrain.storage import Location, StoragePath
from raytrain.tracking import mlflow_store

_MLFLOW_RUN = "runs:/"
_USUAL_STORES = ("runs/mlflow.db", "mlflow.db")
_SHAPING_KEYS = ("type", "size")


def open_trained(
    location: Location, overrides: Overrides = (), tasks: Collection[str] = (), trust_code: bool = False
) -> Trained:
    """Of a run, the best checkpoint."""
    try:
        with _on_disk(os.fspath(location)) as given:
            path = current_run(given)
            is_checkpoint_file = path.name in (WEIGHTS, MANIFEST) and (path.parent / MANIFEST).is_file()
            folder = path.parent if is_checkpoint_file else path
            if (folder / MANIFEST).is_file():
                return Trained.of_checkpoint(Checkpoint.open(folder), overrides, tasks, trust_code)
            if path.is_file():
                return Trained.of_file(path, overrides, tasks, trust_code)
            if not RunFolder(path).exists():
                raise InputError(f"{path} is not a run folder, a checkpoint, an exported model or runs:/<MLflow id>")
            run = RunFolder.existing(path.uri)
            if (best := run.checkpoints.best()) is None:
                raise InputError(f"{run} has no checkpoint yet. Train it further with: raytrain resume {run}")
            return open_step(run, best.state.step, overrides, tasks, trust_code)
    except Damaged as error:
        raise InputError(f"{error}. Name another checkpoint's folder") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename or location}: {error.strerror or error}") from None


def open_step(
    run: RunFolder, step: int, overrides: Overrides, tasks: Collection[str], trust_code: bool = False
) -> Trained:
    """Raises `Damaged`, also for a checkpoint that has just been pruned."""
    checkpoint = Checkpoint.open(run.checkpoints.path_of(step))
    ours = _shape(run.recipe_keys())
    theirs = _shape(yaml_text.parse(checkpoint.about["recipe"], str(checkpoint.folder)))
    if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        changes = some([f"{key} is {theirs.get(key)}, not {ours.get(key)}" for key in changed], separator="; ")
        raise InputError(f"{checkpoint.folder} is a checkpoint of another recipe than {run}: its {changes}")
    checkpoint.state.metrics = checkpoint.state.metrics or run.metrics_at(step)  # a watcher may validate instead
    return Trained.of_checkpoint(checkpoint, overrides, tasks, trust_code)


def _shape(keys: dict[str, dict]) -> dict[str, object]:
    entries = {f"{part}.{name}": entry for part in ("tasks", "inputs") for name, entry in keys.get(part, {}).items()}
    shaping = {f"{name}.{key}": entry.get(key) for name, entry in entries.items() for key in _SHAPING_KEYS}
    return {"encoder": keys["encoder"], **shaping}


@contextlib.contextmanager
def _on_disk(location: str) -> Iterator[StoragePath]:
    if not location.startswith(_MLFLOW_RUN):
        yield StoragePath.parse(location)
        return
    run_id, _, inside = location.removeprefix(_MLFLOW_RUN).strip("/").partition("/")
    stores = [f"sqlite:///{os.path.abspath(path)}" for path in _USUAL_STORES if os.path.isfile(path)]
    if not (uri := os.environ.get("MLFLOW_TRACKING_URI") or next(iter(stores), None)):
        raise InputError(f"set MLFLOW_TRACKING_URI to the store that holds {location}")
    wanted = inside if inside.startswith("checkpoints/") else "checkpoints/best"
    with tempfile.TemporaryDirectory() as folder, mlflow_store.settings():
        try:
            client = mlflow_store.connect(uri)
            run_folder = client.get_run(run_id).data.tags.get("folder", "")
            download = client.list_artifacts(run_id, wanted) and client.download_artifacts(run_id, wanted, folder)
        except Exception as error:  # MLflow, its database and its storage have no common base class
            raise InputError(f"cannot read {location} from {redact(uri)}: {str(error).splitlines()[0]}") from None
        # Checkpoints reach MLflow when the run finishes.
        if not (download or (run_folder and RunFolder(StoragePath.parse(run_folder)).exists())):
            raise InputError(f"{location} has no {wanted} in MLflow, and its folder {run_folder} is not here")
        yield StoragePath.parse(download or run_folder)
