"""One attempt at a run: claim the folder, get workers, follow them, and write the result."""

import contextlib
import functools
import uuid
from collections.abc import Callable

from raytrain.api import preparing
from raytrain.api.signals import Signals
from raytrain.cluster import resources, session
from raytrain.cluster.chatter import diverted
from raytrain.cluster.worker import own_device, train_here
from raytrain.engine.checkpoints import WEIGHTS, Checkpoint
from raytrain.engine.job import Job
from raytrain.engine.model import Model
from raytrain.errors import InputError, Stopped
from raytrain.plan.sharding import refuse_unshared
from raytrain.recipe.changes import refuse_changes
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.schema import Recipe
from raytrain.tracking.display import Display, duration
from raytrain.tracking.journal import direct
from raytrain.tracking.mlflow_sync import MlflowSync
from raytrain.tracking.report import write_report
from raytrain.tracking.run_folder import Identity, Result, RunFolder, locked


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
            record(run, job, checkpoint)

            finished = checkpoint is not None and checkpoint.state.is_finished(job.steps, job.recipe.validation)
            work = None if finished else self._get_workers(job, model, request, stack)
            sync = MlflowSync(run, job.recipe, say) if job.recipe.tracking.mlflow else None
            with sync.following() if sync else contextlib.nullcontext():
                if work:
                    self._follow(work, job, checkpoint.state.step if checkpoint else 0)
                checkpoint = run.checkpoints.latest(verify=False)
                assert checkpoint is not None
                finished = checkpoint.state.is_finished(job.steps, job.recipe.validation)
                if sync:
                    sync.status = "FINISHED" if finished else "KILLED"
            write_report(run, job.recipe)
            if not finished:
                say(f"Stopped and saved at step {checkpoint.state.step}. Continue with: raytrain resume {run}")
                raise Stopped(self.signals.received or 15)
            result = conclude(run, job.steps, checkpoint)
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
        log = stack.enter_context(open(run.ray_log.path, "a", buffering=1))  # noqa: SIM115
        stack.enter_context(diverted(log))
        stack.enter_context(session.ray_session(self.address, resources.private_cpus(request) if request else 0, log))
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


def record(run: RunFolder, job: Job, checkpoint: Checkpoint | None) -> None:
    """Make the folder this job's, or refuse if it holds another's."""
    # A run that never took a step has nothing to lose, so a mended recipe may use its folder.
    continuing = run.has_progress()
    if continuing:
        refuse_changes(load_recipe(run.recipe_keys()), job.recipe, run)
    if checkpoint and job.steps < checkpoint.state.step:
        raise InputError(f"{run} has done {checkpoint.state.step} steps, more than this recipe's {job.steps}")
    for name, each in job.data.items():
        if checkpoint and checkpoint.about["tasks"][name]["fingerprint"] != each.fingerprint:
            raise InputError(
                f"tasks.{name}.data: samples were added, removed or relabelled since {run} began, so it cannot resume "
                f"exactly. Restore them, or start a new run from its weights with warm_start={run}"
            )
    same = continuing or (run.exists() and job.recipe.as_yaml() == run.recipe_file.read_text())
    identity = run.identity() if same else Identity()
    identity.steps = job.steps
    run.write_identity(identity)
    run.write_recipe(job.recipe)


def conclude(run: RunFolder, steps: int, last: Checkpoint) -> Result:
    def weights_at(step: int) -> str:
        return f"{run.checkpoints.folder.name}/{run.checkpoints.place(step).name}/{WEIGHTS}"

    state = last.state
    result = Result(
        folder=str(run),
        step=state.step,
        metrics=state.metrics,
        weights=weights_at(state.step),
        mlflow_run_id=run.identity().mlflow_run_id,
        best_step=state.best_step,
        best_weights=weights_at(state.best_step) if state.best_step else None,
        stopped_early=state.step < steps,
        skipped_steps=int(state.meters["skipped"]),
        seconds=round(state.seconds, 3),
    )
    run.write_result(result)
    run.control_file.remove()
    return result
