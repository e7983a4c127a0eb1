"""Which way each metric is better, and how much of a difference in it is noise."""

import math
from collections.abc import Mapping

from raytrain.errors import InputError, suggest
from raytrain.formats.merged import part_names
from raytrain.tasks.base import Direction, Task

SCORE = "val/score"
_STANDARD_ERRORS = 2
_USUALLY_RISING = ("accuracy", "auc", "dice", "f1", "iou", "map", "miou", "precision", "psnr", "r2", "recall", "ssim")


def direction_of(task: Task, metric: str) -> Direction | None:
    if metric in task.directions:
        return task.directions[metric]
    return "max" if metric in _USUALLY_RISING else "min" if metric.endswith(("loss", "error", "fpr95")) else None


def headlines(tasks: Mapping[str, Task]) -> dict[str, str]:
    return {name: f"val/{name}/{task.metric_names[0]}" for name, task in tasks.items() if task.metric_names}


def directions(tasks: Mapping[str, Task]) -> dict[str, Direction | None]:
    """Of every validated metric. None where neither way is better, or the task does not say."""
    of_tasks = {
        f"val/{name}/{prefix}{metric}": direction_of(task, metric)
        for name, task in tasks.items()
        for prefix in ("", *(f"{part}/" for part in part_names(task.spec.data)))
        for metric in task.metric_names
    }
    return {SCORE: "max", **of_tasks}


def deciding_direction(metric: str, mode: Direction | None, tasks: Mapping[str, Task]) -> Direction:
    """Of the metric that chooses the checkpoint. `mode` is the recipe's word on it."""
    known = directions(tasks)
    if metric not in known:
        raise InputError(f"validation.metric: no task logs '{metric}'; {suggest(metric, known)}")
    if (direction := mode or known[metric]) is None:
        raise InputError(
            f"validation.metric: its task does not say which way '{metric}' is better; set validation.mode"
        )
    return direction


def refuse_undirected_headlines(tasks: Mapping[str, Task]) -> None:
    for name, task in tasks.items():
        if task.metric_names and not direction_of(task, headline := task.metric_names[0]):
            raise InputError(
                f"tasks.{name}: {type(task).__name__} does not say which way its first metric is better. "
                f'Give the class `directions = {{"{headline}": "min"}}`, or "max"'
            )


def noise_of(metric: str, metrics: Mapping[str, float], tasks: Mapping[str, Task]) -> float:
    """By how much one validation may beat another by chance, given how few samples it has."""
    parts = [part for part in (headlines(tasks).values() if metric == SCORE else [metric]) if part in metrics]
    errors = [_standard_error(part, metrics, tasks) for part in parts]
    return _STANDARD_ERRORS * math.hypot(*errors) / max(1, len(errors))


def _standard_error(metric: str, metrics: Mapping[str, float], tasks: Mapping[str, Task]) -> float:
    _, task, name = metric.split("/", 2)
    scope, (part, _, rest) = f"val/{task}", name.partition("/")
    if rest and part in part_names(tasks[task].spec.data):
        scope, name = f"{scope}/{part}", rest
    value, count = metrics[metric], max(1, metrics.get(f"{scope}/queries") or metrics[f"{scope}/samples"])
    if direction_of(tasks[task], name) == "max" and 0 <= value <= 1:
        # As a share of successes, which bounds any mean of values from 0 to 1 (Agresti and Coull, 1998).
        share = (value * count + 2) / (count + 4)
        return math.sqrt(share * (1 - share) / (count + 4))
    return abs(value) / math.sqrt(count)  # samples' losses and errors spread about as widely as their mean
