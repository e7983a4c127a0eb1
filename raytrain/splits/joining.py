"""Joins the training tables of an input's tasks by image file, or by a copy of it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.columns import column_of
from raytrain.data.copies import content_ids
from raytrain.data.decoders import Decoder, covered_by
from raytrain.data.parts import holds_text
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.inputs.shared import SharedInput
from raytrain.plan.seeds import Indices
from raytrain.recipe.schema import Recipe
from raytrain.storage import StoragePath
from raytrain.tasks.base import LABELLED, Task


@dataclass(frozen=True)
class Joined:
    input: SharedInput
    root: StoragePath
    table: pa.Table
    decoders: dict[str, Decoder]


def join(
    recipe: Recipe, tasks: Mapping[str, Task], datasets: Mapping[str, Dataset], tables: Mapping[str, pa.Table]
) -> Joined:
    """An image without a task's label gets that of the task's first sample, and is marked. So every batch has one
    shape and holds valid targets, and the engine has only to drop the marked samples' losses."""
    datasets = {name: dataclasses.replace(datasets[name], train=tables[name]) for name in tasks}
    first = next(iter(tasks))
    root, image_decoder = datasets[first].root, tasks[first].decoders(datasets[first])["image"]
    for name, task in tasks.items():
        _refuse_unlike(name, datasets[name], first, datasets[first])
        if task.decoders(datasets[name])["image"] != image_decoder:
            raise InputError(f"tasks.{name} decodes its images otherwise than {first}, so they cannot share an input")
    rows = dict(zip(tasks, _input_rows([datasets[name] for name in tasks]), strict=True))
    firsts = np.unique(np.concatenate(list(rows.values())), return_index=True)[1]
    images = {name: _rebased(datasets[name].train["image"], datasets[name].root, root) for name in tasks}
    columns, decoders = {"image": pa.concat_arrays(list(images.values())).take(firsts)}, {"image": image_decoder}
    for name, task in tasks.items():
        task_rows = np.full(len(firsts), -1)
        task_rows[rows[name]] = np.arange(len(rows[name]))
        if (task_rows < 0).any():
            _refuse_unlabelled(name, task, columns["image"].filter(task_rows < 0))
            columns[column_of(name, LABELLED)] = pa.array(task_rows >= 0)
        label_decoders = {key: decoder for key, decoder in task.decoders(datasets[name]).items() if key != "image"}
        decoders |= {column_of(name, key): decoder for key, decoder in label_decoders.items()}
        table = datasets[name].train
        labels = {key: table[key] for key in table.column_names if key != "image"}
        labels |= {key: _rebased(table[key], datasets[name].root, root) for key in label_decoders}
        if holds_text(images[name]) and "image" in map(covered_by, label_decoders.values()):
            labels["image"] = images[name]  # a stand-in mask is compared with the image that it belongs to
        columns |= {column_of(name, key): values.take(task_rows.clip(min=0)) for key, values in labels.items()}
    inputs = {name: task.input for name, task in tasks.items()}
    return Joined(SharedInput(recipe, inputs, tables, rows), root, pa.table(columns), decoders)


def _input_rows(datasets: list[Dataset]) -> list[Indices]:
    """Images are numbered as they first appear. One that a task lists twice is two rows."""
    keys = [
        np.stack([ids, _repeats(ids)], 1)
        for ids in content_ids([(data.root, data.train["image"]) for data in datasets])
    ]
    pairs = np.concatenate(keys)
    _, firsts, images = np.unique(pairs[:, 1] * (pairs[:, 0].max() + 1) + pairs[:, 0], True, True)
    numbers = np.argsort(np.argsort(firsts))[images]
    return np.split(numbers, np.cumsum([len(task_keys) for task_keys in keys])[:-1])


def _repeats(ids: Indices) -> Indices:
    """How often each value came before."""
    order = np.argsort(ids, kind="stable")
    repeats = np.empty(len(ids), np.int64)
    repeats[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return repeats


def _rebased(files: pa.ChunkedArray, old_root: StoragePath, root: StoragePath) -> pa.Array:
    if not holds_text(files):
        return files.combine_chunks().cast(pa.large_binary())
    paths = files.combine_chunks().cast(pa.large_string())
    if old_root == root:
        return paths
    moved = pc.binary_replace_slice(paths, 0, 0, f"{root.relative(old_root.path)}/")
    return pc.if_else(pc.starts_with(paths, "/"), paths, moved)


def _refuse_unlike(name: str, dataset: Dataset, first: str, first_dataset: Dataset) -> None:
    if holds_text(dataset.train["image"]) != holds_text(first_dataset.train["image"]):
        raise InputError(
            f"of {first} and {name}, one has generated images and one has files; they cannot share an input"
        )
    if dataset.root.head != first_dataset.root.head:
        raise InputError(f"{first} and {name} share an input, so their data must lie in one storage")


def _refuse_unlabelled(name: str, task: Task, images: pa.Array) -> None:
    if task.spec.leads_input:
        reason = "its identity sampler draws the input's whole batch, so the other images would never be seen"
    elif task.gathered and not task.compares_unlabelled:
        reason = "its loss compares all samples of a batch"
    else:
        return
    examples = [file for file in images[:3].to_pylist() if isinstance(file, str)]
    raise InputError(
        f"tasks.{name} must label every training image of its input, because {reason}. It lacks {len(images):,}"
        f"{f', such as {some(examples)}' if examples else ''}. Leave those out, or give it an input of its own"
    )
