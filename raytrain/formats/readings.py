"""A dataset as its format read it, and the files that this used."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.parts import MergedDataset, holds_text
from raytrain.data.samples import Dataset, file_of
from raytrain.formats.base import FolderFormat
from raytrain.recipe.task_spec import DataSpec
from raytrain.storage import StoragePath, logging_reads

_FILE_COLUMNS = ("image", "mask", "files", "flow_x", "flow_y")


@dataclass(frozen=True)
class Reading:
    spec: DataSpec
    dataset: Dataset


def with_files_read(read: Callable[[], Dataset]) -> Dataset:
    with logging_reads() as paths:
        dataset = read()
    return dataclasses.replace(dataset, files_read=frozenset(paths))


def without_excluded(spec: DataSpec, dataset: Dataset) -> Dataset:
    """For any format, whether or not it looked at `exclude` itself."""
    if not (isinstance(spec, FolderFormat) and spec.exclude and holds_text(dataset.train["image"])):
        return dataset

    def kept(table: pa.Table) -> pa.Table:
        paths = [(file_of(dataset.root, image) or dataset.root).path for image in table["image"].to_pylist()]
        wanted = set(spec.without_excluded(dataset.root, paths))
        return table.filter([path in wanted for path in paths])

    return dataclasses.replace(dataset, train=kept(dataset.train), val=(dataset.val and kept(dataset.val)) or None)


def parts_of(reading: Reading) -> list[Reading]:
    if isinstance(dataset := reading.dataset, MergedDataset):
        return [Reading(part.spec, part.header) for part in dataset.parts]
    return [reading]


def used_files(readings: Iterable[Reading]) -> set[str]:
    used: set[str] = set()
    for reading in readings:
        used |= reading.dataset.files_read
        for part in parts_of(reading):
            used |= files_named(part.dataset.root, part.dataset.unlabelled)
            used |= {fault.partition(": ")[0] for fault in part.dataset.unreadable}
        used |= sample_files(reading.dataset)
    return used


def sample_files(dataset: Dataset) -> set[str]:
    """The paths of the images, masks and frames in its tables."""
    files: set[str] = set()
    for table in filter(None, (dataset.train, dataset.val)):
        for column in (table[name] for name in _FILE_COLUMNS if name in table.column_names):
            values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
            if holds_text(values):
                files |= files_named(dataset.root, values.unique().drop_null().to_pylist())
    return files


def files_named(root: StoragePath, references: Iterable[str]) -> set[str]:
    def path_of(reference: str) -> str:
        is_plain = not (reference.startswith("/") or reference.endswith("]") or "./" in reference)
        return f"{root.path}/{reference}" if is_plain else (file_of(root, reference) or root).path

    return set(map(path_of, references))
