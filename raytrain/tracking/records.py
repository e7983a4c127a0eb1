"""A run's first and last entries in its folder."""

from raytrain.engine.checkpoints import WEIGHTS, Checkpoint
from raytrain.engine.job import Job
from raytrain.errors import InputError
from raytrain.recipe.changes import refuse_changes
from raytrain.recipe.loading import load_recipe
from raytrain.tracking.control import Control
from raytrain.tracking.mlflow_sync import LINK, read_link
from raytrain.tracking.run_folder import Identity, Result, RunFolder


def claim(run: RunFolder, job: Job, checkpoint: Checkpoint | None) -> None:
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
    if run.exists() and not same:
        (run.place / LINK).remove()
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
        mlflow_run_id=read_link(run.place).run_id,
        best_step=state.best_step,
        best_weights=weights_at(state.best_step) if state.best_step else None,
        stopped_early=state.step < steps,
        skipped_steps=int(state.meters["skipped"]),
        seconds=round(state.seconds, 3),
    )
    run.write_result(result)
    Control(run).clear()
    return result
