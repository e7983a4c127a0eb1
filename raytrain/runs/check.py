"""`check`: finds a recipe's mistakes and what it will cost, without starting Ray or writing a run."""

import dataclasses
import io
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytrain.errors import some
from raytrain.formats.names import refusing_undecodable_names
from raytrain.plan.sharding import sharing_counts, usable_counts
from raytrain.recipe.loading import Overrides, Source, load_recipe, load_stages
from raytrain.recipe.schema import Recipe
from raytrain.runs.label_counts import LabelCounts, label_counts
from raytrain.runs.train import with_workers
from raytrain.serving.outputs import OutputFolder
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display, duration

if TYPE_CHECKING:
    from PIL import Image

    from raytrain.data.samples import Dataset
    from raytrain.engine.dry_run import Estimate

_MAX_CLASSES_SHOWN, _SAMPLES_DRAWN = 20, 12


@dataclass(frozen=True)
class TaskCheck:
    train_samples: int
    val_samples: int
    classes: list[str]
    counts: dict[str, dict[str, int]]
    """For `train` and `val`: the samples of each class or, in detection, its objects."""
    leaks: list[str]
    """The files, identities and recordings that validation shares with training."""
    unscored: int
    """How many of those are files, which are left out of the scores."""
    batch: "Image.Image | None"
    """Augmented samples with their labels."""


@dataclass(frozen=True)
class Check:
    recipe: Recipe
    """With every default filled in."""
    steps: int
    parameters: int
    """Those that are trained."""
    tasks: dict[str, TaskCheck]
    inputs: dict[str, dict[tuple[str, ...], LabelCounts]]
    """Of the training images of each shared input, for each of its tasks and pairs of them."""
    estimate: "Estimate"


@refusing_undecodable_names()
def check(
    recipe: Source | Recipe,
    overrides: Overrides = (),
    *,
    workers: int | str | None = None,
    out: Location | None = None,
    quiet: bool = False,
) -> Check:
    """Read every file of a recipe and try its step. Raises `InputError` for a mistake. Pictures go to `out`."""
    overrides, display = with_workers(overrides, workers), Display(quiet)
    loaded = load_recipe(recipe, overrides)
    stages = load_stages(recipe, overrides) or {"": loaded}
    outputs = OutputFolder(StoragePath.parse(out), "check") if out else None
    known: dict[str, Dataset] = {}
    for index, (name, stage) in enumerate(stages.items()):
        if name:
            display.say(f"\nStage {name}")
        report = _check(stage, display, known, is_later_stage=index > 0)
        _show(report, display)
        for task, checked in report.tasks.items():
            if outputs and checked.batch:
                file = _write_picture(outputs, "-".join(filter(None, [loaded.name, name, task])), checked.batch)
                display.say(f"An augmented batch of {task}: {file}")
    return report


def _check(recipe: Recipe, display: Display, known: "dict[str, Dataset]", is_later_stage: bool) -> Check:
    from raytrain.cluster.worker import local_device
    from raytrain.engine import dry_run, preflight
    from raytrain.runs.preparing import prepare
    from raytrain.splits import datasets
    from raytrain.tasks.sketching import sketch

    job, model = prepare(recipe, display.say, known, has_weights=is_later_stage)
    recipe, data = job.recipe, job.data
    workers = usable_counts(recipe, *recipe.cluster.worker_range())[-1]
    preflight.refuse_unfit(job, model, workers)
    datasets.fill_caches(data, everything=True)
    tasks, batches = {}, dry_run.first_batches(job, model, _SAMPLES_DRAWN)
    for name, task_data in data.items():
        task, leaks = task_data.task, task_data.leaks
        count_classes = task.Diagnostics(task).class_counts
        tasks[name] = TaskCheck(
            train_samples=task_data.sample_counts[0],
            val_samples=task_data.sample_counts[1],
            classes=list(task.classes),
            counts={"train": count_classes(task_data.train), "val": count_classes(task_data.val)},
            leaks=[*leaks.files, *leaks.groups],
            unscored=len(leaks.files),
            batch=sketch(task, batches[name], model.backbone) if len(batches[name]["row"]) else None,
        )
    parameters = sum(parameter.numel() for parameter in model.trainable_parameters(model.parts).values())
    device = local_device(recipe.cluster.gpus_per_worker and None)  # the recipe may be meant for another machine
    return Check(
        job.recipe, job.steps, parameters, tasks, label_counts(job), dry_run.estimate(job, model, workers, device)
    )


def _write_picture(outputs: OutputFolder, stem: str, picture: "Image.Image") -> StoragePath:
    """Under a numbered name if the user has a file of the plain one."""
    names = (f"{stem}-{number}.png" if number > 1 else f"{stem}.png" for number in itertools.count(1))
    name = next(name for name in names if not outputs.foreign([name]))
    picture.save(content := io.BytesIO(), "PNG")
    outputs.write({name: content.getvalue()})
    outputs.merge_records()
    return outputs.root / name


def _show(report: Check, display: Display) -> None:
    recipe, estimate, rows = report.recipe, report.estimate, []
    for name, checked in report.tasks.items():
        spec = recipe.tasks[name]
        counts = checked.train_samples, checked.val_samples, len(checked.classes)
        rows.append([name, spec.type, *counts, "{}x{}".format(*spec.size), spec.batch])
    display.table(["task", "type", "train", "val", "classes", "size", "batch"], rows)
    for name, by_tasks in report.inputs.items():
        display.say("")
        rows = [[" + ".join(tasks), *dataclasses.astuple(row)] for tasks, row in by_tasks.items()]
        display.table([f"{name}: training images", "labelled", "of those, as empty", "not labelled"], rows)
    for name, checked in report.tasks.items():
        _show_classes(name, checked, display)
    model = f"{recipe.encoder.model} and its heads have {report.parameters:,} parameters to train"
    display.say(f"\n{report.steps:,} steps; {model}.")
    where, memory = "GPU" if estimate.device == "cuda" else "CPU", f"{estimate.memory / 2**30:.1f} GB"
    if estimate.seconds is None:
        display.say(f"A step needs over {memory}, too much to try on this {where}. micro_batch lowers that.")
    else:
        display.say(f"On this {where}: about {duration(estimate.seconds)} for the steps, and {memory} per worker.")
    display.say(f"Worker counts that can share the batches: {some(sharing_counts(recipe), 12)}.")
    for name, checked in report.tasks.items():
        outcomes = {
            "these are not scored": checked.leaks[: checked.unscored],
            "scores will be too high": checked.leaks[checked.unscored :],
        }
        for outcome, leaks in outcomes.items():
            if leaks:
                listed = some(leaks, 10, "\n  ")
                display.warn(f"{name}: {outcome}, since training also has these {len(leaks)}:\n  {listed}")
    if not any(checked.leaks for checked in report.tasks.values()):
        display.say("No mistakes found: every file is readable, and nothing leaks into validation.")


def _show_classes(task: str, report: TaskCheck, display: Display) -> None:
    train, val = report.counts["train"], report.counts["val"]
    rows: list[list[object]] = [[name, count, val.get(name, "-")] for name, count in train.items()]
    if len(rows) > _MAX_CLASSES_SHOWN:
        rows.sort(key=lambda row: -train[str(row[0])])
        rows[3:-3] = [[f"and {len(rows) - 6:,} more", "", ""]]
    if rows:
        display.say("")
        display.table([f"{task}: class", "train", "val"], rows)
