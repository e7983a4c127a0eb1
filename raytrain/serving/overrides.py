"""Refuses the overrides that a command would ignore, since most recipe keys concern training alone."""

from collections.abc import Collection
from typing import Literal

from raytrain.errors import InputError
from raytrain.recipe.fields import flatten, without_part_index
from raytrain.recipe.loading import Overrides, parse_overrides
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import TaskSpec

Use = Literal["eval", "predict", "graph", "safetensors"]
"""`predict` stands for `load` too. The last two are exports: a graph is ONNX or pt2."""

_WORKER_KEYS = ("cluster.gpus_per_worker", "cluster.cpus_per_worker")
# The other types write their predictions as the dataset's format has its labels.
_ONE_FILE_FORMAT = ("attributes", "classification", "embedding", "local_features", "video")
# A task's keys, by type. Those that are in none of these tables shape the network, or are the user's own.
_TRAINING_KEYS = {
    "*": "batch micro_batch weight augment mining optimizer train_eval resolution",
    "attributes": "columns mirror_negates balance dropout",
    "captioning": "clips gap dropout label_smoothing rare longest missing_vectors word_vectors word_width",
    "classification": "balanced dropout",
    "detection": "crop balance",
    "embedding": "per_identity false_alarms softmax triplet magnet scale label_smoothing",
    "lanes": "crop dropout",
    "local_features": "finetune loss margin anchor_swap",
    "segmentation": "crop scale_down loss divide_by loss_stride dice tversky tversky_miss",
    "video": "clips dropout",
}
_SCORING_KEYS = {
    "*": "data",
    "attributes": "tag_separator",
    "captioning": "replace short",
    "classification": "label_smoothing positive",
    "detection": (
        "headline fastbox.focus fastbox.biggest_box fastbox.weights fastbox.dont_care fastbox.rezoom_positive"
    ),
    "embedding": "galleries rerank",
    "lanes": "background_weight existence_weight iou",
    "local_features": "rotation longest_side equal_counts",
    "segmentation": "class_weights score_at",
    "video": "label_smoothing short",
}
_AROUND_THE_NETWORK_KEYS = {
    "captioning": "stride sampler",
    "detection": "merge merge_iou min_score max_boxes shown_score",
    "lanes": "smoothing threshold points",
    "local_features": "keypoints detector stored_angle",
    "video": "stride sampler gap eval_clips",
}


def refuse_ignored(
    overrides: Overrides, recipe: Recipe, tasks: Collection[str], use: Use, has_workers: bool = False
) -> None:
    """`recipe` has the overrides already. `tasks` are those asked for, or none for all."""
    keys = flatten(dict(parse_overrides(overrides)))
    for key in keys:
        section, name, task_key, *_ = [*key.split(".", 2), "", ""]
        if section == "inputs" and (specs := [spec for spec in recipe.tasks.values() if spec.input == name]):
            reasons = [_why_ignored_in_task(task_key, spec, use, False) for spec in specs]
            reason = reasons[0] if all(reasons) else None
        elif section != "tasks":
            reason = _why_ignored(key, use, has_workers)
        elif name not in recipe.tasks or not task_key:  # a task is removed
            reason = None
        elif tasks and name not in tasks:
            reason = "that task is left out"
        else:
            has_new_format = bool(keys.keys() & {f"tasks.{name}.data", f"tasks.{name}.data.format"})
            reason = _why_ignored_in_task(without_part_index(task_key), recipe.tasks[name], use, has_new_format)
        if reason:
            raise InputError(f"{key} would have no effect, because {reason}; leave it out")


def _why_ignored(key: str, use: Use, has_workers: bool) -> str | None:
    if key == "precision":
        return None if use in ("eval", "predict") else "an export is always float32"
    if key == "cache_gb":
        return None if use == "eval" else "only training and eval keep a cache"
    if key in _WORKER_KEYS:
        return None if has_workers else "no Ray workers are used"
    if key == "python_path" or (_is_among(key, ["encoder"]) and key != "encoder.pretrained"):
        return None
    return "only training uses it"


def _why_ignored_in_task(key: str, spec: TaskSpec, use: Use, has_new_format: bool) -> str | None:
    def is_in(table: dict[str, str]) -> bool:
        return _is_among(key, f"{table.get('*', '')} {table.get(spec.type, '')}".split())

    if is_in(_TRAINING_KEYS):
        return "only training uses it"
    if is_in(_AROUND_THE_NETWORK_KEYS) and use == "graph":
        return "the file holds the network alone, without what comes before and after it"
    if use == "safetensors":  # it carries the recipe to the other commands
        return "an export names no folder" if key == "data.root" and not has_new_format else None
    chooses_files = has_new_format and _is_among(key, ["data"]) and spec.type not in _ONE_FILE_FORMAT
    locates_ids = key in ("data.root", "data.images") and spec.data.format in ("coco", "coco_captions")
    if use == "predict" and (chooses_files or locates_ids):
        return None
    return "only training and eval use it" if is_in(_SCORING_KEYS) and use != "eval" else None


def _is_among(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
