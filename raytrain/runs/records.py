"""A run's first and last entries in its folder."""

from raytrain.checkpoint.store import Checkpoint
from raytrain.engine.job import Job
from raytrain.errors import InputError
from raytrain.folders.control import Control
from raytrain.folders.run import Identity, Result, RunFolder
from raytrain.recipe.changes import refuse_changes
from raytrain.recipe.loading import load_recipe
from raytrain.splits.changes import change_since
from raytrain.tracking.mlflow_sync import LINK, read_link


def claim(run: RunFolder, job: Job, checkpoint: Checkpoint | None) -> None:
    """Make the folder this job's, or refuse if it holds another's."""
    # A run that never took a step has nothing to lose, so a mended recipe may use its folder.
    continuing = run.has_progress()
    if continuing:
        refuse_changes(load_recipe(run.recipe_keys()), job.recipe, run)
    if checkpoint and job.steps < checkpoint.state.step:
        raise InputError(f"{run} has done {checkpoint.state.step} steps, more than this recipe's {job.steps}")
    for name, data in job.data.items():
        if not checkpoint or data.task.spec.data.is_generated:
            continue
        if change := change_since(checkpoint.about["tasks"][name], data.stored()):
            raise InputError(
                f"tasks.{name}.data: {change} since {run} began, so it cannot resume "
                f"exactly. Restore them, or start a new run from its weights with warm_start={run}"
            )
    same = continuing or (run.exists() and job.recipe.as_yaml() == run.recipe_file.read_text())
    if run.exists() and not same:
        (run.root / LINK).remove()
    identity = run.identity() if same else Identity()
    identity.steps = job.steps
    run.write_identity(identity)
    run.write_recipe(job.recipe)


def conclude(run: RunFolder, steps: int, last: Checkpoint) -> Result:
    state = last.state
    best = run.checkpoints.scoreboard.read().best_step or state.best_step
    result = Result(
        folder=str(run),
        step=state.step,
        metrics=state.metrics,
        weights=run.weights_at(state.step),
        mlflow_run_id=read_link(run.root).run_id,
        best_step=best,
        best_weights=run.weights_at(best) if best else None,
        best_metrics=run.metrics_at(best) if best else {},
        stopped_early=state.step < steps,
        skipped_steps=int(state.meters["skipped"]),
        seconds=round(state.seconds, 3),
    )
    run.write_result(result)
    Control(run).clear()
    return result
