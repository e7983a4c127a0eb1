"""A Tune actor that trains segments of a sweep, one after another. Each of its steps reports one validation."""

import contextlib
import traceback
from collections.abc import Generator
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from raytrain.background import in_background
from raytrain.cluster.reach import unseen
from raytrain.cluster.resources import Request
from raytrain.cluster.worker import local_device, opened_trainer
from raytrain.data.prefetcher import read_here
from raytrain.data.samples import Dataset
from raytrain.distributed.context import DistributedContext
from raytrain.engine import preflight
from raytrain.engine.job import Job
from raytrain.errors import InputError, TrainingError
from raytrain.folders.control import Control
from raytrain.folders.metrics_file import MetricsTail
from raytrain.folders.run import RunFolder
from raytrain.folders.sweep import SweepFolder
from raytrain.recipe.loading import load_recipe
from raytrain.runs import records
from raytrain.runs.preparing import prepare
from raytrain.sweeps.objective import Scorer
from raytrain.sweeps.population import Segment
from raytrain.tracking.report import write_report

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class TrialContext:
    """What all trials have in common. It holds none of the user's classes, which `load_recipe` makes importable."""

    recipe: dict[str, Any]
    folder: SweepFolder
    scorer: Scorer
    request: Request


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any], context: TrialContext) -> None:
        self.context = context
        self.datasets: dict[str, Dataset] = {}
        self.reports = self._reports(Segment(**config["segment"]))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.reports = self._reports(Segment(**new_config["segment"]))
        return True

    def step(self) -> dict[str, Any]:
        try:
            return next(self.reports)
        except (InputError, TrainingError) as error:
            return {"done": True, "status": "failed", "error": str(error)}
        except Exception:  # Tune would try a bug again, as it does a lost actor
            return {"done": True, "status": "failed", "error": traceback.format_exc()}

    def cleanup(self) -> None:
        self.reports.close()

    def _reports(self, segment: Segment) -> Generator[dict[str, Any], None, None]:
        context, run = self.context, self.context.folder.trial(segment.trial)
        if not context.folder.ledger_file.is_file():  # this node joined after the driver had asked them all
            raise unseen(context.folder.root, ray.util.get_node_ip_address())
        job = self._prepared(segment, run)
        tail = MetricsTail(run.metrics_file)
        metrics: dict[str, float] = {}
        work = self._train_here if context.request.most == 1 else self._train_on_workers
        with contextlib.closing(work(job, run, segment.until)) as pauses:
            for _ in pauses:
                for row in tail.new_rows():
                    metrics = {name: value for name, value in metrics.items() if name.startswith("train/")} | row
                    if not any(name.startswith("val/") for name in row):
                        continue
                    step, score = row["step"], context.scorer(metrics)
                    # Tune flattens nested dictionaries, and leaves lists alone.
                    report = {"step": step, "metrics": list(metrics.items()), "is_last": step == job.steps}
                    yield report if score is None else report | {"signed_score": context.scorer.sign * score}
        last = run.checkpoints.latest(verify=False)
        if last and last.state.is_finished(job.steps, job.recipe.validation):
            write_report(run, job.recipe)
            records.conclude(run, job.steps, last)
            yield {"done": True, "status": "finished"}
        else:
            yield {"done": True, "status": "pending" if last and last.state.step == segment.until else "interrupted"}

    def _prepared(self, segment: Segment, run: RunFolder) -> Job:
        recipe = load_recipe(self.context.recipe, segment.overrides)
        checkpoint = run.to_resume()
        job, model = prepare(recipe, print, self.datasets, checkpoint)
        preflight.refuse_unfit(job, model, self.context.request.most)
        records.claim(run, job, checkpoint)
        return job

    def _train_here(self, job: Job, run: RunFolder, until: int | None) -> Generator[None, None, None]:
        """Pauses after each validation. Starting a TorchTrainer, or Ray Data, would cost more than a short trial."""
        request = self.context.request
        dist = DistributedContext(local_device(request.gpus))
        with opened_trainer(job, run, Control(run).new_attempt(), dist, read_here, request.threads) as trainer:
            yield
            while trainer.can_go_on(until):
                trainer.run(until, pause_at_validation=True)
                yield

    def _train_on_workers(self, job: Job, run: RunFolder, until: int | None) -> Generator[None, None, None]:
        """Trains on while Tune decides, and stops its workers itself, so that none is left behind."""
        from raytrain.cluster.supervisor import Supervisor

        control = Control(run)
        training = in_background(Supervisor(job, run, control, self.context.request, print, until).train)
        try:
            while futures.wait([training], run.root.poll_seconds(_POLL_SECONDS)).not_done:
                yield
            yield
            training.result()
        finally:
            if not training.done():
                control.stop()
                futures.wait([training])
