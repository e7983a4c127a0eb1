"""The size, batch, length and learning rate that `init` chooses for the data that it found."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain import registry
from raytrain.data.samples import Dataset
from raytrain.runs.init_inputs import FoundInput, FoundTask

_ENCODER = "resnet18.a1_in1k"
_FEWEST_STEPS, _MAX_STEPS, _SIDE_UNIT = 300, 30_000, 16
_PATCHES_IN_A_PHOTO = 800


def task_settings(kind: str, dataset: Dataset, frame: Sequence[int]) -> dict[str, Any]:
    """The keys of a task that has an input to itself. `frame` is the usual height and width of its files, if known."""
    start, keys = registry.task_spec_class(kind).starter, dict[str, Any]()
    if start.pixels and frame:
        shrink = min(1, math.sqrt(start.pixels / math.prod(frame)))
        keys["size"] = [max(2, round(shrink * side / _SIDE_UNIT)) * _SIDE_UNIT for side in frame]
    most = _rows(kind, dataset)
    if kind == "embedding":  # some identities are held out
        most = 2 * int(0.8 * len(dataset.train["label"].unique()))
    return keys | start.keys | {"batch": min(start.batch, 2 ** int(math.log2(max(4, most))))}


def shared_input_settings(tasks: Mapping[str, FoundTask], shared: FoundInput) -> dict[str, Any]:
    lead = tasks[shared.tasks[0]]
    return {"size": lead.keys["size"], "batch": shared.image_sets * lead.keys["batch"]}


def settings_beside_others(kind: str) -> dict[str, Any]:
    """What a task takes in a recipe with several."""
    weight = registry.task_spec_class(kind).starter.weight
    return {"weight": weight} if weight != 1 else {}


def run_settings(tasks: Mapping[str, FoundTask], inputs: Sequence[FoundInput]) -> dict[str, Any]:
    """The recipe's top-level keys."""
    steps = max(
        round(_samples_to_see(tasks[name]) // tasks[found.tasks[0]].keys["batch"], -2)
        for found in inputs
        for name in found.tasks
    )
    lr = statistics.geometric_mean(registry.task_spec_class(task.keys["type"]).starter.lr for task in tasks.values())
    return {
        "steps": min(max(steps, _FEWEST_STEPS), _MAX_STEPS),
        "encoder": _ENCODER,
        "optimizer": {"lr": float(f"{lr:.1g}"), "clip": 5},
    }


def _samples_to_see(task: FoundTask) -> int:
    train, kind = task.dataset.train, task.keys["type"]
    has_captions = kind == "captioning" and "label" in train.column_names
    samples = sum(map(len, train["captions"].to_pylist())) if has_captions else _rows(kind, task.dataset)
    return int(registry.task_spec_class(kind).starter.epochs * samples)


def _rows(kind: str, dataset: Dataset) -> int:
    """A survey of photos has not looked for their keypoints."""
    is_survey = kind == "local_features" and "keypoint" not in dataset.train.column_names
    return len(dataset.train) * (_PATCHES_IN_A_PHOTO if is_survey else 1)
