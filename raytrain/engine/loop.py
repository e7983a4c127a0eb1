"""The training loop. Every worker runs it, and so does a process without Ray."""

import copy
import dataclasses
import time
from collections.abc import Mapping
from typing import Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from raytrain.data.reader import Source
from raytrain.engine.checkpoints import TRAINING, WEIGHTS, Checkpoint, Snapshot, Tensors
from raytrain.engine.features import compute_features
from raytrain.engine.job import Job
from raytrain.engine.machine import chosen_precision
from raytrain.engine.meters import Meters
from raytrain.engine.model import CPU, Model
from raytrain.engine.state import State
from raytrain.engine.step import Step
from raytrain.engine.streams import Stream
from raytrain.engine.team import Team
from raytrain.engine.validation import Validator
from raytrain.errors import TrainingError
from raytrain.plan.selection import Selection

_STEPS_BETWEEN_STREAK_CHECKS = 10  # reading the count waits for the device
_STEPS_PLANNED_AHEAD = 100_000


class Journal(Protocol):
    """Where the leader records the run. Writes happen in order, off the training thread."""

    stop_requested: bool

    def rewind(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, and forget whatever was recorded after it."""

    def log(self, row: Mapping[str, float], previews: Mapping[str, Image.Image]) -> None: ...

    def save(self, snapshot: Snapshot) -> None: ...

    def flush(self) -> None:
        """Wait for the writes so far, and raise their errors."""


class Trainer:
    def __init__(self, job: Job, team: Team, source: Source, journal: Journal | None) -> None:
        """Only the leader has a journal."""
        self.job, self.team, self.journal = job, team, journal
        checkpoint = team.from_leader(journal.rewind() if journal else None)
        self.state = checkpoint.state if checkpoint else State()
        self.streams = self._open_streams(source)  # first, so that data is read while the model is built
        self.precision = team.from_leader(chosen_precision(job.recipe.precision, team.device))
        self.model = Model(job.recipe, job.tasks, team.device, self.precision)
        self.meters = Meters(team.device, self.state.meters)
        self.step = Step(job, self.model, team, self.streams, self.meters)
        self.validator = Validator({name: each.val for name, each in job.data.items()}, self.model, source)
        parts = {name: each.train_eval for name, each in job.data.items() if each.train_eval}
        self.train_validator = Validator(parts, self.model, source, "train_eval")
        self._recipe_text = job.recipe.as_yaml()
        self._restore(checkpoint)
        for name in job.reusing_features if not self.is_finished else ():
            self.step.inputs[name].features = compute_features(job, name, self.model, team, source)
        self._saved_at, self._stopping = time.monotonic(), False

    @property
    def is_finished(self) -> bool:
        return self.state.is_finished(self.job.steps, self.job.recipe.validation)

    def can_go_on(self, until: int | None) -> bool:
        return not (self.is_finished or self._stopping or (until and self.state.step >= until))

    def run(self, until: int | None = None, pause_at_validation: bool = False) -> None:
        """Train until the end, the step `until`, or the journal's request to stop. Each of these is saved."""
        state, every, pace = self.state, self.job.recipe.every, _Pace(self.streams)
        origin = time.monotonic() - state.seconds
        while self.can_go_on(until):
            for task in self.step(state.step):
                state.updates[task] = state.updates.get(task, 0) + 1
                pace.samples += self.job.recipe.tasks[task].batch
            state.step += 1

            overdue = bool(every.checkpoint_seconds and time.monotonic() - self._saved_at >= every.checkpoint_seconds)
            self._stopping, overdue = self.team.any(bool(self.journal and self.journal.stop_requested), overdue)
            validating = self._is_due(None if self.job.recipe.validation.watcher else every.validation)
            saving = self._stopping or overdue or state.step == until or self._is_due(every.checkpoint)
            if validating or saving or self._is_due(_STEPS_BETWEEN_STREAK_CHECKS):
                self._refuse_streak()
            if validating or self._is_due(every.log):
                row = self._training_figures() | pace.figures()
                figures, previews = self._validate() if validating else ({}, {})
                if self.journal:
                    seconds = round(time.monotonic() - origin, 3)
                    self.journal.log({"step": state.step, "seconds": seconds, **row, **figures}, previews)
                pace.restart()
            state.seconds = time.monotonic() - origin
            if saving or self.is_finished or state.best_step == state.step:
                self._saved_at = time.monotonic()
                if self.journal:
                    self.journal.save(self._snapshot())
            if validating and pause_at_validation:
                break
        if self.journal:
            self.journal.flush()

    def close(self) -> None:
        for stream in self.streams.values():
            stream.feed.close()

    def _is_due(self, cadence: int | str | None) -> bool:
        return self.state.step == self.job.steps or bool(cadence and self.state.step % int(cadence) == 0)

    def _refuse_streak(self) -> None:
        limit, updates = self.job.recipe.optimizer.max_skipped, self.state.updates
        # A run shorter than the limit must not end well if a task never trained at all.
        ending = self.state.step == self.job.steps
        limits = {task: min(limit, count) if ending else limit for task, count in updates.items()}
        self.meters.refuse_streak(limits, self.state.step)

    def _training_figures(self) -> dict[str, float]:
        updates = {f"train/{task}/updates": count for task, count in self.state.updates.items()}
        means = self.meters.pop_means()
        smoothed = self.state.smooth({name: mean for name, mean in means.items() if name.endswith("/loss")})
        return means | smoothed | updates | self.step.optimizer.rates(self.state.step - 1)

    def _validate(self) -> tuple[dict[str, float], dict[str, Image.Image]]:
        with self.step.average.applied():
            scores = self.validator(self.team)
            on_train = self.train_validator(self.team, drawing=False).metrics if self.train_validator.splits else {}
        smoothed = self.state.record(scores.metrics, self.job.recipe.validation)
        return scores.metrics | smoothed | on_train | scores.speeds, scores.previews

    def _open_streams(self, source: Source) -> dict[str, Stream]:
        job, state = self.job, self.state
        ahead = np.arange(state.step, min(job.steps, state.step + _STEPS_PLANNED_AHEAD))
        selected = Selection(job.recipe).table(ahead).sum(0).tolist()
        datas = job.data | {
            name: dataclasses.replace(each, train=each.train.without(each.task.image_columns))
            for name, each in job.data.items()
            if name in job.reusing_features
        }
        return {
            name: Stream(name, data, job.recipe.seed, self.team, source, state.positions.get(name, 0), steps)
            for (name, data), steps in zip(datas.items(), selected, strict=True)
        }

    def _training_tensors(self) -> Tensors:
        """What a resume needs beside the delivered weights."""
        groups = {"optimizer": self.step.optimizer.state(), "live": self.model.weights() if self.job.recipe.ema else {}}
        groups |= {"balance": self.step.balancer.state()}
        groups |= {f"mining.{task}": miner.state() for task, miner in self.step.miners.items()}
        return {f"{group}.{name}": value for group, named in groups.items() for name, value in named.items()}

    def _snapshot(self) -> Snapshot:
        self.state.positions = {name: stream.position for name, stream in self.streams.items()}
        self.state.meters = self.meters.read()
        with self.step.average.applied():
            weights = _copied(self.model.weights())
        tasks = {name: {**each.task.memory(), "fingerprint": each.fingerprint} for name, each in self.job.data.items()}
        about = {
            "recipe": self._recipe_text,
            "tasks": tasks,
            "workers": self.team.size,
            "device": self.team.device.type,
            "precision": self.precision,
        }
        return Snapshot(
            copy.deepcopy(self.state), about, {WEIGHTS: weights, TRAINING: _copied(self._training_tensors())}
        )

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        weights = checkpoint.tensors(WEIGHTS) if checkpoint else self.job.first_weights
        if not weights:
            raise TrainingError("every checkpoint was lost since this run was resumed; the same command starts it over")
        _fill(self.model.weights(), weights)
        if self.job.recipe.ema:
            with self.step.average.applied():
                _fill(self.model.weights(), weights)
        if checkpoint:
            saved, own = checkpoint.tensors(TRAINING), self._training_tensors()
            # A run that moves onto a float16 device has no loss scale yet.
            _fill({name: own[name] for name in own.keys() & saved.keys()}, saved)


class _Pace:
    """The speed of the steps since the last row, without validation."""

    def __init__(self, streams: Mapping[str, Stream]) -> None:
        self.feeds = [stream.feed for stream in streams.values()]
        self.restart()

    def restart(self) -> None:
        self.started, self.samples = time.perf_counter(), 0
        for feed in self.feeds:
            feed.waited = 0.0

    def figures(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.started
        waited = sum(feed.waited for feed in self.feeds)
        return {"speed/samples_per_second": self.samples / seconds, "speed/data_wait": waited / seconds}


def _copied(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: value.detach().to(CPU, copy=True) for name, value in tensors.items()}


def _fill(targets: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(source[name])
