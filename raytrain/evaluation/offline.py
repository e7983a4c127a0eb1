"""Scores stored weights on a split, with the code that validates during training."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from raytrain.checkpoint.store import Tensors
from raytrain.data.prefetcher import read_here
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.devices import chosen_precision, tuned
from raytrain.errors import InputError
from raytrain.evaluation.evaluator import Share, Validator
from raytrain.models.multitask import Model
from raytrain.recipe.schema import Recipe
from raytrain.splits import datasets
from raytrain.splits.holdout import split_together
from raytrain.splits.remembered import recalled_sides
from raytrain.tasks.base import Task

_OWN_SPLITS = ("val", "train", "all")


@dataclass(frozen=True)
class Exam:
    recipe: Recipe
    tasks: Mapping[str, Task]
    splits: Mapping[str, Split]


def prepare_exam(
    recipe: Recipe,
    tasks: Mapping[str, Task],
    stored: Mapping[str, Mapping[str, Any]],
    overridden: Collection[str],
    split: str,
    say: datasets.Say,
) -> Exam:
    """`split` is `val`, `train`, `all`, or the name of another folder or list. `stored` is a checkpoint's record of the
    tasks, and those `overridden` may have other data."""
    chosen = {}
    for name, task in tasks.items():
        with datasets.naming(name):
            data = task.spec.data
            if split not in _OWN_SPLITS and "val" not in type(data).model_fields:
                raise InputError(f"the format {data.format} has only the splits {', '.join(_OWN_SPLITS)}")
            found = data.read() if split in _OWN_SPLITS else data.model_copy(update={"val": split}).read()
            found = datasets.usable(task, found, recipe.cache_gb, say)
            if split not in _OWN_SPLITS and not found.val:
                raise InputError(f"the data has no split '{split}'")
            if split in ("train", "val"):
                sides = recalled_sides(
                    task, found, stored[name], name not in overridden, functools.partial(_of, name, say)
                )
                samples = getattr(sides, split)
            elif split == "all":
                samples = _everything(found)
            else:  # a run of format 1 is scored as it was
                is_checked = name not in overridden and stored[name].get("splits_together")
                samples = split_together({name: task}, {name: found}, say)[name].val if is_checked else found.val
            chosen[name] = found, task.table(found, samples, training=False)
    share = datasets.cached_share(recipe, [(tasks[name], found, len(table)) for name, (found, table) in chosen.items()])
    splits = {}
    for name, (found, table) in chosen.items():
        with datasets.naming(name):
            splits[name] = datasets.open_split(tasks[name], found, table, share, recipe.cache_gb, scored=True)
    return Exam(recipe, tasks, splits)


def _of(task: str, say: datasets.Say, message: str) -> None:
    say(f"{task}: {message}")


def _everything(dataset: Dataset) -> pa.Table:
    if dataset.val and dataset.val.schema != dataset.train.schema:
        raise InputError("its splits follow different protocols, so they cannot be scored as one")
    return pa.concat_tables([dataset.train, *([dataset.val] if dataset.val else [])])


class Examiner:
    """Holds the model between checkpoints. Each worker has one."""

    def __init__(self, exam: Exam, device: torch.device, threads: int | None = None) -> None:
        self.device, self.threads = device, threads
        with torch.random.fork_rng([]):
            self.model = Model(exam.recipe, exam.tasks, device, chosen_precision(exam.recipe.precision, device))
        self.validator = Validator(exam.splits, self.model, read_here)

    def share(self, weights: Tensors | None, rank: int, workers: int) -> dict[str, Share]:
        """With no `weights`, the model keeps those that it has."""
        if weights:
            self.model.fill(weights)
        with tuned(self.device, self.threads):
            return self.validator.share(rank, workers)
