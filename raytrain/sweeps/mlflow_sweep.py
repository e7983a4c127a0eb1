"""A sweep in MLflow: one parent run, with a child per trial."""

import time

from raytrain.folders.sweep import ENDED, SweepFolder, SweepState, Trial
from raytrain.recipe.fields import flatten
from raytrain.recipe.sweep import Sweep
from raytrain.tracking.mlflow_store import Store
from raytrain.tracking.mlflow_sync import RunCopier, linked_run

_FINAL_STATUS = {"finished": "FINISHED", "failed": "FAILED"}  # any other trial was stopped: KILLED


class SweepMirror:
    def __init__(self, folder: SweepFolder, ledger: SweepState, sweep: Sweep) -> None:
        self.folder, self.ledger, self.sweep = folder, ledger, sweep
        self.status = "FAILED"
        """What the parent ends as."""
        self.best: Trial | None = None

    def connect(self, store: Store) -> None:
        self._store = store
        self._parent = linked_run(store, self.folder.root, self.ledger.id, self.folder.root.name)
        searched = flatten(self.sweep.model_dump(include={"space", "metric", "search", "scheduler"}, exclude_none=True))
        self._parent.describe(searched, {"trials": self.sweep.trial_count})
        self._parent.set_status("RUNNING")
        self._children: dict[int, RunCopier] = {}
        self._sent: dict[int, object] = {}

    def send(self) -> None:
        self._send_trials(ending=False)

    def finish(self) -> None:
        self._send_trials(ending=True)
        if self.best and self.status == "FINISHED":
            best = self._children[self.best.id]
            self._parent.log([("best_score", self.best.score or 0, time.time(), len(self.ledger.trials))])
            self._parent.describe({}, {"best_trial": self.best.id, "best_run_id": best.remote.id})
            for file in (self.folder.best_file, self.folder.report_file):
                self._parent.upload(file)
        self._parent.set_status(self.status)
        if self.best and self.status == "FINISHED":  # last, so that a refused upload leaves nothing RUNNING
            self._children[self.best.id].send_checkpoints()

    def _send_trials(self, ending: bool) -> None:
        for trial in list(self.ledger.trials):
            status = trial.status  # read first: the folder is then at least as new as it
            if trial.awaits_copy or (status in ENDED and self._sent.get(trial.id) == (status, trial.steps)):
                continue
            child = self._child(trial)
            child.send()
            # Under PBT the parameters are the trial's first values, and these metrics its course.
            course = [(f"config/{key}", value, step) for step, config in trial.history for key, value in config.items()]
            points = [("score", score, step) for step, score in trial.scores] + (course if trial.donors else [])
            child.remote.log((name, value, time.time(), step) for name, value, step in points)
            child.remote.describe(trial.config, {"trial.status": status, "trial.error": trial.error or ""})
            child.remote.set_status(_FINAL_STATUS.get(status, "KILLED") if ending or status in ENDED else "RUNNING")
            self._sent[trial.id] = status, trial.steps

    def _child(self, trial: Trial) -> RunCopier:
        if trial.id not in self._children:
            run, key = self.folder.trial(trial.id), f"{self.ledger.id}-{trial.id}"
            remote = linked_run(self._store, run.root, key, f"trial {trial.id}", self._parent.id)
            self._children[trial.id] = RunCopier(run, remote)
        return self._children[trial.id]
