"""Scores stored weights on a split, with the code that validates during training."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from raytrain.data.parts import MergedDataset
from raytrain.data.prefetcher import read_here
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.devices import chosen_precision
from raytrain.errors import InputError
from raytrain.evaluation.evaluator import Evaluator
from raytrain.formats.base import Format
from raytrain.formats.merged import Merged
from raytrain.models.multitask import MultiTaskModel
from raytrain.recipe.schema import Recipe
from raytrain.splits import datasets
from raytrain.splits.holdout import split_together
from raytrain.splits.parts import by_part, table_of
from raytrain.splits.remembered import recalled_sides
from raytrain.tasks.base import Task

_BUILT_IN_SPLITS = ("val", "train", "all")


@dataclass(frozen=True)
class EvalData:
    recipe: Recipe
    tasks: Mapping[str, Task]
    splits: Mapping[str, Split]


def load_eval_data(
    recipe: Recipe,
    tasks: Mapping[str, Task],
    stored: Mapping[str, Mapping[str, Any]],
    overridden: Collection[str],
    split: str,
    say: datasets.Say,
) -> EvalData:
    """`split` is `val`, `train`, `all`, or the name of another folder or list. `stored` is a checkpoint's record of the
    tasks, and those `overridden` may have other data."""
    chosen = {}
    for name, task in tasks.items():
        with datasets.naming(name):
            data = task.spec.data if split in _BUILT_IN_SPLITS else _validating_on(split, task.spec.data)
            dataset = datasets.usable(task, data.read(), recipe.cache_gb, say)
            if split not in _BUILT_IN_SPLITS:
                _refuse_lacking(split, task, dataset)
            if split in ("train", "val"):
                sides = recalled_sides(
                    task, dataset, stored[name], name not in overridden, functools.partial(_say_of, name, say)
                )
                samples = getattr(sides, split)
            elif split == "all":
                samples = _everything(dataset)
            else:  # a run of format 1 is scored as it was
                is_checked = name not in overridden and stored[name].get("splits_together")
                samples = split_together({name: task}, {name: dataset}, say)[name].val if is_checked else dataset.val
            chosen[name] = dataset, table_of(task, dataset, samples, training=False)
    share = datasets.cached_share(
        recipe, [(tasks[name], dataset, len(table)) for name, (dataset, table) in chosen.items()]
    )
    splits = {}
    for name, (dataset, table) in chosen.items():
        with datasets.naming(name):
            splits[name] = datasets.open_split(tasks[name], dataset, table, share, recipe.cache_gb, scored=True)
    return EvalData(recipe, tasks, splits)


def _validating_on(split: str, data: Format) -> Format:
    if isinstance(data, Merged):
        parts = [part.model_copy(update={"data": _validating_on(split, part.data)}) for part in data.parts]
        return data.model_copy(update={"parts": parts})
    if "val" not in type(data).model_fields:
        raise InputError(f"the format {data.format} has only the splits {', '.join(_BUILT_IN_SPLITS)}")
    return data.model_copy(update={"val": split})


def _refuse_lacking(split: str, task: Task, dataset: Dataset) -> None:
    if isinstance(dataset, MergedDataset):
        by_part(task, dataset, lambda _, alone, part: _refuse_lacking(split, alone, part))
    elif not dataset.val:
        raise InputError(f"the data has no split '{split}'")


def _say_of(task: str, say: datasets.Say, message: str) -> None:
    say(f"{task}: {message}")


def _everything(dataset: Dataset) -> pa.Table:
    if isinstance(dataset, MergedDataset):
        return dataset.joined([_everything(dataset.part(index)) for index in range(len(dataset.parts))])
    if dataset.val and dataset.val.schema != dataset.train.schema:
        raise InputError("its splits follow different protocols, so they cannot be scored as one")
    return pa.concat_tables([dataset.train, *([dataset.val] if dataset.val else [])])


def build_evaluator(data: EvalData, device: torch.device) -> Evaluator:
    """Its model has no weights yet. It serves any number of one run's checkpoints."""
    with torch.random.fork_rng([]):
        model = MultiTaskModel(data.recipe, data.tasks).place(device, chosen_precision(data.recipe.precision, device))
    return Evaluator(data.splits, model, read_here)
