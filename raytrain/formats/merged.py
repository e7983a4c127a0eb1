"""A list under `data`: several datasets, read as one."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pyarrow as pa
from pydantic import SerializationInfo, TypeAdapter, model_serializer, model_validator

from raytrain.data.decoders import MaskCoding
from raytrain.data.parts import BACKGROUND, MergedDataset, Part, holds_text, with_column
from raytrain.data.samples import Dataset, load
from raytrain.errors import InputError
from raytrain.formats import class_names
from raytrain.formats.base import Format
from raytrain.host import on_all_cores
from raytrain.recipe.task_spec import DataSpec, PartKeys, as_its_format
from raytrain.storage import StoragePath

_SHARED_KEYS = ("skip_unlabelled", "skip_unreadable")


class PartSpec(PartKeys):
    data: Any

    @model_validator(mode="before")
    @classmethod
    def _nest_format_keys(cls, given: Any) -> Any:
        if isinstance(given, DataSpec):
            given = given.model_dump(by_alias=True)
        if not isinstance(given, dict):
            raise ValueError(f"expected a dataset's keys, or the name of a file in datasets/, not {given!r}")
        data = as_its_format({key: value for key, value in given.items() if key not in PartKeys.model_fields})
        if taken := [key for key in PartKeys.model_fields if key in type(data).model_fields]:
            raise ValueError(f"the format {data.format} has a key `{taken[0]}`, which means something else in a list")
        return {key: given[key] for key in PartKeys.model_fields if given.get(key) is not None} | {"data": data}


class Merged(Format):
    """It is written and stored as the list. Its `format` is that of its parts, if they have one in common."""

    parts: list[PartSpec]

    @classmethod
    def of_list(cls, given: Sequence[Any]) -> "Merged":
        parts = TypeAdapter(list[PartSpec]).validate_python(given)
        if not parts:
            raise ValueError("the list holds no dataset")
        _fill_in_names(parts)
        return cls(format="+".join(dict.fromkeys(part.data.format for part in parts)), parts=parts)

    @model_serializer
    def _as_list(self, info: SerializationInfo) -> list[dict[str, Any]]:
        return [
            {"name": part.name, **data.model_dump(mode=info.mode, by_alias=info.by_alias), "rename": dict(part.rename)}
            for part, data in zip(self.parts, self.formats(), strict=True)
        ]

    @property
    def is_generated(self) -> bool:  # type: ignore[override]
        return all(part.data.is_generated for part in self.parts)

    def for_task(self, task_type: str) -> Self:
        parts = [part.model_copy(update={"data": part.data.for_task(task_type)}) for part in self.parts]
        return self.model_copy(update={"parts": parts})

    def formats(self) -> list[Format]:
        """Of the parts, with what was set on the whole and not on the part."""

        def inherited(data: Format) -> dict[str, bool]:
            unset = [key for key in _SHARED_KEYS if getattr(data, key) == DataSpec.model_fields[key].default]
            return {key: True for key in unset if getattr(self, key)}

        return [part.data.model_copy(update=inherited(part.data)) for part in self.parts]

    def read(self) -> MergedDataset:
        specs, datasets = self.formats(), []
        for index, (part, spec) in enumerate(zip(self.parts, specs, strict=True)):
            try:
                datasets.append(class_names.renamed(spec.read(), part.rename))
            except InputError as error:
                raise InputError(f"data.{index}: {error}") from None
            if not len(datasets[-1].train):
                raise InputError(f"data.{index}: there are no samples to train on")
        class_names.refuse_doubtful(datasets, [spec.exact_labels for spec in specs])
        datasets = _with_alike_masks(datasets)
        root, parts = _common_root(datasets), []
        for part, spec, dataset in zip(self.parts, specs, datasets, strict=True):
            val = None if dataset.val is None else dataset.val.schema.empty_table()
            header = dataclasses.replace(dataset, train=dataset.train.schema.empty_table(), val=val)
            parts.append(Part(str(part.name), spec, header, _prefix(root, dataset.root)))
        merged = MergedDataset(
            root,
            datasets[0].train,
            masks=_merged_coding(datasets),
            classes=_numbered([dataset.classes for dataset in datasets], first_number=1),
            unfit_keys=[f"data.{index}: {error}" for index, data in enumerate(datasets) for error in data.unfit_keys],
            parts=parts,
        )
        return merged.with_parts(datasets)


def formats_of(data: DataSpec) -> Sequence[DataSpec]:
    return data.formats() if isinstance(data, Merged) else [data]


def part_names(data: DataSpec) -> list[str]:
    """Empty for a single dataset."""
    return [str(part.name) for part in data.parts] if isinstance(data, Merged) else []


def _fill_in_names(parts: Sequence[PartSpec]) -> None:
    taken = [part.name for part in parts if part.name]
    if repeated := [name for name in taken if taken.count(name) > 1]:
        raise ValueError(f"two datasets have the name '{repeated[0]}'")
    for part in (part for part in parts if not part.name):
        folder = StoragePath.parse(root).name if (root := getattr(part.data, "root", None)) else ""
        stem = re.sub(r"[^\w.-]+", "_", folder or part.data.format).lstrip(".-")[:90] or "data"
        candidates = (stem, *(f"{stem}-{number}" for number in range(2, len(parts) + 1)))
        part.name = next(name for name in candidates if name not in taken)
        taken.append(part.name)


def _with_alike_masks(datasets: list[Dataset]) -> list[Dataset]:
    """A column holds paths or contents. So beside outlines, which are no files, the mask files are loaded."""

    def loaded(root: StoragePath, table: pa.Table) -> pa.Table:
        if "mask" not in table.column_names or not holds_text(table["mask"]):
            return table
        contents = on_all_cores(lambda path: load(root, path), table["mask"].to_pylist())
        return with_column(table, "mask", pa.array(contents, pa.large_binary()))

    if len({holds_text(data.train["mask"]) for data in datasets if "mask" in data.train.column_names}) < 2:
        return datasets
    return [
        dataclasses.replace(data, train=loaded(data.root, data.train), val=data.val and loaded(data.root, data.val))
        for data in datasets
    ]


def _common_root(datasets: Sequence[Dataset]) -> StoragePath:
    def storage(root: StoragePath) -> tuple[str, str, str]:
        return root.head, root.query, root.path.partition("/")[0]

    first = datasets[0]
    for index, dataset in enumerate(datasets):
        if holds_text(dataset.train["image"]) != holds_text(first.train["image"]):
            raise InputError(
                f"of data.0 and data.{index}, one has generated images and one has files, which cannot mix"
            )
        if storage(dataset.root) != storage(first.root):
            raise InputError(
                f"data.0 is in {first.root} and data.{index} in {dataset.root}, but a task reads from one storage. "
                "Put both on the disk, or both in one bucket"
            )
    return first.root.at(posixpath.commonpath([dataset.root.path for dataset in datasets]))


def _prefix(root: StoragePath, part_root: StoragePath) -> str:
    if part_root == root:
        return ""
    return f"{part_root.path if root.path == '/' else root.relative(part_root.path)}/"


def _numbered(numberings: Sequence[Mapping[str, Any]], first_number: int) -> dict[str, Any]:
    """A class keeps the id, value or colour of the first part that has it. If those clash, all are numbered anew."""
    numbers: dict[str, Any] = {}
    for numbering in numberings:
        numbers |= {name: number for name, number in numbering.items() if name not in numbers}
    if len(set(numbers.values())) == len(numbers) and len(set(map(type, numbers.values()))) == 1:
        return numbers
    return {name: number for number, name in enumerate(numbers, first_number)}


def _merged_coding(datasets: Sequence[Dataset]) -> MaskCoding | None:
    """For predicted masks. Each part's files are decoded by the part's coding."""
    codings = [dataset.masks for dataset in datasets if dataset.masks]
    if len(codings) < len(datasets):
        return None
    names = dict.fromkeys(name for coding in codings for name in coding.classes)
    classes = tuple(sorted(names, key=lambda name: name != BACKGROUND))
    listed = [(dict(enumerate(coding.classes)), coding.meanings) for coding in codings]
    by_class = [
        {name: value}
        for name in classes
        for by_index, meanings in listed
        for value, index in meanings.items()
        if by_index.get(index) == name
    ]
    values = _numbered(by_class, first_number=0)
    return MaskCoding(classes, {value: classes.index(name) for name, value in values.items()})
