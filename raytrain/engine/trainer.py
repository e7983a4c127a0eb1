"""The training loop. Every worker runs it, and so does a process without Ray."""

import copy
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from raytrain.checkpoint.staging import Staging
from raytrain.checkpoint.store import TRAINING, WEIGHTS, Checkpoint, Snapshot, Tensors
from raytrain.checkpoint.train_state import State
from raytrain.data.reader import Source
from raytrain.devices import chosen_precision, common_precision, compiles
from raytrain.distributed.context import DistributedContext
from raytrain.engine.feature_cache import compute_features
from raytrain.engine.gpu_cache import resident_tasks, uploaded_whole
from raytrain.engine.job import Job
from raytrain.engine.meters import Meters
from raytrain.engine.profiler import PhaseTimer, Tracer
from raytrain.engine.step import Step
from raytrain.engine.streams import Stream
from raytrain.errors import InputError, TrainingError, some
from raytrain.evaluation.evaluator import Validator
from raytrain.evaluation.metrics import noise_of
from raytrain.evaluation.previews import View
from raytrain.models.multitask import Model
from raytrain.plan.selection import Selection

_STEPS_BETWEEN_STREAK_CHECKS = 10  # reading the count waits for the device
_STEPS_PLANNED_AHEAD = 100_000
_OF_LOSS_SCALING = ("optimizer.loss_scale", "optimizer.steps_at_scale")


