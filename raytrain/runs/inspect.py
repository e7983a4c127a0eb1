"""`inspect`: what a run folder holds. It imports none of the run's code and loads no tensors."""

from dataclasses import dataclass
from typing import Any

from raytrain.folders.metrics_file import read_rows
from raytrain.folders.run import RunFolder
from raytrain.folders.stages import current_run
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display, duration
from raytrain.tracking.mlflow_sync import read_link


@dataclass(frozen=True)
class Inspection:
    folder: str
    finished: bool
    step: int
    """The last one that was logged or saved."""
    steps: int
    checkpoints: list[int]
    best_step: int | None
    metrics: dict[str, float]
    """The last validation."""
    mlflow_run_id: str | None
    recipe: dict[str, Any]


def inspect(run: Location, *, quiet: bool = False) -> Inspection:
    folder = RunFolder.existing(current_run(StoragePath.parse(run)).uri)
    display = Display(quiet)
    identity, recipe, rows = folder.identity(), folder.recipe_keys(), read_rows(folder.metrics_file)
    last = folder.checkpoints.latest(display.say)
    link = read_link(folder.root)
    newest = folder.checkpoints.latest(verify=False)  # its weights may serve, though it cannot be resumed
    validated = ({name: value for name, value in row.items() if name.startswith("val/")} for row in reversed(rows))
    summary = Inspection(
        folder=str(folder),
        finished=folder.result_file.is_file(),
        step=max(int(rows[-1]["step"]) if rows else 0, last.state.step if last else 0),
        steps=identity.steps,
        checkpoints=folder.checkpoints.steps(),
        best_step=folder.checkpoints.scoreboard.read().best_step or (newest.state.best_step if newest else None),
        metrics=next(filter(None, validated), {}),
        mlflow_run_id=link.run_id,
        recipe=dict(recipe),
    )
    status = "finished" if summary.finished else "not finished"
    spent = duration(rows[-1]["seconds"] if rows else 0)
    display.say(f"{recipe['name']} in {folder}: {status}, step {summary.step} of {summary.steps}, {spent} spent")
    tasks = ", ".join(f"{name} ({task['type']})" for name, task in recipe["tasks"].items())
    display.say(f"Encoder: {recipe['encoder']['model']}\nTasks: {tasks}")
    if last:
        display.say("Trained on {workers} x {device}, in {precision}".format(**last.about))
    saved = [f"{step} (best)" if step == summary.best_step else str(step) for step in summary.checkpoints]
    display.say(f"Checkpoints at steps: {', '.join(saved) or 'none yet'}")
    if link.run_id:
        display.say(f"MLflow: run {link.run_id} in {link.uri}")
    if summary.metrics:
        display.say("")
        display.metrics(summary.metrics, folder.metrics_at(summary.best_step or 0), summary.best_step)
    return summary
