"""One attempt at a run: claim the folder, get workers, follow them, and write the result."""

import contextlib
import functools
from collections.abc import Callable

from raytrain.api.signals import Signals
from raytrain.cluster import nodes, resources, session
from raytrain.cluster.worker import own_device, train_here
from raytrain.data.host import quick_imports
from raytrain.data.samples import Dataset
from raytrain.engine import datasets, preparing
from raytrain.engine.job import Job
from raytrain.engine.model import Model
from raytrain.errors import Stopped
from raytrain.plan.sharding import usable_counts
from raytrain.recipe.schema import Recipe
from raytrain.tracking import records
from raytrain.tracking.control import Control
from raytrain.tracking.display import Display, duration
from raytrain.tracking.locking import locked
from raytrain.tracking.metrics_file import read_rows
from raytrain.tracking.mlflow_sync import RunMirror, following
from raytrain.tracking.profile import Profile
from raytrain.tracking.report import write_report
from raytrain.tracking.run_folder import Result, RunFolder


class Driver:
    def __init__(
        self,
        recipe: Recipe,
        run: RunFolder,
        address: str | None,
        display: Display,
        known: dict[str, Dataset] | None = None,
    ) -> None:
        """`known` are datasets that have been read already."""
        self.recipe, self.run, self.display, self.known = recipe, run, display, known
        self.address = session.cluster_address(address)
        self.control = Control(run)
        self.signals = Signals()

    def train(self) -> Result:
        run, say = self.run, self.display.say
        with self.signals.caught(), contextlib.ExitStack() as stack:
            request = self._request_before_ray()
            run.refuse_foreign_files()
            if claimed := run.exists():  # a new folder is made only once the recipe has passed its checks
                stack.enter_context(locked(run.place))
            checkpoint = run.checkpoints.latest(say) if claimed else None
            data = datasets.prepare_data(self.recipe, say, self.known)
            job, model = preparing.prepare_job(self.recipe, data, say, resuming=checkpoint is not None)
            preparing.refuse_unfit(job, model, request.most if request else self._counts()[-1])
            if not claimed:
                stack.enter_context(locked(run.place))
            records.claim(run, job, checkpoint)

            finished = checkpoint is not None and checkpoint.state.is_finished(job.steps, job.recipe.validation)
            work = None if finished else self._get_workers(job, model, request, stack)
            mirror = RunMirror(run)
            with following(mirror, run.place, job.recipe, say):
                if work:
                    self._follow(work, job, checkpoint.state.step if checkpoint else 0, mirror)
                checkpoint = run.checkpoints.latest(verify=False)
                finished = checkpoint is not None and checkpoint.state.is_finished(job.steps, job.recipe.validation)
                mirror.status = "FINISHED" if finished else "KILLED"
            write_report(run, job.recipe)
            if not (checkpoint and finished):
                self.control.clear()
                step = checkpoint.state.step if checkpoint else 0
                say(f"Stopped and saved at step {step}. Continue with: raytrain resume {run}")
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
        request = resources.private_request(self.recipe) if private else None
        self._counts()
        return request

    def _counts(self) -> list[int]:
        return usable_counts(self.recipe, *self.recipe.cluster.worker_range())

    def _get_workers(
        self, job: Job, model: Model, request: resources.Request | None, stack: contextlib.ExitStack
    ) -> Callable[[], None]:
        run, workers = self.run, job.recipe.cluster.workers
        for name, each in job.data.items():
            classes = f", {len(each.task.classes)} classes" if each.task.classes else ""
            self.display.say(
                f"{name}: {each.pass_length:,} training and {each.val.sample_count:,} validation samples{classes}"
            )
        if request or workers == 0:
            datasets.fill_caches(job.data)
        if workers == 0:
            return functools.partial(train_here, job, run)
        stack.enter_context(session.logged_session(self.address, request.private_cpus if request else 0, run.ray_log))
        if request is None:
            request = resources.shared_request(job.recipe)
            if request.most != self._counts()[-1]:  # the count that was tried before Ray could be asked
                preparing.refuse_unfit(job, model, request.most)
            if len(nodes.largest_cluster()) == 1:  # with several nodes, each fills its own cache as it reads
                datasets.fill_caches(job.data)
        self.display.say(f"Ray's output: {run.ray_log}")
        with quick_imports():
            from raytrain.cluster.supervisor import Supervisor

        return Supervisor(job, run, request, self.display.say).train

    def _follow(self, work: Callable[[], None], job: Job, first_step: int, mirror: RunMirror) -> None:
        def request_stop() -> None:
            self.control.stop()
            mirror.is_stopping = True
            self.display.say("Stopping after this step. Signal again to stop at once.")

        self.display.say(f"Resuming {self.run} from step {first_step}" if first_step else f"Training in {self.run}")
        self.run.result_file.remove()
        self.control.clear()
        with self.signals.caught(request_stop), self.display.progress(self.run, list(job.data), first_step, job.steps):
            try:
                work()
            except Exception:
                with contextlib.suppress(OSError):
                    self.control.clear()  # a watcher sees by this that training has ended
                raise

    def _summarise(self, result: Result) -> None:
        ending = "Stopped early, without improvement," if result.stopped_early else "Finished"
        skipped = f" {result.skipped_steps} non-finite steps were skipped." if result.skipped_steps else ""
        self.display.say(f"\n{ending} at step {result.step} after {duration(result.seconds)}.{skipped}\n")
        best = self.run.checkpoints.best()
        self.display.metrics(result.metrics, best.state.metrics if best else {}, result.best_step)
        profile = Profile.of(read_rows(self.run.metrics_file)) if self.recipe.profile else None
        if profile and profile.milliseconds:
            self.display.say("")
            self.display.table(*profile.table())
            self.display.say(f"{profile.verdict()}\nTrace, for Perfetto or chrome://tracing: {self.run.trace_file}")
        self.display.say(f"\nWeights:  {self.run.place / result.weights}")
        self.display.next_commands(self.run, result.step)
