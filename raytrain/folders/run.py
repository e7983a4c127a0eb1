"""A run's folder. It is the only channel between workers and driver, so whatever a user saw is also on disk."""

import dataclasses
import json
import re
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrain.checkpoint.store import WEIGHTS, Checkpoint, Checkpoints
from raytrain.errors import InputError, refuse_newer, some
from raytrain.folders.metrics_file import read_rows
from raytrain.recipe.loading import StoredKeys
from raytrain.recipe.schema import Recipe
from raytrain.storage import StoragePath, stored_json

FORMAT = 2


@dataclass
class Identity:
    """The content of `run.json`."""

    format: int = FORMAT
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: float = field(default_factory=time.time)
    steps: int = 0


@dataclass(frozen=True)
class Result:
    folder: str
    step: int
    metrics: dict[str, float]
    """The last validation, under the names of `metrics.jsonl`."""
    weights: str
    """The final safetensors file, relative to `folder`."""
    mlflow_run_id: str | None
    best_step: int | None
    best_weights: str | None
    best_metrics: dict[str, float]
    """These three are of the delivered model, which `predict`, `export`, the report and MLflow mean."""
    stopped_early: bool
    skipped_steps: int
    seconds: float


class RunFolder:
    def __init__(self, root: StoragePath) -> None:
        self.root = root
        self.identity_file = root / "run.json"
        self.recipe_file = root / "recipe.yaml"
        self.metrics_file = root / "metrics.jsonl"
        self.result_file = root / "result.json"
        self.report_file = root / "report.html"
        self.trace_file = root / "trace.json"
        self.ray_log = root / "ray.log"
        self.previews, self.details = root / "previews", root / "details"
        self.checkpoints = Checkpoints(root / "checkpoints")

    def __str__(self) -> str:
        return str(self.root)

    @classmethod
    def existing(cls, location: "str | Path") -> "RunFolder":
        run = cls(StoragePath.parse(location))
        if not run.exists():
            raise InputError(f"{run} is not a run folder: it has no run.json and recipe.yaml")
        run.identity()
        return run

    def exists(self) -> bool:
        return self.identity_file.is_file() and self.recipe_file.is_file()

    def has_progress(self) -> bool:
        has_rows = self.metrics_file.is_file() and self.metrics_file.read()
        return self.exists() and bool(has_rows or self.checkpoints.steps())

    def to_resume(self, say: Callable[[str], None] = lambda _: None) -> Checkpoint | None:
        return self.checkpoints.to_resume(say, self.result_file.is_file())

    def refuse_foreign_files(self) -> None:
        files = (self.recipe_file, self.metrics_file, self.result_file, self.report_file, self.trace_file, self.ray_log)
        others = (self.root / name for name in ("mlflow.json", "sweep.json", "stages.json"))
        ours = (*files, self.checkpoints.folder, self.previews, self.details, *others)
        refuse_foreign_files(self.root, self.identity_file, ours, "run")

    def identity(self) -> Identity:
        with stored_json(self.identity_file, FORMAT) as stored:
            return Identity(**stored)

    def write_identity(self, identity: Identity) -> None:
        write_json(self.identity_file, dataclasses.asdict(identity) | {"format": FORMAT})

    def recipe_keys(self) -> StoredKeys:
        return StoredKeys(self.recipe_file.read_text(), str(self.recipe_file))

    def write_recipe(self, recipe: Recipe) -> None:
        self.recipe_file.write(recipe.as_yaml().encode())

    def write_result(self, result: Result) -> None:
        stored = {key: value for key, value in dataclasses.asdict(result).items() if key != "folder"}
        write_json(self.result_file, {"format": FORMAT, **stored})

    def weights_at(self, step: int) -> str:
        return f"{self.checkpoints.folder.name}/{self.checkpoints.path_of(step).name}/{WEIGHTS}"

    def name_best(self) -> None:
        """Bring `result.json` up to date with a watcher that has outlasted training."""
        if step := self.checkpoints.scoreboard.read().best_step:
            best = {"best_step": step, "best_weights": self.weights_at(step), "best_metrics": self.metrics_at(step)}
            write_json(self.result_file, json.loads(self.result_file.read()) | best)

    def metrics_at(self, step: int) -> dict[str, float]:
        """The validation of that step, by training or by a watcher."""
        rows = [*self.checkpoints.scoreboard.read().rows, *read_rows(self.metrics_file)]
        at_step = (row for row in rows if row["step"] == step)
        return {name: value for row in at_step for name, value in row.items() if name.startswith("val/")}

    def preview(self, task: str, step: int) -> StoragePath:
        return self.previews / f"{task}-{step:08d}.png"

    def worst_file(self, task: str, of_peak: bool = False) -> StoragePath:
        """Of the last validation, or of the one with the best value."""
        return self.details / f"{task}{'.peak' * of_peak}-worst.png"

    def details_file(self, task: str, of_peak: bool = False) -> StoragePath:
        return self.details / f"{task}{'.peak' * of_peak}.json"

    def previews_by_step(self) -> dict[int, list[StoragePath]]:
        by_step: dict[int, list[StoragePath]] = {}
        for file in self.previews.children():
            if match := re.fullmatch(r".+-(\d{8,})\.png", file.name):
                by_step.setdefault(int(match[1]), []).append(file)
        return dict(sorted(by_step.items()))


def write_json(file: StoragePath, value: Any) -> None:
    file.write(json.dumps(value, indent=2).encode() + b"\n")


def refuse_foreign_files(folder: StoragePath, marker: StoragePath, ours: Collection[StoragePath], kind: str) -> None:
    """A folder may hold the files `ours` only if raytrain wrote its file `marker`."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; --out takes a folder")
    if _is_our_marker(marker):
        return
    if taken := [entry.name for entry in folder.children() if entry in (marker, *ours)]:
        raise InputError(
            f"{folder} is not a {kind} folder, and a {kind} would overwrite its {some(taken)}; choose another --out"
        )


def _is_our_marker(file: StoragePath) -> bool:
    """Any program may write a `run.json`. One of a newer format is refused as such."""
    try:
        content = json.loads(file.read()) if file.is_file() else None
    except ValueError:
        return False
    if not (isinstance(content, dict) and isinstance(content.get("format"), int)):
        return False
    refuse_newer(content["format"], FORMAT, file)
    return "stages" in content or content.keys() >= {"id", "created"}
