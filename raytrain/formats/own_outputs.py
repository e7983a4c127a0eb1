"""Knows the files that raytrain itself wrote, which are no samples or labels even inside a dataset's folder."""

import posixpath
from collections.abc import Sequence

from raytrain.storage import StoragePath, stored_json

RECORDS, RECORD_FORMAT = ".raytrain/records", 1
_RUN_FILES = ("metrics.jsonl", "mlflow.json", "recipe.yaml", "result.json", "run.json", "scores.json", "stages.json")


def read_record(record: StoragePath) -> dict[str, list[str]]:
    """The files that a command wrote, from its output folder, each with its checksums."""
    try:
        with stored_json(record, RECORD_FORMAT) as stored:
            return {name: list(written) for name, written in dict(stored["files"]).items()}
    except FileNotFoundError:  # another process has just merged it
        return {}


def without_own_outputs(folder: StoragePath, paths: Sequence[str]) -> Sequence[str]:
    """`paths` are all files below `folder`."""
    marks = {path for path in paths if path.endswith((".json", "/recipe.yaml", "/mlflow.db"))}
    folders, files = [], set()
    for path in marks:
        parent, name = posixpath.split(path)
        if name == "run.json" and f"{parent}/recipe.yaml" in marks:
            folders += [f"{parent}/previews/", f"{parent}/details/", f"{parent}/checkpoints/"]
            files |= {f"{parent}/{name}" for name in _RUN_FILES}
        elif name == "mlflow.db":
            folders.append(f"{parent}/mlflow-artifacts/")
        elif f"/{RECORDS}/" in path:
            files |= {f"{path.rpartition(f'/{RECORDS}/')[0]}/{name}" for name in read_record(folder.at(path))}
    prefixes = tuple(folders)
    if not (prefixes or files):
        return paths
    return [path for path in paths if path not in files and not path.startswith(prefixes)]
