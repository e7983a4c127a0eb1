"""Makes sure that every node can reach a job's folder and data. Small local data is shipped with the job."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from raytrain.cluster import nodes
from raytrain.engine.job import Job
from raytrain.errors import InputError, some
from raytrain.splits import datasets
from raytrain.storage import StoragePath

MOST_BYTES_SHIPPED = 256 << 20
_REMEDY = "Put it on a disk that all nodes share, or in object storage (s3://...) that all have the keys to"


def within_reach(job: Job, marker: StoragePath, say: Callable[[str], None], may_ship: bool = True) -> Job:
    """`marker` is a file, new and unique, in the output folder."""
    samples = {name: file for name, each in job.data.items() if (file := each.train.first_file())}
    at_folder, *at_data = nodes.blind_to([marker, *samples.values()])
    if at_folder:
        raise unseen(marker.parent, *(node.address for node in at_folder))
    data = dict(job.data)
    for (name, file), blind in zip(samples.items(), at_data, strict=True):
        if not blind:
            continue
        splits: dict[str, Any] = {
            part: each.shipped(MOST_BYTES_SHIPPED) if may_ship else None for part, each in data[name].splits().items()
        }
        if None in splits.values():
            size = f", and the data is too large to ship (over {MOST_BYTES_SHIPPED >> 20} MB)" if may_ship else ""
            raise InputError(f"tasks.{name}.data: {file} cannot be seen from {_named(blind)}{size}. {_REMEDY}")
        datasets.fill_caches({name: data[name]}, everything=True)  # only here can a bad file still be named
        say(f"{name}: the data cannot be seen from {_named(blind)}, so it is shipped with the job.")
        data[name] = dataclasses.replace(data[name], **splits)
    return dataclasses.replace(job, data=data)


def unseen(out: StoragePath, *addresses: str) -> InputError:
    return InputError(f"--out {out} cannot be seen from {_named_addresses(addresses)}. {_REMEDY}")


def refuse_unseen(files: Sequence[StoragePath]) -> None:
    for file, blind in zip(files, nodes.blind_to(files), strict=True):
        if blind:
            raise InputError(f"{file} cannot be seen from {_named(blind)}. {_REMEDY}, or use --workers 0")


def _named(blind: Sequence[nodes.Node]) -> str:
    return _named_addresses([node.address for node in blind])


def _named_addresses(addresses: Sequence[str]) -> str:
    return f"the node{'s' * (len(addresses) > 1)} {some(addresses)}"
