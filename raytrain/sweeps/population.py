"""Decides what a sweep runs next, and keeps the ledger. It knows nothing of Ray.

Work is handed out in segments: a whole trial or, under PBT, a trial's steps up to the generation's end. The next
generation starts when all have ended, so who clones whom depends on scores and the seed, and not on timing.
"""

import copy
import json
from dataclasses import dataclass
from typing import Any

from raytrain.errors import InputError
from raytrain.folders.sweep import ENDED, Status, SweepFolder, SweepState, Trial
from raytrain.plan import search
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.schema import TIME_TO_TARGET, Recipe
from raytrain.recipe.sweep import Sweep
from raytrain.sweeps.objective import Scorer


@dataclass(frozen=True)
class Segment:
    trial: int
    overrides: search.Config
    until: int | None


class Population:
    def __init__(self, sweep: Sweep, recipe: Recipe, scorer: Scorer, folder: SweepFolder, ledger: SweepState) -> None:
        self.sweep, self.recipe, self.scorer, self.folder, self.ledger = sweep, recipe, scorer, folder, ledger
        self.trials = ledger.trials
        self.running: set[int] = set()
        self.is_stopping = False
        _refuse_outside_space(sweep, folder, ledger)
        if sweep.scheduler == "pbt":
            ledger.generation_end = ledger.generation_end or self._interval

    @property
    def is_done(self) -> bool:
        all_made = len(self.trials) >= self.sweep.trial_count
        return all_made and all(trial.status in ENDED for trial in self.trials)

    def next_segment(self) -> Segment | None:
        """None when nothing can start before a running segment ends."""
        if self.is_stopping or self.is_done:
            return None
        trial = self._waiting() or self._new_trial()
        if trial is None and not self.running:
            self._next_generation()
            trial = self._waiting()
        if trial is None:
            return None
        self._copy_clones()
        trial.status = "running"
        self.running.add(trial.id)
        self.folder.write_ledger(self.ledger)
        return Segment(trial.id, search.as_schedules(trial.history), self.ledger.generation_end or None)

    def record(self, number: int, step: int, metrics: dict[str, float]) -> None:
        """Take in a validation. A trial that resumes reports its earlier ones again."""
        trial, score = self.trials[number], self.scorer(metrics)
        earlier = [(past_step, past_score) for past_step, past_score in trial.scores if past_step < step]
        trial.scores = earlier if score is None else [*earlier, (step, score)]
        trial.steps = step
        trial.metrics = {name: value for name, value in metrics.items() if name.startswith("val/")}

    def end_segment(self, number: int, status: Status, error: str | None = None) -> None:
        trial = self.trials[number]
        if status == "finished" and not (trial.scores and trial.scores[-1][0] == trial.steps):
            status, error = "failed", f"{self.scorer.description} was not finite at the last validation"
            error = "it did not reach validation.target" if TIME_TO_TARGET in self.scorer.factors else error
        trial.status, trial.error = status, error
        self.running.discard(number)
        self.folder.write_ledger(self.ledger)

    def best(self) -> Trial | None:
        """A trial that was stopped early counts only if none finished."""
        scored = [trial for trial in self.trials if trial.score is not None]
        return max(scored, key=lambda trial: (trial.status == "finished", self._signed_score(trial)), default=None)

    def recipe_of(self, trial: Trial) -> Recipe:
        return load_recipe(self.recipe, search.as_schedules(trial.history))

    @property
    def _interval(self) -> int:
        return int(self.recipe.every.validation or 0)

    def _signed_score(self, trial: Trial) -> Any:
        return None if trial.score is None else self.scorer.sign * trial.score

    def _waiting(self) -> Trial | None:
        for trial in self.trials:
            ended_generation = trial.status == "pending" and trial.steps >= self.ledger.generation_end > 0
            if not (trial.status in ENDED or trial.id in self.running or ended_generation):
                return trial
        return None

    def _new_trial(self) -> Trial | None:
        sweep, seed, number = self.sweep, self.recipe.seed, len(self.trials)
        if number >= sweep.trial_count:
            return None
        if sweep.search == "optuna":
            ended = [trial for trial in self.trials if trial.status in ("finished", "stopped") and trial.scores]
            scored = [(trial.config, self._signed_score(trial)) for trial in ended]
            config = search.optuna_config(sweep.space, seed, number, sweep.trial_count, scored)
        else:
            config = search.random_config(sweep.space, seed, number)
        self.trials.append(Trial(number, [(0, config)]))
        return self.trials[-1]

    def _next_generation(self) -> None:
        step, seed = self.ledger.generation_end, self.recipe.seed
        signed_scores = {trial.id: self._signed_score(trial) for trial in self.trials}
        for number, donor_number in search.clone_pairs(signed_scores, seed, step).items():
            donor = self.trials[donor_number]
            clone = self.trials[number] = copy.deepcopy(donor)
            clone.id, clone.awaits_copy = number, True
            clone.history.append((step, search.mutated(self.sweep.space, donor.config, seed, step, number)))
            clone.donors.append((step, donor_number))
        self.ledger.generation_end += self._interval
        self.folder.write_ledger(self.ledger)  # before any folder changes, so that a kill cannot change the outcome

    def _copy_clones(self) -> None:
        for trial in self.trials:
            if trial.awaits_copy:
                self.folder.copy_run(trial.donors[-1][1], trial.id)
                trial.awaits_copy = False


def _refuse_outside_space(sweep: Sweep, folder: SweepFolder, ledger: SweepState) -> None:
    """Stored values become overrides, which may name code to import, and the folder may be someone else's."""
    options = json.loads(json.dumps({key: span.options or [] for key, span in sweep.space.items()}))
    for config in (config for trial in ledger.trials for _, config in trial.history):
        for key, value in config.items():
            if key not in options or not (isinstance(value, int | float) or value in options[key]):
                raise InputError(f"{folder.ledger_file} has {key}={value}, outside this sweep; choose another --out")
