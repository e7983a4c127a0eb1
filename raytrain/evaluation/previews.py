"""What a validation shows beside its figures: a preview, its worst samples, and which classes it confuses."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from raytrain.tasks.base import Look, Tally, Task

_WORST_LISTED, _LOOKED_AT, _MOST_CLASSES = 18, 200, 20


@dataclass(frozen=True)
class View:
    preview: Image.Image | None
    worst: Image.Image | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """As JSON: the `worst` samples' names and errors, and the `confusion` among some `classes`."""


def view_of(task: Task, tally: Tally, look: Look) -> View:
    view = View(task.preview(tally, look), details=_confusion(task, tally))
    if (errors := task.errors(tally)) is None:
        return view
    errors = errors.double().nan_to_num(torch.finfo(torch.float32).max, neginf=-torch.inf)
    worst: dict[str, int] = {}  # each file once, though a video has several clips
    for sample in errors.argsort(descending=True, stable=True)[: int(errors.isfinite().sum())][:_LOOKED_AT].tolist():
        worst.setdefault(tally.split.name_of(sample), sample)
    ranked = tally.worst_first = list(worst.values())[:_WORST_LISTED]
    listed = [[name, errors[sample].item()] for name, sample in zip(worst, ranked, strict=False)]
    return dataclasses.replace(
        view, worst=task.preview(tally, look) if ranked else None, details=view.details | {"worst": listed}
    )


def _confusion(task: Task, tally: Tally) -> dict[str, Any]:
    """Of many classes, those in the most mistakes."""
    if (found := task.confusion(tally)) is None:
        return {}
    names, counts = found
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diag()
    kept = mistakes.argsort(descending=True, stable=True)[:_MOST_CLASSES].sort().values
    return {"classes": [names[each] for each in kept.tolist()], "confusion": counts[kept][:, kept].tolist()}
