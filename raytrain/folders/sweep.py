"""A sweep's folder. `sweep.json` holds all its state as JSON, so continuing never unpickles Ray Tune's."""

import dataclasses
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.checkpoint.store import MANIFEST, Checkpoint
from raytrain.errors import InputError, some
from raytrain.folders.run import RunFolder, refuse_foreign_files, write_json
from raytrain.plan.search import Config
from raytrain.recipe.changes import differences
from raytrain.recipe.migration import added_since_format_1
from raytrain.storage import StoragePath, stored_json

FORMAT = 2
Status = Literal["pending", "running", "interrupted", "finished", "stopped", "failed"]
ENDED = ("finished", "stopped", "failed")


@dataclass
class Trial:
    id: int
    history: list[tuple[int, Config]]
    """Each configuration with the step from which it held. Only PBT makes more than one."""
    status: Status = "pending"
    steps: int = 0
    scores: list[tuple[int, float]] = field(default_factory=list)
    """At each validation."""
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    donors: list[tuple[int, int]] = field(default_factory=list)
    """The step of each cloning, and the trial that was cloned."""
    awaits_copy: bool = False

    @property
    def config(self) -> Config:
        return self.history[-1][1]

    @property
    def score(self) -> float | None:
        return self.scores[-1][1] if self.scores and self.status != "failed" else None


@dataclass
class SweepState:
    definition: dict[str, Any]
    """What may not change when the sweep is continued."""
    trials: list[Trial] = field(default_factory=list)
    generation_end: int = 0
    """Under PBT, the step that the population is training towards."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: float = field(default_factory=time.time)
    format: int = FORMAT


@dataclass(frozen=True)
class TrialResult:
    id: int
    config: Config
    """The searched keys; under PBT, their last values."""
    score: float | None
    steps: int
    status: Status
    metrics: dict[str, float]
    folder: str
    """The trial's run folder, relative to the sweep's."""
    error: str | None
    history: list[tuple[int, Config]]


@dataclass(frozen=True)
class SweepResult:
    folder: str
    metric: str
    trials: list[TrialResult]
    best: TrialResult | None
    mlflow_run_id: str | None


class SweepFolder:
    def __init__(self, root: StoragePath) -> None:
        self.root = root
        self.ledger_file = root / "sweep.json"
        self.result_file = root / "result.json"
        self.best_file = root / "best.yaml"
        self.report_file = root / "report.html"
        self.ray_log = root / "ray.log"

    def __str__(self) -> str:
        return str(self.root)

    def trial(self, number: int) -> RunFolder:
        return RunFolder(self.root / f"trials/{number:03d}")

    def refuse_foreign_files(self) -> None:
        others = (self.root / name for name in ("trials", "run.json", "mlflow.json", "stages.json"))
        ours = (self.result_file, self.best_file, self.report_file, self.ray_log, *others)
        refuse_foreign_files(self.root, self.ledger_file, ours, "sweep")

    def definition(self) -> dict[str, Any]:
        """Of the sweep that has begun here, if any."""
        stored = self._stored_ledger()
        return stored.definition if stored else {}

    def ledger(self, definition: dict[str, Any]) -> SweepState:
        """The stored ledger, if it is of this sweep, or a new one."""
        ledger = self._stored_ledger() or SweepState(definition)
        if changes := differences(ledger.definition, definition):
            raise InputError(f"{self} holds another sweep: {some(changes, separator='; ')}. Choose another --out")
        return dataclasses.replace(ledger, definition=definition, format=FORMAT)

    def _stored_ledger(self) -> SweepState | None:
        if not self.ledger_file.is_file():
            return None
        with stored_json(self.ledger_file, FORMAT) as stored:
            stored["trials"] = [Trial(**fields) for fields in stored["trials"]]
            ledger = SweepState(**stored)
            ledger.definition |= added_since_format_1(ledger.definition)
        return ledger if ledger.trials else None  # where nothing has run, a mended sweep may use the folder

    def write_ledger(self, ledger: SweepState) -> None:
        write_json(self.ledger_file, dataclasses.asdict(ledger))

    def write_result(
        self, trials: list[Trial], best: Trial | None, metric: str, mlflow_run_id: str | None
    ) -> SweepResult:
        results = [
            TrialResult(
                id=trial.id,
                config=trial.config,
                score=trial.score,
                steps=trial.steps,
                status=trial.status,
                metrics=trial.metrics,
                folder=self.trial(trial.id).root.path.removeprefix(f"{self.root.path}/"),
                error=trial.error,
                history=[(step, config) for step, config in trial.history],
            )
            for trial in trials
        ]
        result = SweepResult(str(self), metric, results, results[best.id] if best else None, mlflow_run_id)
        stored = {key: value for key, value in dataclasses.asdict(result).items() if key != "folder"}
        write_json(self.result_file, {"format": FORMAT, **stored})
        return result

    def copy_run(self, donor: int, clone: int) -> None:
        """Give a trial another's checkpoints, rows and previews in place of its own. It is safe to do again."""
        source, target = self.trial(donor), self.trial(clone)
        for stale in (target.checkpoints.folder, target.previews, target.details, target.recipe_file):
            stale.remove()
        target.result_file.remove()
        files = [source.metrics_file, *source.previews.children(), *source.details.children()]
        for step in source.checkpoints.steps():
            checkpoint = Checkpoint.open(source.checkpoints.path_of(step))
            files += [checkpoint.folder / name for name in (*checkpoint.checksums, MANIFEST)]
        for file in files:
            (target.root / file.path.removeprefix(f"{source.root.path}/")).write(file.read())
