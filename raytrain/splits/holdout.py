"""Gives every task of a recipe its training and validation samples, so that none is scored that any task trains on."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raytrain.data.copies import content_ids
from raytrain.data.parts import MergedDataset
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.splits.parts import by_part, parts_of
from raytrain.tasks.base import Task

_ID = "content id"
_MAX_PLACEHOLDERS = 3
_TRAINED, _UNDECIDED, _HELD = -1, 0, 1


@dataclass
class Sides:
    train: pa.Table
    val: pa.Table
    leaked: pa.Table | None = None
    """The samples of the data's validation split that are not scored, because some task trains on them."""
    twins: Sequence[str] = ()
    """Each of those in words."""

    def of(self, dataset: Dataset) -> Dataset:
        return dataclasses.replace(dataset, train=self.train, val=self.val)

    @classmethod
    def joined(cls, dataset: MergedDataset, parts: Sequence["Sides"]) -> "Sides":
        train, val, leaked = (
            dataset.joined([getattr(part, side) for part in parts]) for side in ("train", "val", "leaked")
        )
        twins = [
            f"{part.name}: {twin}" for part, sides in zip(dataset.parts, parts, strict=True) for twin in sides.twins
        ]
        return cls(train, val, leaked or None, twins)


def split_alone(task: Task, dataset: Dataset) -> Sides:
    if isinstance(dataset, MergedDataset):
        return Sides.joined(dataset, by_part(task, dataset, lambda _, alone, part: split_alone(alone, part)))
    return Sides(dataset.train, dataset.val) if dataset.val else Sides(*task.splitter(dataset.train, task.spec.data))


def split_together(
    tasks: Mapping[str, Task], datasets: Mapping[str, Dataset], say: Callable[[str], None]
) -> dict[str, Sides]:
    """Each of a task's datasets counts as a task, so that all are validated on and none leaks into another."""
    pairs: dict[str, dict[str, tuple[Task, Dataset]]] = {}
    for name, task in tasks.items():
        if isinstance(dataset := datasets[name], MergedDataset):
            pairs[name] = {f"{name}: data.{index}": pair for index, pair in enumerate(parts_of(task, dataset))}
        else:
            pairs[name] = {name: (task, dataset)}
    flat = {key: pair for by_key in pairs.values() for key, pair in by_key.items()}
    sides = _split_unmerged({key: flat[key][0] for key in flat}, {key: flat[key][1] for key in flat}, say)
    for name in tasks:
        if isinstance(dataset := datasets[name], MergedDataset):
            sides[name] = Sides.joined(dataset, [sides[key] for key in pairs[name]])
    return {name: sides[name] for name in tasks}


def _split_unmerged(
    tasks: Mapping[str, Task], datasets: Mapping[str, Dataset], say: Callable[[str], None]
) -> dict[str, Sides]:
    """A file's side is set by the first of these that has it: a split of the user's, a task that holds out whole
    groups, any other task."""
    marked = _with_ids({name: datasets[name] for name, task in tasks.items() if "image" in task.splitter.kept_apart})
    count = 1 + max((_ids(table).max() for data in marked.values() for table in _tables(data)), default=0)
    side_of, is_held_out, is_scored = np.zeros(count, np.int8), np.zeros(count, bool), np.zeros(count, bool)
    sides = {}
    for name in sorted(tasks, key=lambda name: (not datasets[name].val, tasks[name].splitter.by == "image")):
        try:
            if name in marked and not datasets[name].val:
                sides[name] = _following(_held_out(tasks[name], marked[name].train), side_of, tasks[name].splitter.by)
            else:
                sides[name] = split_alone(tasks[name], marked.get(name, datasets[name]))
        except InputError as error:
            raise InputError(f"tasks.{name}: {error}") from None
        if name not in marked:
            continue
        found = sides[name]
        is_held_out[_ids(found.val)] |= not datasets[name].val
        is_scored[_ids(found.val)] = True
        for table, side in ((found.train, _TRAINED), (found.val, _HELD)):
            side_of[_ids(table)[side_of[_ids(table)] == _UNDECIDED]] = side

    is_trained = np.zeros(count, bool)
    for name in marked:  # the user's own training split gives way only to what raytrain held out
        train = sides[name].train
        sides[name].train = _without(train, (is_held_out if datasets[name].val else is_scored)[_ids(train)])
        is_trained[_ids(sides[name].train)] = True
        if withheld := len(train) - len(sides[name].train):
            say(f"{name}: {withheld:,} training samples are left out, because they or their copies are validated on.")
    trained = [sides[name].train for name in marked]
    for name in marked:
        if _is_meant_to_overfit(tasks[name], sides[name]):
            say(f"{name}: train and val name the same samples, so its scores say only how well those are learned.")
            sides[name] = Sides(sides[name].train.drop_columns(_ID), sides[name].val.drop_columns(_ID))
        else:
            sides[name] = _without_leaks(name, sides[name], is_trained, trained, say)
    return {name: sides[name] for name in tasks}


