"""The names by which datasets are merged: renaming them, and refusing those that would merge wrongly."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.decoders import IGNORE, MaskCoding
from raytrain.data.labels.attributes import PREFIX, attribute_names, column_name
from raytrain.data.parts import BACKGROUND, holds_text, with_column
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some, suggest

_SPACING = re.compile(r"\s+|(?<!\d)[_-]+(?!\d)|(?<=[^\W\d])[_-]+")
_LIKE_BACKGROUND = ("background", "bg", "other", "others", "rest", "none", "void", "unlabelled", "unlabeled", "0")


def names_in(dataset: Dataset) -> dict[str, list[str]]:
    """By the kind of label, since a format may supply several."""
    tables = [table for table in (dataset.train, dataset.val) if table]
    labels = [table["label"] for table in tables if "label" in table.column_names and holds_text(table["label"])]
    return {
        "boxes": list(dataset.classes),
        "masks": list(dataset.masks.classes if dataset.masks else ()),
        "labels": [name for column in labels for name in column.unique().drop_null().to_pylist()],
        "attributes": attribute_names(dataset.train),
    }


def renamed(dataset: Dataset, rename: Mapping[str, str]) -> Dataset:
    if not rename:
        return dataset
    names = names_in(dataset)
    known = dict.fromkeys(itertools.chain(*names.values()))
    if lacking := [name for name in rename if name not in known and column_name(name) not in names["attributes"]]:
        raise InputError(f"rename: the dataset has no '{lacking[0]}'; {suggest(lacking[0], known)}")
    classes: dict[str, int] = {}
    for name, number in dataset.classes.items():
        classes.setdefault(rename.get(name, name), number)
    return dataclasses.replace(
        dataset,
        train=_renamed_table(dataset.train, rename),
        val=dataset.val and _renamed_table(dataset.val, rename),
        masks=dataset.masks and _renamed_coding(dataset.masks, rename),
        classes=classes,
    )


def refuse_doubtful(datasets: Sequence[Dataset], are_exact: Sequence[bool]) -> None:
    """A dataset with `exact_labels` is taken at its word."""
    names = {index: names_in(dataset) for index, dataset in enumerate(datasets)}
    for kind in names[0]:
        checked = {index: by_kind[kind] for index, by_kind in names.items() if not are_exact[index]}
        everywhere = {name for by_kind in names.values() for name in by_kind[kind]}
        _refuse_alike(checked)
        for index, classes in checked.items():
            if kind in ("boxes", "masks") and classes and set(classes) != everywhere:
                _refuse_numbers(index, classes)
                if kind == "masks":
                    _refuse_unnamed_background(index, classes)


def typed_classes(root: object, labels: Iterable[str], is_exact: bool) -> list[str]:
    """In order. Where a tool lets people type each object's label, `Car` beside `car` is a slip."""
    names = sorted(set(labels))
    spellings: dict[str, str] = {}
    for name in () if is_exact else names:
        if (other := spellings.setdefault(_plain(name), name)) != name:
            raise InputError(
                f"{root}: the labels '{other}' and '{name}' look like one class. Mend that, or set exact_labels: true "
                "under data"
            )
    return names


def _refuse_alike(names: Mapping[int, Sequence[str]]) -> None:
    spellings: dict[str, tuple[int, str]] = {}
    listed = [(index, name) for index in names for name in names[index]]
    for index, name in listed:
        other_index, other = spellings.setdefault(_plain(name), (index, name))
        if other != name and other_index != index:
            raise InputError(
                f"'{other}' of data.{other_index} and '{name}' of data.{index} look like one name. Give data.{index} "
                f"rename: {{{name}: {other}}} or, if they do differ, exact_labels: true"
            )


def _refuse_numbers(index: int, classes: Sequence[str]) -> None:
    if all(map(str.isdecimal, classes)):
        raise InputError(
            f"data.{index}: its classes {some(classes)} are only numbers, which may mean other things in the other "
            "datasets. Name them with classes or rename, or set exact_labels: true"
        )


def _refuse_unnamed_background(index: int, classes: Sequence[str]) -> None:
    if BACKGROUND not in classes and (alike := [name for name in classes if _plain(name) in _LIKE_BACKGROUND]):
        raise InputError(
            f"data.{index}: its class '{alike[0]}' may hide the classes that this dataset lacks. If so, give it "
            f"rename: {{{alike[0]}: {BACKGROUND}}}; if it is a class like any other, exact_labels: true"
        )


def _plain(name: str) -> str:
    """Single letters keep their case, since they are classes in character recognition."""
    plain = _SPACING.sub("", unicodedata.normalize("NFKC", name))
    return plain.casefold() if len(plain) > 1 else plain


def _renamed_coding(coding: MaskCoding, rename: Mapping[str, str]) -> MaskCoding:
    names = [rename.get(name, name) for name in coding.classes]
    classes = tuple(dict.fromkeys(names))
    indices = {index: classes.index(name) for index, name in enumerate(names)}
    meanings = {value: indices.get(index, IGNORE) for value, index in coding.meanings.items()}
    return dataclasses.replace(coding, classes=classes, meanings=meanings)


def _renamed_table(table: pa.Table, rename: Mapping[str, str]) -> pa.Table:
    if "label" in table.column_names and holds_text(table["label"]):
        table = with_column(table, "label", _renamed_values(table["label"].combine_chunks(), rename))
    if "labels" in table.column_names:
        labels = table["labels"].combine_chunks()
        table = with_column(
            table, "labels", type(labels).from_arrays(labels.offsets, _renamed_values(labels.values, rename))
        )
    new_columns = {
        PREFIX + heading: PREFIX + column_name(new)
        for old, new in rename.items()
        for heading in (old, column_name(old))
    }
    columns: dict[str, pa.ChunkedArray] = {}
    for column, values in zip(table.column_names, table.columns, strict=True):
        name = new_columns.get(column, column)
        if name in columns and (row := pc.index(pc.not_equal(columns[name], values), True).as_py()) >= 0:
            raise InputError(
                f"rename: the columns that become '{name.removeprefix(PREFIX)}' disagree about "
                f"{table['image'][row].as_py()!s:.200}: '{columns[name][row]}' and '{values[row]}'"
            )
        columns[name] = pc.coalesce(columns[name], values) if name in columns else values
    return pa.table(columns, metadata=table.schema.metadata)


def _renamed_values(values: pa.Array, rename: Mapping[str, str]) -> pa.Array:
    old, new = (pa.array(list(names), values.type) for names in (rename, rename.values()))
    return pc.coalesce(new.take(pc.index_in(values, old)), values)
