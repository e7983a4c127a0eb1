"""What a validation shows beside its metrics: some samples, the worst ones, and which classes it confuses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from raytrain.tasks.base import Chart, Look, Tally, Task

_WORST_LISTED, _WORST_CONSIDERED, _MAX_CLASSES = 18, 200, 20


@dataclass
class Preview:
    typical: Image.Image | None
    worst: Image.Image | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """As JSON: the `worst` samples' names and errors, the `confusion` among some `classes`, and `charts`."""


def preview_of(task: Task, tally: Tally, look: Look) -> Preview:
    diagnostics, preview = task.Diagnostics(task), Preview(task.preview(tally, look))
    if (confusion := diagnostics.confusion(tally)) is not None:
        preview.details |= _most_confused(*confusion)
    if charts := [_as_json(chart) for chart in diagnostics.charts(tally)]:
        preview.details["charts"] = charts
    if (errors := diagnostics.errors(tally)) is not None:
        errors = errors.double().nan_to_num(torch.finfo(torch.float32).max, neginf=-torch.inf)
        judged = errors.argsort(descending=True, stable=True)[: int(errors.isfinite().sum())]
        by_name: dict[str, int] = {}  # each file once, though a video has several clips
        for sample in judged[:_WORST_CONSIDERED].tolist():
            by_name.setdefault(tally.split.name_of(sample), sample)
        worst = dict(list(by_name.items())[:_WORST_LISTED])
        tally.worst_first = list(worst.values())
        preview.worst = task.preview(tally, look) if worst else None
        preview.details["worst"] = [[name, errors[sample].item()] for name, sample in worst.items()]
    return preview


def _as_json(chart: Chart) -> dict[str, Any]:
    lines = {name: values.round(4).tolist() for name, values in chart.lines.items()}
    return vars(chart) | {"x": chart.x.round(4).tolist(), "lines": lines}


def _most_confused(names: Sequence[str], matrix: Tensor) -> dict[str, Any]:
    """Of many classes, those in the most mistakes."""
    matrix = matrix.to_sparse().coalesce()
    truths, guesses = matrix.indices()
    wrong = matrix.values() * (truths != guesses)
    mistakes = wrong.new_zeros(len(names)).index_add_(0, truths, wrong).index_add_(0, guesses, wrong)
    kept = mistakes.argsort(descending=True, stable=True)[:_MAX_CLASSES].sort().values
    counts = matrix.index_select(0, kept).index_select(1, kept).to_dense()
    return {"classes": [names[index] for index in kept.tolist()], "confusion": counts.tolist()}
