"""The training loop. Every rank runs it, and so does a process without Ray."""

import copy
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from raytrain.checkpoint.staging import Staging
from raytrain.checkpoint.stateful import StateMismatch
from raytrain.checkpoint.store import TRAINING, WEIGHTS, Checkpoint, Snapshot
from raytrain.checkpoint.train_state import TrainState
from raytrain.data.reader import Source
from raytrain.devices import chosen_precision, common_precision, compiles
from raytrain.distributed.context import DistributedContext
from raytrain.engine import feature_cache, gpu_cache
from raytrain.engine.job import Job
from raytrain.engine.profiler import Throughput, Tracer
from raytrain.engine.step import TrainStep
from raytrain.engine.streams import SampleStream
from raytrain.errors import InputError, TrainingError, some
from raytrain.evaluation.evaluator import Evaluator
from raytrain.evaluation.metrics import noise_of
from raytrain.evaluation.previews import Preview
from raytrain.models.multitask import MultiTaskModel
from raytrain.plan.selection import Selection
from raytrain.recipe.schema import TIME_TO_TARGET

_STEPS_BETWEEN_DIVERGENCE_CHECKS = 10  # each is a host sync
_STEPS_PLANNED_AHEAD = 100_000


class Writer(Protocol):
    """Where rank 0 records the run. Writes happen in order, off the training thread."""

    stop_requested: bool

    def rewind(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, and forget whatever was recorded after it."""

    def log(self, row: Mapping[str, float], previews: Mapping[str, Preview], is_peak: bool) -> None: ...

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """The snapshot is taken once the checkpoint before has been written."""

    def write_trace(self, content: bytes) -> None: ...

    def flush(self) -> None:
        """Wait for the writes so far, and raise their errors."""


class Trainer:
    def __init__(self, job: Job, dist: DistributedContext, source: Source, writer: Writer | None) -> None:
        """Only rank 0 has a writer."""
        self.job, self.dist, self.writer = job, dist, writer
        checkpoint = dist.broadcast_object(writer.rewind() if writer else None)
        self.state = checkpoint.state if checkpoint else TrainState()
        self.streams, on_gpu = self._open_streams(source)  # first, so that they read while the model is built
        self.precision = common_precision(dist.union([chosen_precision(job.recipe.precision, dist.device)]))
        self.model = MultiTaskModel(job.recipe, job.tasks).place(dist.device, self.precision).freeze(job.recipe.freeze)
        if compiles(job.recipe, job.steps, dist.device):
            self.model.compile_encoder()
        self.step = TrainStep(job, self.model, dist, self.streams)
        self.evaluator = Evaluator({name: data.val for name, data in job.data.items()}, self.model, source)
        scored_in_training = {name: data.train_eval for name, data in job.data.items() if data.train_eval}
        self.train_evaluator = Evaluator(scored_in_training, self.model, source, "train_eval")
        self._restore(checkpoint)
        if not self.is_finished:
            self._fill_caches(source, on_gpu)
        self._tracer = Tracer(self.state.step, job.steps, writer.write_trace) if writer and job.recipe.profile else None
        self._recipe_text, self._staging = job.recipe.as_yaml(), Staging()
        self._saved_at, self._stopping = time.monotonic(), False

    @property
    def is_finished(self) -> bool:
        return self.state.is_finished(self.job.steps, self.job.recipe.validation)

    def can_go_on(self, until: int | None) -> bool:
        return not (self.is_finished or self._stopping or (until and self.state.step >= until))

    def run(self, until: int | None = None, pause_at_validation: bool = False) -> None:
        """Train until the end, the step `until`, or the writer's request to stop. Each of these is saved."""
        state, every = self.state, self.job.recipe.every
        throughput = Throughput([stream.prefetcher for stream in self.streams.values()], self.step.timer)
        started = time.monotonic() - state.seconds
        while self.can_go_on(until):
            self._train_step(throughput)

            is_overdue = bool(
                every.checkpoint_seconds and time.monotonic() - self._saved_at >= every.checkpoint_seconds
            )
            self._stopping, is_overdue = self.dist.any(bool(self.writer and self.writer.stop_requested), is_overdue)
            validating = self._is_due(None if self.job.recipe.validation.watcher else every.validation)
            saving = self._stopping or is_overdue or state.step == until or self._is_due(every.checkpoint)
            if validating or saving or self._is_due(_STEPS_BETWEEN_DIVERGENCE_CHECKS):
                self._raise_if_diverged()
            if validating or self._is_due(every.log):
                train_metrics = self._train_metrics() | throughput.metrics()
                val_metrics, previews = self._validate() if validating else ({}, {})
                row = (
                    {"step": state.step, "seconds": round(time.monotonic() - started, 3)} | train_metrics | val_metrics
                )
                if self.job.recipe.validation.reaches_target(val_metrics):
                    row[TIME_TO_TARGET] = row["seconds"]
                if self.writer:
                    self.writer.log(row, previews, state.peak_step == state.step)
                throughput.restart()
            state.seconds = time.monotonic() - started
            if saving or self.is_finished or state.peak_step == state.step:
                self.save()
            if validating and pause_at_validation:
                break
        if self.writer:
            self.writer.flush()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self.writer:
            self.writer.save(self._snapshot)

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()
        for stream in self.streams.values():
            stream.prefetcher.close()

    def _train_step(self, throughput: Throughput) -> None:
        state = self.state
        if self._tracer:
            self._tracer.before(state.step)
        specs = {task: self.job.recipe.tasks[task] for task in self.step(state.step)}
        for task in specs:
            state.updates[task] = state.updates.get(task, 0) + 1
        throughput.samples += sum({spec.input or task: spec.batch for task, spec in specs.items()}.values())
        if self._tracer:
            self._tracer.after(state.step)
        state.step += 1
        throughput.steps += 1

    def _is_due(self, cadence: int | str | None) -> bool:
        return self.state.step == self.job.steps or bool(cadence and self.state.step % int(cadence) == 0)

    def _raise_if_diverged(self) -> None:
        limit, is_last = self.job.recipe.optimizer.max_skipped, self.state.step == self.job.steps
        # A run shorter than the limit must not end well if a task never trained at all.
        limits = {task: min(limit, count) if is_last else limit for task, count in self.state.updates.items()}
        self.step.meters.raise_if_diverged(limits, self.state.step)

    def _train_metrics(self) -> dict[str, float]:
        updates = {f"train/{task}/updates": count for task, count in self.state.updates.items()}
        means = self.step.meters.pop_means()
        smoothed = self.state.smooth({name: mean for name, mean in means.items() if name.endswith("/loss")})
        return means | smoothed | updates | self.step.optimizer.learning_rates(self.state.step - 1)

    def _validate(self) -> tuple[dict[str, float], dict[str, Preview]]:
        with self.step.ema.applied():
            result = self.evaluator(self.dist)
            on_train = self.train_evaluator(self.dist, drawing=False).metrics if self.train_evaluator.splits else {}
        spec = self.job.recipe.validation
        smoothed = self.state.record(result.metrics, spec, noise_of(spec.metric, result.metrics, self.job.tasks))
        return result.metrics | smoothed | on_train | result.speeds, result.previews

    def _open_streams(self, source: Source) -> tuple[dict[str, SampleStream], list[str]]:
        """Also returns the inputs whose pixels stay on the GPU. Streams do not read what a cache holds."""
        job, streams = self.job, {}
        steps = np.arange(self.state.step, min(job.steps, self.state.step + _STEPS_PLANNED_AHEAD))
        selection, by_input = Selection(job.recipe), job.recipe.tasks_by_input()
        batches_ahead = {name: int(selection.selects_any(tasks, steps).sum()) for name, tasks in by_input.items()}
        on_gpu = gpu_cache.inputs_that_fit(job, self.dist, batches_ahead)
        for name, data in job.inputs.items():
            start = self.state.positions.get(name, 0)
            if name in on_gpu or name in job.caching_features:
                cached = data.train.stamps if name in on_gpu else data.input.image_columns
                data = dataclasses.replace(data, train=data.train.without(cached))
            streams[name] = SampleStream(name, data, job.recipe.seed, self.dist, source, start, batches_ahead[name])
        return streams, on_gpu

    def _fill_caches(self, source: Source, on_gpu: list[str]) -> None:
        job, transforms = self.job, self.step.transforms
        for name in job.caching_features:
            task = next(iter(transforms[name].tasks))
            transforms[name].cached_features = feature_cache.compute(
                job.inputs[name], task, self.model, self.dist, source
            )
        for name in on_gpu:
            transforms[name].cached_columns = gpu_cache.upload_split(job.inputs[name].train, source, self.dist.device)

    def _snapshot(self) -> Snapshot:
        self.state.positions = {name: stream.position for name, stream in self.streams.items()}
        self.state.meters = self.step.meters.state_dict()
        about = {
            "recipe": self._recipe_text,
            "tasks": {name: data.stored() for name, data in self.job.data.items()},
            "workers": self.dist.world_size,
            "device": self.dist.device.type,
            "precision": self.precision,
        }
        files = {WEIGHTS: self.step.ema.state_dict(), TRAINING: self.step.state_dict()}
        return Snapshot(copy.deepcopy(self.state), about, {name: self._staging.copied(files[name]) for name in files})

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        weights = checkpoint.tensors(WEIGHTS) if checkpoint else self.job.initial_weights
        if not weights:
            raise TrainingError("every checkpoint was lost since this run was resumed; the same command starts it over")
        self.step.meters.load_state_dict(self.state.meters)
        try:
            self.model.load_state_dict(weights)
            self.step.ema.load_state_dict(weights)
            if checkpoint:
                self.step.load_state_dict(checkpoint.tensors(TRAINING))
        except StateMismatch as error:
            raise InputError(
                f"the checkpoint lacks {some(error.names)}, or has another shape, so it cannot resume exactly. If the "
                "model's code has changed, restore it, or start a new run with warm_start"
            ) from None
