"""`check`: finds a recipe's mistakes without training, starting Ray or writing a run."""

from dataclasses import dataclass

from raytrain.api.training import with_workers
from raytrain.errors import some
from raytrain.plan.sharding import sharing_counts, usable_counts
from raytrain.recipe.loading import Overrides, Source, load_recipe, load_stages
from raytrain.recipe.schema import Recipe
from raytrain.tracking.display import Display


@dataclass(frozen=True)
class TaskCheck:
    train_samples: int
    val_samples: int
    classes: list[str]


@dataclass(frozen=True)
class Check:
    recipe: Recipe
    """With every default filled in."""
    steps: int
    parameters: int
    """Those that are trained."""
    tasks: dict[str, TaskCheck]


def check(
    recipe: Source | Recipe, overrides: Overrides = (), *, workers: int | str | None = None, quiet: bool = False
) -> Check:
    """Read every file of a recipe and run each task's forward pass. Raises `InputError` for a mistake."""
    loaded, display = load_recipe(recipe, with_workers(overrides, workers)), Display(quiet)
    found: list[Check] = []
    for name, stage in load_stages(recipe, with_workers(overrides, workers)).items():
        display.say(f"\nStage {name}")
        found.append(_check(stage, display, is_later_stage=bool(found)))
    return found[-1] if found else _check(loaded, display, is_later_stage=False)


def _check(loaded: Recipe, display: Display, is_later_stage: bool) -> Check:
    from raytrain.engine import datasets, preparing

    data = datasets.prepare_data(loaded, display.say)
    job, model = preparing.prepare_job(loaded, data, display.say, resuming=is_later_stage)
    preparing.refuse_unfit(job, model, usable_counts(loaded, *loaded.cluster.worker_range())[-1])
    datasets.fill_caches(data, everything=True)
    tasks = {
        name: TaskCheck(each.pass_length, each.val.sample_count, list(each.task.classes)) for name, each in data.items()
    }
    parameters = sum(each.numel() for part in model.trainable.values() for each in part.values())
    rows = [
        [
            name,
            spec.type,
            tasks[name].train_samples,
            tasks[name].val_samples,
            len(tasks[name].classes),
            "{}x{}".format(*spec.size),
            spec.batch,
        ]
        for name, spec in loaded.tasks.items()
    ]
    display.table(["task", "type", "train", "val", "classes", "size", "batch"], rows)
    display.say(f"\n{job.steps:,} steps; {loaded.encoder.model} and its heads have {parameters:,} parameters to train.")
    display.say(f"Worker counts that can share the batches: {some(sharing_counts(loaded), 12)}.\nNo mistakes found.")
    return Check(job.recipe, job.steps, parameters, tasks)
