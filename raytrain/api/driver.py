"""One attempt at a run: claim the folder, get workers, follow them, and write the result."""

import contextlib
import functools
import uuid
from collections.abc import Callable

from raytrain.api.signals import Signals
from raytrain.cluster import resources, session
from raytrain.cluster.worker import own_device, train_here
from raytrain.engine import preparing
from raytrain.engine.job import Job
from raytrain.engine.model import Model
from raytrain.errors import Stopped
from raytrain.plan.sharding import refuse_unshared
from raytrain.recipe.schema import Recipe
from raytrain.tracking import records
from raytrain.tracking.display import Display, duration
from raytrain.tracking.journal import direct
from raytrain.tracking.locking import locked
from raytrain.tracking.mlflow_sync import RunMirror, following
from raytrain.tracking.report import write_report
from raytrain.tracking.run_folder import Result, RunFolder


class Driver:
    def __init__(self, recipe: Recipe, run: RunFolder, address: str | None, display: Display) -> None:
        self.recipe, self.run, self.display = recipe, run, display
        self.address = session.cluster_address(address)
        self.owner = uuid.uuid4().hex
        self.signals = Signals()

    def train(self) -> Result:
        run, say = self.run, self.display.say
        with self.signals.caught(), contextlib.ExitStack() as stack:
            request = self._request_before_ray()
            run.refuse_foreign_files()
            if claimed := run.exists():  # a new folder is made only once the recipe has passed its checks
                stack.enter_context(locked(run.place))
            checkpoint = run.checkpoints.latest(say) if claimed else None
            data = preparing.prepare_data(self.recipe, say)
            job, model = preparing.prepare_job(self.recipe, data, say, resuming=checkpoint is not None)
            preparing.refuse_unfit(job, model, request.workers if request else self.recipe.cluster.workers or 1)
            if not claimed:
                stack.enter_context(locked(run.place))
            records.claim(run, job, checkpoint)

            finished = checkpoint is not None and checkpoint.state.is_finished(job.steps, job.recipe.validation)
            work = None if finished else self._get_workers(job, model, request, stack)
            mirror = RunMirror(run)
            with following(mirror, run.place, job.recipe, say):
                if work:
                    self._follow(work, job, checkpoint.state.step if checkpoint else 0)
                checkpoint = run.checkpoints.latest(verify=False)
                assert checkpoint is not None
                finished = checkpoint.state.is_finished(job.steps, job.recipe.validation)
                mirror.status = "FINISHED" if finished else "KILLED"
            write_report(run, job.recipe)
            if not finished:
                say(f"Stopped and saved at step {checkpoint.state.step}. Continue with: raytrain resume {run}")
                raise Stopped(self.signals.received or 15)
            result = records.conclude(run, job.steps, checkpoint)
        self._summarise(result)
        return result

    def _request_before_ray(self) -> resources.Request | None:
        """What can be known of the workers without a cluster: all of it, if the cluster will be a private one."""
        spec = self.recipe.cluster
        if spec.workers == 0:
            own_device(spec.gpus_per_worker)
        private = spec.workers != 0 and not (self.address or session.is_connected())
        request = resources.private_request(spec) if private else None
        refuse_unshared(self.recipe, request.workers if request else spec.workers or 1)
        return request

    def _get_workers(
        self, job: Job, model: Model, request: resources.Request | None, stack: contextlib.ExitStack
    ) -> Callable[[], None]:
        run, workers = self.run, job.recipe.cluster.workers
        for name, each in job.data.items():
            classes = f", {len(each.task.classes)} classes" if each.task.classes else ""
            self.display.say(f"{name}: {len(each.train):,} training and {len(each.val):,} validation samples{classes}")
        preparing.fill_caches(job.data)
        if workers == 0:
            return functools.partial(train_here, job, run, self.owner)
        stack.enter_context(
            session.logged_session(self.address, resources.private_cpus(request) if request else 0, run.ray_log)
        )
        if request is None:
            request = resources.shared_request(job.recipe.cluster)
            preparing.refuse_unfit(job, model, request.workers)
        self.display.say(
            f"Workers: {request.workers}, on {'GPU' if request.gpus else 'CPU'}. Ray's output: {run.ray_log}"
        )
        from raytrain.cluster.torch_trainer import train_on_ray

        return functools.partial(train_on_ray, job, run, self.owner, request, self.display.say)

    def _follow(self, work: Callable[[], None], job: Job, first_step: int) -> None:
        def request_stop() -> None:
            self.display.say("Stopping after this step. Signal again to stop at once.")
            direct(self.run, self.owner, stop=True)

        self.display.say(f"Resuming {self.run} from step {first_step}" if first_step else f"Training in {self.run}")
        self.run.result_file.remove()
        direct(self.run, self.owner)
        with self.signals.caught(request_stop), self.display.progress(self.run, list(job.data), first_step, job.steps):
            work()

    def _summarise(self, result: Result) -> None:
        ending = "Stopped early, without improvement," if result.stopped_early else "Finished"
        skipped = f" {result.skipped_steps} non-finite steps were skipped." if result.skipped_steps else ""
        self.display.say(f"\n{ending} at step {result.step} after {duration(result.seconds)}.{skipped}\n")
        best = self.run.checkpoints.best()
        self.display.metrics(result.metrics, best.state.metrics if best else {}, result.best_step)
        self.display.say(f"\nWeights:  {self.run.place / result.weights}")
        self.display.next_commands(self.run, result.step)