def _with_ids(datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    parts = [(name, part) for name, data in datasets.items() for part in ("train", "val") if getattr(data, part)]
    columns = [(datasets[name].root, getattr(datasets[name], part)["image"]) for name, part in parts]
    marked = dict(datasets)
    for (name, part), ids in zip(parts, content_ids(columns) if parts else (), strict=True):
        marked[name] = dataclasses.replace(
            marked[name], **{part: getattr(marked[name], part).append_column(_ID, [ids])}
        )
    return {name: data for name, data in marked.items() if not _are_placeholders(data)}


def _are_placeholders(dataset: Dataset) -> bool:
    """A few pictures, repeated, can only try a pipeline out. They have no clean split."""
    ids = np.concatenate([_ids(table) for table in _tables(dataset)])
    return len(np.unique(ids)) <= min(_MAX_PLACEHOLDERS, len(ids) // 2)


def _held_out(task: Task, samples: pa.Table) -> Sides:
    """Copies go to the side of their original."""
    originals = np.unique(_ids(samples), return_index=True)[1]
    if task.splitter.by != "image" or len(originals) == len(samples):
        return Sides(*task.splitter(samples, task.spec.data))
    is_held = np.isin(_ids(samples), _ids(task.splitter(samples.take(np.sort(originals)), task.spec.data)[1]))
    return Sides(samples.filter(~is_held), samples.filter(is_held))


def _tables(dataset: Dataset) -> list[pa.Table]:
    return [dataset.train, *([dataset.val] if dataset.val else [])]


def _ids(table: pa.Table) -> np.ndarray:
    return np.asarray(table[_ID].to_numpy())


def _without(table: pa.Table, is_dropped: np.ndarray) -> pa.Table:
    return table.filter(~is_dropped) if is_dropped.any() else table


def _following(proposed: Sides, side_of: np.ndarray, column: str) -> Sides:
    """A file or group goes where earlier tasks have put most of it, unless that would leave a side empty."""
    if not (side_of[_ids(proposed.train)].any() or side_of[_ids(proposed.val)].any()):
        return proposed
    whole = pa.concat_tables([proposed.train, proposed.val])
    groups = whole[_ID if column == "image" else column].combine_chunks().dictionary_encode("encode").indices.to_numpy()
    votes = np.bincount(groups, side_of[_ids(whole)])[groups]
    is_held = np.where(votes == _UNDECIDED, np.arange(len(whole)) >= len(proposed.train), votes > 0)
    return Sides(whole.filter(~is_held), whole.filter(is_held)) if 0 < is_held.sum() < len(whole) else proposed


def _is_meant_to_overfit(task: Task, sides: Sides) -> bool:
    """The recipe itself names the splits so that every validation sample is trained on."""
    is_named = any(getattr(task.spec.data, key, None) for key in ("train", "val"))
    return is_named and bool(np.isin(_ids(sides.val), _ids(sides.train)).all())


def _without_leaks(
    name: str, sides: Sides, is_trained: np.ndarray, trained: Sequence[pa.Table], say: Callable[[str], None]
) -> Sides:
    is_leaked = is_trained[_ids(sides.val)]
    train, val = sides.train.drop_columns(_ID), sides.val.drop_columns(_ID)
    if not len(train):
        raise InputError(f"tasks.{name}: every sample is validated on, here or by another task; give them one split")
    if not is_leaked.any():
        return Sides(train, val)
    if is_leaked.all():
        raise InputError(
            f"tasks.{name}: this task or another trains on all its validation samples. Give the tasks one split, or "
            "hold a share out with val: none under data. To score training samples, set train_eval"
        )
    leaked, twins = val.filter(is_leaked), _twins(sides.val.filter(is_leaked), trained)
    say(
        f"{name}: {len(leaked):,} of {len(val):,} validation samples are left out of the scores, because a task trains "
        f"on them: {some(twins, 2, '; ')}"
    )
    return Sides(train, val.filter(~is_leaked), leaked, twins)


def _twins(leaked: pa.Table, trained: Sequence[pa.Table]) -> list[str]:
    def names(table: pa.Table) -> list[tuple[int, str]]:
        files = [file if isinstance(file, str) else "a sample without a file" for file in table["image"].to_pylist()]
        return list(zip(_ids(table).tolist(), files, strict=True))

    originals = dict(pair for table in trained for pair in names(table.filter(np.isin(_ids(table), _ids(leaked)))))
    return [file if file == originals[at] else f"{file}, a copy of {originals[at]}" for at, file in names(leaked)]
