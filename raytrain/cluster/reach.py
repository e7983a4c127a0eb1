"""Makes sure that every node can reach a job's folder and data. Small local data is shipped with the job."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from raytrain.cluster import nodes
from raytrain.data.split import Split
from raytrain.engine.job import Job
from raytrain.errors import InputError, some
from raytrain.splits import datasets
from raytrain.storage import StoragePath

MAX_BYTES_SHIPPED = 256 << 20
_REMEDY = "Put it on a disk that all nodes share, or in object storage (s3://...) that all have the keys to"


def within_reach(job: Job, marker: StoragePath, say: Callable[[str], None], may_ship: bool = True) -> Job:
    """`marker` is a file, new and unique, in the output folder."""
    samples = {name: file for name, task_data in job.data.items() if (file := task_data.train.first_file())}
    without_folder, *without_data = nodes.unable_to_read([marker, *samples.values()])
    if without_folder:
        raise unseen(marker.parent, *(node.address for node in without_folder))
    data = dict(job.data)
    unreachable = {name: cut_off for name, cut_off in zip(samples, without_data, strict=True) if cut_off}
    for names in job.recipe.tasks_by_input().values():
        if not (name := next((name for name in names if name in unreachable), None)):
            continue
        cut_off, first = _named(unreachable[name]), data[names[0]]
        splits = [first.input_data.train, *(split for task in names for split in data[task].scored_splits().values())]
        shipped: dict[Split, Any] = {split: split.shipped(MAX_BYTES_SHIPPED) if may_ship else None for split in splits}
        if None in shipped.values():
            size = f", and the data is too large to ship (over {MAX_BYTES_SHIPPED >> 20} MB)" if may_ship else ""
            raise InputError(f"tasks.{name}.data: {samples[name]} cannot be seen from {cut_off}{size}. {_REMEDY}")
        datasets.fill_caches({task: data[task] for task in names}, everything=True)  # a bad file can still be named
        say(f"{name}: the data cannot be seen from {cut_off}, so it is shipped with the job.")
        train = shipped[splits[0]]
        training = {"shared": dataclasses.replace(first.shared, train=train)} if first.shared else {"train": train}
        for task in names:
            scored = {part: shipped[split] for part, split in data[task].scored_splits().items()}
            data[task] = dataclasses.replace(data[task], **scored, **training)
    return dataclasses.replace(job, data=data)


def unseen(out: StoragePath, *addresses: str) -> InputError:
    return InputError(f"--out {out} cannot be seen from {_named_addresses(addresses)}. {_REMEDY}")


def refuse_unseen(files: Sequence[StoragePath]) -> None:
    for file, cut_off in zip(files, nodes.unable_to_read(files), strict=True):
        if cut_off:
            raise InputError(f"{file} cannot be seen from {_named(cut_off)}. {_REMEDY}, or use --workers 0")


def _named(cut_off: Sequence[nodes.Node]) -> str:
    return _named_addresses([node.address for node in cut_off])


def _named_addresses(addresses: Sequence[str]) -> str:
    return f"the node{'s' * (len(addresses) > 1)} {some(addresses)}"