class Journal(Protocol):
    """Where the leader records the run. Writes happen in order, off the training thread."""

    stop_requested: bool

    def rewind(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, and forget whatever was recorded after it."""

    def log(self, row: Mapping[str, float], views: Mapping[str, View], is_peak: bool) -> None: ...

    def save(self, take: Callable[[], Snapshot]) -> None:
        """`take` is called once the checkpoint before has been written."""

    def keep_trace(self, content: bytes) -> None: ...

    def flush(self) -> None:
        """Wait for the writes so far, and raise their errors."""


class Trainer:
    def __init__(self, job: Job, dist: DistributedContext, source: Source, journal: Journal | None) -> None:
        """Only the leader has a journal."""
        self.job, self.dist, self.journal = job, dist, journal
        checkpoint = dist.broadcast_object(journal.rewind() if journal else None)
        self.state = checkpoint.state if checkpoint else State()
        ahead = self._batches_ahead()
        resident = resident_tasks(job, dist, ahead)
        self.streams = self._open_streams(source, ahead, resident)  # first, so that they read while the model is built
        self.precision = common_precision(dist.united([chosen_precision(job.recipe.precision, dist.device)]))
        self.model = Model(job.recipe, job.tasks, dist.device, self.precision)
        if compiles(job.recipe, job.steps, dist.device):
            self.model.compile_encoder()
        self.meters = Meters(dist.device, self.state.meters)
        self.step = Step(job, self.model, dist, self.streams, self.meters)
        self.validator = Validator({name: each.val for name, each in job.data.items()}, self.model, source)
        parts = {name: each.train_eval for name, each in job.data.items() if each.train_eval}
        self.train_validator = Validator(parts, self.model, source, "train_eval")
        self._recipe_text, self._staging = job.recipe.as_yaml(), Staging()
        self._restore(checkpoint)
        for name in job.reusing_features if not self.is_finished else ():
            self.step.inputs[name].features = compute_features(job, name, self.model, dist, source)
        for name in resident:
            self.step.inputs[name].pixels = uploaded_whole(job.data[name].train, source, dist.device)
        self._tracer = (
            Tracer(self.state.step, job.steps, journal.keep_trace) if journal and job.recipe.profile else None
        )
        self._saved_at, self._stopping = time.monotonic(), False

    @property
    def is_finished(self) -> bool:
        return self.state.is_finished(self.job.steps, self.job.recipe.validation)

    def can_go_on(self, until: int | None) -> bool:
        return not (self.is_finished or self._stopping or (until and self.state.step >= until))

    def run(self, until: int | None = None, pause_at_validation: bool = False) -> None:
        """Train until the end, the step `until`, or the journal's request to stop. Each of these is saved."""
        state, every, pace = self.state, self.job.recipe.every, _Pace(self.streams, self.step.clock)
        origin = time.monotonic() - state.seconds
        while self.can_go_on(until):
            self._take_step(pace)

            overdue = bool(every.checkpoint_seconds and time.monotonic() - self._saved_at >= every.checkpoint_seconds)
            self._stopping, overdue = self.dist.any(bool(self.journal and self.journal.stop_requested), overdue)
            validating = self._is_due(None if self.job.recipe.validation.watcher else every.validation)
            saving = self._stopping or overdue or state.step == until or self._is_due(every.checkpoint)
            if validating or saving or self._is_due(_STEPS_BETWEEN_STREAK_CHECKS):
                self._refuse_streak()
            if validating or self._is_due(every.log):
                row = self._training_figures() | pace.figures()
                figures, views = self._validate() if validating else ({}, {})
                if self.journal:
                    seconds = round(time.monotonic() - origin, 3)
                    self.journal.log(
                        {"step": state.step, "seconds": seconds, **row, **figures}, views, state.peak_step == state.step
                    )
                pace.restart()
            state.seconds = time.monotonic() - origin
            if saving or self.is_finished or state.peak_step == state.step:
                self.save()
            if validating and pause_at_validation:
                break
        if self.journal:
            self.journal.flush()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self.journal:
            self.journal.save(self._snapshot)

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()
        for stream in self.streams.values():
            stream.feed.close()

    def _take_step(self, pace: "_Pace") -> None:
        state = self.state
        if self._tracer:
            self._tracer.before(state.step)
        for task in self.step(state.step):
            state.updates[task] = state.updates.get(task, 0) + 1
            pace.samples += self.job.recipe.tasks[task].batch
        if self._tracer:
            self._tracer.after(state.step)
        state.step += 1
        pace.steps += 1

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

    def _validate(self) -> tuple[dict[str, float], dict[str, View]]:
        with self.step.average.applied():
            scores = self.validator(self.dist)
            on_train = self.train_validator(self.dist, drawing=False).metrics if self.train_validator.splits else {}
        spec = self.job.recipe.validation
        smoothed = self.state.record(scores.metrics, spec, noise_of(spec.metric, scores.metrics, self.job.tasks))
        return scores.metrics | smoothed | on_train | scores.speeds, scores.views

    def _batches_ahead(self) -> dict[str, int]:
        steps = np.arange(self.state.step, min(self.job.steps, self.state.step + _STEPS_PLANNED_AHEAD))
        return dict(zip(self.job.data, Selection(self.job.recipe).table(steps).sum(0).tolist(), strict=True))

    def _open_streams(self, source: Source, ahead: Mapping[str, int], resident: list[str]) -> dict[str, Stream]:
        job, streams = self.job, {}
        for name, data in job.data.items():
            if name in resident or name in job.reusing_features:
                unread = data.train.stamps if name in resident else data.task.image_columns
                data = dataclasses.replace(data, train=data.train.without(unread))
            start = self.state.positions.get(name, 0)
            streams[name] = Stream(name, data, job.recipe.seed, self.dist, source, start, ahead[name])
        return streams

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
            weights = self._staging.copied(self.model.weights())
        tasks = {name: each.stored() for name, each in self.job.data.items()}
        about = {
            "recipe": self._recipe_text,
            "tasks": tasks,
            "workers": self.dist.world_size,
            "device": self.dist.device.type,
            "precision": self.precision,
        }
        return Snapshot(
            copy.deepcopy(self.state),
            about,
            {WEIGHTS: weights, TRAINING: self._staging.copied(self._training_tensors())},
        )

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        weights = checkpoint.tensors(WEIGHTS) if checkpoint else self.job.first_weights
        if not weights:
            raise TrainingError("every checkpoint was lost since this run was resumed; the same command starts it over")
        _refuse_unfitting(weights, self.model.weights())
        self.model.fill(weights)
        if self.job.recipe.ema:
            with self.step.average.applied():
                self.model.fill(weights)
        if checkpoint:
            saved, own = checkpoint.tensors(TRAINING), self._training_tensors()
            # A run that moves to float16 has no loss scale yet.
            own = {name: tensor for name, tensor in own.items() if name in saved or name not in _OF_LOSS_SCALING}
            _refuse_unfitting(saved, own)
            for name, tensor in own.items():
                tensor.copy_(saved[name])


def _refuse_unfitting(saved: Tensors, wanted: Tensors) -> None:
    if unfit := [name for name, tensor in wanted.items() if name not in saved or saved[name].shape != tensor.shape]:
        raise InputError(
            f"the checkpoint lacks {some(unfit)}, or has another shape, so it cannot resume exactly. If the model's "
            "code has changed, restore it, or start a new run with warm_start"
        )


class _Pace:
    """The speed of the steps since the last row, without validation."""

    def __init__(self, streams: Mapping[str, Stream], clock: PhaseTimer) -> None:
        self.feeds, self.clock = [stream.feed for stream in streams.values()], clock
        self.restart()

    def restart(self) -> None:
        self.started, self.samples, self.steps = time.perf_counter(), 0, 0
        for feed in self.feeds:
            feed.waited = 0.0

    def figures(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.started
        waited = sum(feed.waited for feed in self.feeds)
        figures = {"speed/samples_per_second": self.samples / seconds, "speed/data_wait": waited / seconds}
        return figures | {"speed/step_ms": 1000 * seconds / self.steps} | self.clock.pop_figures(self.steps)
