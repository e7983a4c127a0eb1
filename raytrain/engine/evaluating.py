"""Scores stored weights on a split, with the code that validates during training."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import torch

from raytrain.data.feed import read_here
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.engine import datasets
from raytrain.engine.checkpoints import Tensors
from raytrain.engine.machine import chosen_precision, tuned
from raytrain.engine.model import Model
from raytrain.engine.validation import Share, Validator
from raytrain.errors import InputError
from raytrain.recipe.schema import Recipe
from raytrain.tasks.base import Task

_OWN_SPLITS = ("val", "train", "all")


@dataclass(frozen=True)
class Exam:
    recipe: Recipe
    tasks: Mapping[str, Task]
    splits: Mapping[str, Split]


def prepare_exam(recipe: Recipe, tasks: Mapping[str, Task], split: str, say: datasets.Say) -> Exam:
    """`split` is `val`, `train`, `all`, or the name of another folder or list."""
    chosen = {}
    for name, task in tasks.items():
        with datasets.naming(name):
            data = task.spec.data
            if split not in _OWN_SPLITS and "val" not in type(data).model_fields:
                raise InputError(f"the format {data.format} has only the splits {', '.join(_OWN_SPLITS)}")
            found = data.read() if split in _OWN_SPLITS else data.model_copy(update={"val": split}).read()
            found = datasets.usable(task, found, recipe.cache_gb, say)
            chosen[name] = found, task.table(found, _samples(name, task, found, split, say), training=False)
    share = datasets.cached_share(recipe, [(tasks[name], found, len(table)) for name, (found, table) in chosen.items()])
    splits = {}
    for name, (found, table) in chosen.items():
        with datasets.naming(name):
            splits[name] = datasets.open_split(tasks[name], found, table, share, recipe.cache_gb, scored=True)
    return Exam(recipe, tasks, splits)


def _samples(name: str, task: Task, dataset: Dataset, split: str, say: datasets.Say) -> pa.Table:
    if split == "all":
        if dataset.val and dataset.val.schema != dataset.train.schema:
            raise InputError("its splits follow different protocols, so they cannot be scored as one")
        return pa.concat_tables([dataset.train, *([dataset.val] if dataset.val else [])])
    if split == "val" and not dataset.val:
        say(f"{name}: the data has no validation split, so its seeded share is scored; --split all takes everything.")
    elif split != "train" and not dataset.val:
        raise InputError(f"the data has no split '{split}'")
    whole = datasets.with_val(task, dataset)
    return whole.train if split == "train" else whole.val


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
