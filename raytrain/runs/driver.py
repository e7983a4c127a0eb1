"""One attempt at a run: claim the folder, get workers, follow them, and write the result."""

import contextlib
import functools
from collections.abc import Callable

from raytrain.cluster import nodes, resources, session
from raytrain.cluster.worker import local_device, train_here
from raytrain.data.samples import Dataset
from raytrain.engine import preflight
from raytrain.engine.job import Job
from raytrain.errors import Stopped
from raytrain.folders.control import Control
from raytrain.folders.lock import locked
from raytrain.folders.metrics_file import read_rows
from raytrain.folders.run import Result, RunFolder
from raytrain.host import quick_imports
from raytrain.models.multitask import MultiTaskModel
from raytrain.models.passes import describe_encoder_passes
from raytrain.object_store import best_effort
from raytrain.plan.sharding import usable_counts
from raytrain.recipe.changes import continuing
from raytrain.recipe.fields import flatten
from raytrain.recipe.schema import TIME_TO_TARGET, Recipe
from raytrain.runs import records
from raytrain.runs.preparing import prepare
from raytrain.signals import Signals
from raytrain.splits import datasets
from raytrain.tracking.display import Display, duration
from raytrain.tracking.mlflow_sync import RunMirror, following
from raytrain.tracking.profile import Profile
from raytrain.tracking.report import write_report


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
            self._refuse_impossible_workers()
            run.refuse_foreign_files()
            if claimed := run.exists():  # a new folder is made only once the recipe has passed its checks
                stack.enter_context(locked(run.root))
            checkpoint = run.to_resume(say) if claimed else None
            if run.has_progress():
                self.recipe = continuing(self.recipe, flatten(run.recipe_keys()))
            job, model = prepare(self.recipe, say, self.known, checkpoint)
            self.recipe = job.recipe
            defaults = preflight.harmless_counts(job, model)
            request = resources.private_request(job.recipe, defaults=defaults) if self._is_private else None
            preflight.refuse_unfit(job, model, request.most if request else self._counts()[-1])
            if not claimed:
                stack.enter_context(locked(run.root))
            records.claim(run, job, checkpoint)

            finished = checkpoint is not None and checkpoint.state.is_finished(job.steps, job.recipe.validation)
            work = None if finished else self._get_workers(job, model, request, defaults, stack)
            mirror = RunMirror(run)
            with following(mirror, run.root, job.recipe, say):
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

    @property
    def _is_private(self) -> bool:
        return self.recipe.cluster.workers != 0 and not (self.address or session.is_connected())

    def _refuse_impossible_workers(self) -> None:
        """As far as that can be known without the data or a cluster."""
        if self.recipe.cluster.workers == 0:
            local_device(self.recipe.cluster.gpus_per_worker)
        if self._is_private:
            resources.private_request(self.recipe)
        self._counts()

    def _counts(self) -> list[int]:
        return usable_counts(self.recipe, *self.recipe.cluster.worker_range())

    def _get_workers(
        self,
        job: Job,
        model: MultiTaskModel,
        request: resources.Request | None,
        defaults: list[int],
        stack: contextlib.ExitStack,
    ) -> Callable[[], None]:
        run, workers = self.run, job.recipe.cluster.workers
        for name, data in job.data.items():
            classes = f", {len(data.task.classes)} classes" if data.task.classes else ""
            counts = "{:,} training and {:,} validation samples".format(*data.sample_counts)
            self.display.say(f"{name}: {counts}{classes}")
        for name, tasks in job.recipe.tasks_by_input().items():
            if len(tasks) > 1:
                self.display.say(f"{name}: {job.inputs[name].epoch_length:,} training images for {', '.join(tasks)}")
        if passes := describe_encoder_passes(job.tasks, model.state_dict()):
            self.display.say(passes)
        if request or workers == 0:
            datasets.fill_caches(job.data)
        if workers == 0:
            return functools.partial(train_here, job, run, self.control)
        stack.enter_context(session.logged_session(self.address, request.private_cpus if request else 0, run.ray_log))
        if request is None:
            request = resources.shared_request(job.recipe, self.display.say, defaults=defaults)
            if request.most != self._counts()[-1]:  # the count that was tried before Ray could be asked
                preflight.refuse_unfit(job, model, request.most)
            if len(nodes.live_nodes()) == 1:  # with several nodes, each fills its own cache as it reads
                datasets.fill_caches(job.data)
        if workers is None and request.gpus:
            self._explain_idle_gpus(request)
        self.display.say(f"Ray's output: {run.ray_log}")
        with quick_imports():
            from raytrain.cluster.supervisor import Supervisor

        return Supervisor(job, run, self.control, request, self.display.say).train

    def _explain_idle_gpus(self, request: resources.Request) -> None:
        if (slots := nodes.capacity(nodes.live_nodes(), request.worker)) > request.most:
            self.display.say(
                f"The GPUs hold {slots} workers, but more than {request.most} could not share the batches, or would "
                "leave batch norm too few samples. Raise batch, or give --workers."
            )

    def _follow(self, work: Callable[[], None], job: Job, first_step: int, mirror: RunMirror) -> None:
        def request_stop() -> None:
            mirror.is_stopping = True
            self.control.stopping.set()
            self.display.say("Stopping after this step. Signal again to stop at once.")
            self.control.stop()

        self.display.say(f"Resuming {self.run} from step {first_step}" if first_step else f"Training in {self.run}")
        self.run.result_file.remove()
        self.control.clear()
        with self.signals.caught(request_stop), self.display.progress(self.run, list(job.data), first_step, job.steps):
            try:
                work()
            except Exception:
                with best_effort():
                    self.control.clear()  # a watcher sees by this that training has ended
                raise

    def _summarise(self, result: Result) -> None:
        ending = "Stopped early, without improvement," if result.stopped_early else "Finished"
        rows = read_rows(self.run.metrics_file)
        ending = "Reached the target" if rows and TIME_TO_TARGET in rows[-1] else ending
        skipped = f" {result.skipped_steps} non-finite steps were skipped." if result.skipped_steps else ""
        self.display.say(f"\n{ending} at step {result.step} after {duration(result.seconds)}.{skipped}\n")
        self.display.metrics(result.metrics, result.best_metrics, result.best_step)
        profile = Profile.of(rows) if self.recipe.profile else None
        if profile and profile.milliseconds:
            self.display.say("")
            self.display.table(*profile.table())
            self.display.say(profile.verdict(self.recipe))
            self.display.say(f"Trace, for Perfetto or chrome://tracing: {self.run.trace_file}")
        if result.best_step not in (None, result.step):
            metric = self.recipe.validation.metric
            self.display.say(f"\nStep {result.best_step} is delivered: its {metric} beats the last by more than noise.")
        self.display.say(f"\nWeights:  {self.run.root / (result.best_weights or result.weights)}")
        self.display.next_commands(self.run, result.step)
