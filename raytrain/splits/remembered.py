"""A model's memory of what it was validated on, so that `eval` scores the same samples after the data has changed."""

import base64
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain.data import samples
from raytrain.data.parts import MergedDataset
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats import legacy
from raytrain.plan.seeds import mix
from raytrain.splits.holdout import Sides, split_alone
from raytrain.splits.parts import by_part, parts_of
from raytrain.tasks.base import Task
from raytrain.tasks.splitters import value_keys

_PAUSES_TRIED = 4
_REMEDY = "Restore the data, or name other samples to score with val under data or with --split"


def memory_of(task: Task, dataset: Dataset, sides: Sides) -> dict[str, str]:
    """Hashes, and no names: of the samples that were held out, or of those in the data's split that were not scored."""
    if isinstance(dataset, MergedDataset):
        memory: dict[str, str] = {}
        for index, (alone, part) in enumerate(parts_of(task, dataset)):
            leaked = sides.leaked and dataset.rows_of(index, sides.leaked)
            of_part = memory_of(alone, part, Sides(part.train, dataset.rows_of(index, sides.val), leaked))
            memory |= {f"{dataset.parts[index].name}/{kind}": keys for kind, keys in of_part.items()}
        return memory
    if dataset.val:
        return {"leaked": _packed(value_keys(sides.leaked["image"]) if sides.leaked else np.zeros(0, np.uint64))}
    return {"held_out": _packed(_sample_keys(task, dataset, sides.val))}


def recalled_sides(
    task: Task, dataset: Dataset, stored: Mapping[str, Any], is_training_data: bool, say: Callable[[str], None]
) -> Sides:
    """`stored` is what a checkpoint holds of the task."""
    memory = stored.get("split", {})
    if isinstance(dataset, MergedDataset):
        names = [part.name for part in dataset.parts]

        def recall(index: int, alone: Task, part: Dataset) -> Sides:
            of_part = {key.removeprefix(f"{names[index]}/"): keys for key, keys in memory.items()}
            return recalled_sides(
                alone, part, {"split": of_part}, is_training_data, lambda text: say(f"{names[index]}: {text}")
            )

        return Sides.joined(dataset, by_part(task, dataset, recall))
    if dataset.val:
        is_leaked = (
            np.isin(value_keys(dataset.val["image"]), _unpacked(memory["leaked"])) if memory.get("leaked") else None
        )
        if is_leaked is None or not 0 < is_leaked.sum() < len(is_leaked):
            return Sides(dataset.train, dataset.val)
        say(f"{is_leaked.sum():,} validation samples are left out, as in training, because a task trained on them.")
        return Sides(dataset.train, dataset.val.filter(~is_leaked))
    if task.spec.data.is_generated:
        return split_alone(task, dataset)
    if "held_out" in memory:
        held_out = _unpacked(memory["held_out"])
        if (is_held := np.isin(_sample_keys(task, dataset, dataset.train), held_out)).any():
            if gone := len(held_out) - is_held.sum():
                say(f"{gone:,} of the {len(held_out):,} samples that training held out are no longer in the data.")
            return Sides(dataset.train.filter(~is_held), dataset.train.filter(is_held))
    elif not memory and "fingerprint" in stored and (sides := _format_1_sides(task, dataset, stored["fingerprint"])):
        return sides
    if is_training_data and not memory and (why := legacy.misreading(dataset)):
        raise InputError(f"{why}, so the samples that it held out cannot be found. Name others with --split")
    if is_training_data:
        raise InputError(f"the data has changed, and the samples that training held out cannot be found. {_REMEDY}")
    say("the data has no validation split, so its seeded share is scored; --split all takes everything.")
    return split_alone(task, dataset)


def _sample_keys(task: Task, dataset: Dataset, table: pa.Table) -> np.ndarray:
    """Of the file and the group. A cell of a Parquet file means the same image only while the file is the same."""
    keys = value_keys(table["image"])
    if task.splitter.by != "image":
        keys = mix(keys, value_keys(table[task.splitter.by]))
    if len(table) and samples.is_cell(table["image"][0].as_py()):
        files = [samples.file_of(dataset.root, cell) for cell in table["image"].to_pylist()]
        paths, which = np.unique([file.path for file in files if file], return_inverse=True)
        keys = mix(keys, np.array([size or 0 for size in dataset.root.sizes(paths.tolist())])[which])
    return keys


def _format_1_sides(task: Task, dataset: Dataset, fingerprint: int) -> Sides | None:
    """Those checkpoints hold only a fingerprint of the split. It shows which files there were, if some were added."""
    for table in _earlier_tables(dataset):
        try:
            train, val = task.splitter(table, task.spec.data)
            tables = task.table(dataset, train, True), task.table(dataset, val, False)
        except InputError:  # a class that came later
            continue
        if samples.split_fingerprint(*tables) == fingerprint:
            return Sides(train, val)
    return None


def _earlier_tables(dataset: Dataset) -> Iterator[pa.Table]:
    """All samples, and then those whose files are from before each of the longest pauses between files."""
    yield dataset.train
    files = [samples.file_of(dataset.root, reference) for reference in dataset.train["image"].to_pylist()]
    statuses = [os.stat(file.path) for file in files if file and file.is_local]
    for field in ("st_mtime_ns", "st_ctime_ns") if len(statuses) == len(files) else ():
        times = np.array([getattr(status, field) for status in statuses])
        moments = np.unique(times)
        for pause in np.argsort(-np.diff(moments))[:_PAUSES_TRIED]:
            yield dataset.train.filter(times <= moments[pause])


def _packed(keys: np.ndarray) -> str:
    return base64.b64encode(keys.astype("<u8").tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")
