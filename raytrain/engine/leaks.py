"""Finds what stands on both sides of a task's split."""

import hashlib
from collections.abc import Sequence

import pyarrow as pa

from raytrain.data import samples
from raytrain.data.host import on_all_cores
from raytrain.data.samples import Dataset, Reference
from raytrain.engine.datasets import with_val
from raytrain.storage import Place
from raytrain.tasks.base import Task

_BYTES_COMPARED = 1 << 20
_NOUNS = {"label": "the identity", "group": "the recording"}


def leaks_of(task: Task, dataset: Dataset) -> list[str]:
    """Each says what validation shares with training."""
    whole, found = with_val(task, dataset), []
    assert whole.val is not None
    for column in task.kept_apart:
        train, val = (each[column].unique() for each in (whole.train, whole.val))
        if column == "image":
            found += _copies(dataset.root, train, val)
        else:  # a negative label is no identity
            shared = sorted(set(train.to_pylist()) & set(val.to_pylist()) - {None})
            found += [f"{_NOUNS.get(column, column)} {each}" for each in shared if not str(each).startswith("-")]
    return found


def _copies(root: Place, train: pa.Array, val: pa.Array) -> list[str]:
    def digests(references: Sequence[Reference]) -> dict[object, str]:
        keys = on_all_cores(lambda each: _digest(root, each), references)
        return {
            key: each if isinstance(each, str) else f"sample {at}"
            for at, (key, each) in enumerate(zip(keys, references, strict=True))
        }

    trained = digests(train.to_pylist())
    pairs = [(name, trained[key]) for key, name in digests(val.to_pylist()).items() if key in trained]
    return [name if name == twin else f"{name}, a copy of {twin}" for name, twin in pairs]


def _digest(root: Place, reference: Reference) -> object:
    """Of a long video, its two ends stand for the whole."""
    try:
        with samples.opened(root, reference) as file:
            start = file.read(_BYTES_COMPARED)
            file.seek(max(len(start), (size := file.seek(0, 2)) - _BYTES_COMPARED))
            return size, hashlib.blake2b(start + file.read()).digest()
    except OSError:  # a folder of frames
        return reference
