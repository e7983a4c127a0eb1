"""From a task's `data` to its tables and splits. Every mistake in the data is found here."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from raytrain.checkpoint.store import WEIGHTS, Checkpoint
from raytrain.data.media.bit_depth import rendering_of
from raytrain.data.media.rendering import Rendering
from raytrain.data.parts import MergedDataset
from raytrain.data.reader import refuse_unreadable
from raytrain.data.samples import Dataset, sample_count, stamps_of
from raytrain.data.split import Split, cache_bytes
from raytrain.errors import InputError, some
from raytrain.formats import accounting, legacy
from raytrain.formats.names import refusing_undecodable_names
from raytrain.formats.readings import Reading, with_files_read, without_excluded
from raytrain.inputs.shared import refuse_unshareable
from raytrain.recipe.schema import Recipe
from raytrain.splits.changes import change_since, label_digests
from raytrain.splits.holdout import split_alone, split_together
from raytrain.splits.joining import join
from raytrain.splits.labels import with_tidy_labels
from raytrain.splits.leaks import leaks_of
from raytrain.splits.parts import by_part, fingerprint_of, table_of
from raytrain.splits.remembered import memory_of
from raytrain.splits.task_data import InputData, TaskData
from raytrain.tasks.base import Task
from raytrain.tasks.building import build_tasks
from raytrain.tasks.splitters import shuffled

Say = Callable[[str], None]


def prepare_data(
    recipe: Recipe, say: Say, known: dict[str, Dataset] | None = None, checkpoint: Checkpoint | None = None
) -> dict[str, TaskData]:
    """`known` remembers the datasets that were read, for the next call. `checkpoint` is the one to resume from."""
    known = {} if known is None else known
    tasks, sharing = build_tasks(recipe), recipe.sharing_tasks()
    datasets = {}
    for name, task in tasks.items():
        with naming(name):
            if name in sharing:
                refuse_unshareable(task.input)
            datasets[name] = usable(task, read_once(task, known), recipe.cache_gb, say)
    if checkpoint:
        rendering = Rendering.recalled(next(iter(checkpoint.about["tasks"].values())))
    else:
        rendering = rendering_of({name: datasets[name] for name, task in tasks.items() if task.input.uses_encoder})
    # Runs of format 1 split each task by itself, and go on so.
    is_apart = any(
        not stored.get("splits_together") for stored in (checkpoint.about["tasks"] if checkpoint else {}).values()
    )
    sides = {} if is_apart else split_together(tasks, datasets, say)
    tables = {}
    for name, task in tasks.items():
        task.input.rendering = rendering
        with naming(name):
            unfit = [*datasets[name].unfit_keys, *task.Diagnostics(task).unfit_keys(datasets[name])]
            if unfit and not checkpoint:
                raise InputError(some(unfit, separator="\n"))
            sides[name] = sides.get(name) or split_alone(task, datasets[name])
            tables[name] = _tables(task, sides[name].of(datasets[name]))
            if inferred := task.Diagnostics(task).inferred(sides[name].of(datasets[name])):
                say("\n  ".join([f"{name} learns:", *inferred]))
    if not checkpoint:  # a run goes on with the files that it began with
        readings = [Reading(task.spec.data, read_once(task, known)) for task in tasks.values()]
        for note in accounting.account_for_recipe(readings):
            say(note)
    joins = [
        join(recipe, {name: tasks[name] for name in names}, datasets, {name: tables[name][0] for name in names})
        for names in recipe.tasks_by_input().values()
        if len(names) > 1
    ]
    # A shared input's training images are cached once, in its joined table.
    cached_rows = {name: sum(map(len, tables[name][1:] if name in sharing else tables[name])) for name in tasks}
    joined_bytes = sum(cache_bytes(len(joined.table), joined.decoders) for joined in joins)
    share = cached_share(recipe, [(tasks[name], datasets[name], cached_rows[name]) for name in tasks], joined_bytes)
    shared: dict[str, InputData] = {}
    for joined in joins:
        split = Split(joined.root, joined.table, joined.decoders, share, int(recipe.cache_gb * 2**30))
        shared |= dict.fromkeys(joined.input.inputs, InputData(joined.input, split))
    prepared = {}
    for name, task in tasks.items():
        with naming(name):
            train_table, *scored_tables = tables.pop(name)
            train = open_split(
                task, datasets[name], train_table, 0 if name in shared else share, recipe.cache_gb, False
            )
            val, *part = (
                open_split(task, datasets[name], table, share, recipe.cache_gb, True) for table in scored_tables
            )
            task.input.sampler(train.table, 0)  # these two may refuse the data
            train.fields(task.geometry)
            record = {
                "fingerprint": fingerprint_of(datasets[name], train.table, val.table),
                "label_files": label_digests(task, [train, val]),
                "split": memory_of(task, datasets[name], sides[name]),
                "splits_together": not is_apart,
            }
            leaks = leaks_of(task, sides[name])
            counts = sample_count(sides[name].train), sample_count(sides[name].val)
            train_eval = part[0] if part else None
            prepared[name] = TaskData(task, train, val, train_eval, record, leaks, counts, shared.get(name))
            if checkpoint and is_apart and (why := legacy.misreading(datasets[name])):
                _refuse_misread(why, checkpoint, name, prepared[name])
    return prepared


def _refuse_misread(why: str, checkpoint: Checkpoint, name: str, data: TaskData) -> None:
    if name in checkpoint.about["tasks"] and change_since(checkpoint.about["tasks"][name], data.stored()):
        raise InputError(
            f"{why}. They are read rightly now, so the run cannot resume. Start a new one, from its weights if you "
            f"like, with warm_start={checkpoint.folder / WEIGHTS}"
        )


def read_all(recipe: Recipe, known: dict[str, Dataset]) -> dict[str, Dataset]:
    """By task, as their formats give them."""
    datasets = {}
    for name, task in build_tasks(recipe).items():
        with naming(name):
            datasets[name] = read_once(task, known)
    return datasets


def read_once(task: Task, known: dict[str, Dataset]) -> Dataset:
    if (key := task.spec.data.model_dump_json()) not in known:
        known[key] = with_files_read(task.spec.data.read)
        pa.default_memory_pool().release_unused()  # parsing millions of lines leaves much behind
    return known[key]


def usable(task: Task, dataset: Dataset, cache_gb: float, say: Say) -> Dataset:
    """Unreadable samples leave before the plan is made, so that skipping them cannot depend on timing."""
    if isinstance(dataset, MergedDataset):
        return dataset.with_parts(by_part(task, dataset, lambda _, alone, part: usable(alone, part, cache_gb, say)))
    spec, dataset = task.spec, without_excluded(task.spec.data, dataset)
    if lacking := [column for column in task.columns if column not in dataset.train.column_names]:
        raise InputError(f"{spec.type} needs each sample's {some(lacking)}, which the format {spec.data.format} lacks")
    if "label" in task.columns and not spec.data.exact_labels:
        dataset = with_tidy_labels(dataset)
    if spec.data.skip_unlabelled:
        dataset = _without_missing_label_files(task, dataset)
    if unlabelled := dataset.unlabelled:
        say(f"{len(unlabelled):,} images have no {spec.type} label, and so give it no loss: {some(unlabelled, 2)}")
    for note in dataset.notes:
        say(note)
    if dataset.unreadable:
        say("\n  ".join([f"Skipping {len(dataset.unreadable)} unreadable files:", *dataset.unreadable]))
    for part in ("train", "val") if spec.data.skip_unreadable and not spec.data.opens_files else ():
        if table := getattr(dataset, part):
            split = Split(dataset.root, table, task.decoders(dataset), 0, int(cache_gb * 2**30))
            if faults := split.scan(len(split)):
                say("\n  ".join([f"Skipping {len(faults)} unreadable files:", *faults.values()]))
                readable = ~np.isin(np.arange(len(table)), list(faults))
                dataset = dataclasses.replace(dataset, **{part: table.filter(readable)})
    if not len(dataset.train):
        raise InputError("there are no readable samples to train on")
    return dataset


def _without_missing_label_files(task: Task, dataset: Dataset) -> Dataset:
    """For the formats that name a label file for every image without looking for it."""
    columns = [column for column in task.decoders(dataset) if column != "image" and column in task.columns]
    for part, column in itertools.product(("train", "val"), columns):
        if table := getattr(dataset, part):
            is_missing = stamps_of(dataset.root, table[column].to_pylist())[0] == 0
            if is_missing.all():
                raise InputError(
                    f"there is no {column} file for any image, such as {dataset.root / table[column][0].as_py()}"
                )
            unlabelled = [*dataset.unlabelled, *table["image"].filter(is_missing).to_pylist()]
            dataset = dataclasses.replace(dataset, unlabelled=unlabelled, **{part: table.filter(~is_missing)})
    return dataset


def cached_share(recipe: Recipe, wanted: Iterable[tuple[Task, Dataset, int]], other_bytes: int = 0) -> float:
    """How much of these numbers of samples fits the cache."""
    needed = other_bytes + sum(cache_bytes(rows, task.decoders(dataset)) for task, dataset, rows in wanted)
    return min(1.0, recipe.cache_gb * 2**30 / needed)


def open_split(task: Task, dataset: Dataset, table: pa.Table, share: float, cache_gb: float, scored: bool) -> Split:
    split = Split(dataset.root, table, task.decoders(dataset), share, int(cache_gb * 2**30))
    refuse_unreadable(split.missing().values())
    split.sample_rows = task.input.eval_rows(split.table) if scored else None
    return split


def fill_caches(data: Mapping[str, TaskData], everything: bool = False) -> None:
    """Decode the splits that fit the cache, or `everything`, and refuse the files that cannot be read."""
    done: set[Split] = set()
    for name in data:
        with naming(name):
            splits = [data[name].input_data.train, *data[name].scored_splits().values()]
            splits = [split for split in splits if split not in done and (everything or split.capacity == len(split))]
            done.update(splits)
            refuse_unreadable([why for split in splits for why in split.scan(len(split)).values()])


@contextlib.contextmanager
def naming(task: str) -> Iterator[None]:
    try:
        with refusing_undecodable_names():
            yield
    except (InputError, OSError) as error:
        raise InputError(f"tasks.{task}: {str(error).removeprefix(f'tasks.{task}: ')}") from None


def _tables(task: Task, dataset: Dataset) -> list[pa.Table]:
    """To train on, to validate and, if asked for, the part of the former to score too."""
    task.learn(dataset)
    tables = [table_of(task, dataset, dataset.train, True), table_of(task, dataset, dataset.val, False)]
    if count := math.ceil(task.spec.train_eval * len(dataset.train)):
        rows = np.sort(shuffled(len(dataset.train), task.spec.data)[:count])
        tables.append(table_of(task, dataset, dataset.train.take(rows), False))
    return [table.combine_chunks() for table in tables]
