"""What `init` makes of a table of labels: classes or attributes, and which columns are no labels at all."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.labels.attributes import attribute_names, column_name
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES
from raytrain.formats.image_list import ImageList
from raytrain.formats.label_column import are_classes, are_spaced_tags, holds_classes, label_index
from raytrain.formats.list_file import has_header, read_list
from raytrain.formats.parquet import hub_features
from raytrain.formats.recognising import Layout
from raytrain.formats.table_file import PARQUET_SUFFIXES, read_cells
from raytrain.recipe.loading import validated
from raytrain.recipe.task_spec import DataSpec
from raytrain.storage import StoragePath
from raytrain.tasks.attributes.cells import Cells, is_number
from raytrain.tasks.attributes.columns import learned_columns
from raytrain.tasks.attributes.kinds import NoLabels, inferred_kind
from raytrain.tasks.attributes.spec import AttributesSpec

TABLE_FORMATS = ("image_list", "parquet")
ATTRIBUTES = Layout("table", "attributes")


def table_layout(layout: Layout, keys: Mapping[str, Any]) -> tuple[Layout, str]:
    """By the first table to train on, with a remark. `keys` are those of an `image_list`."""
    spec = validated(ImageList, dict(keys), "data")
    try:
        root, (file, *_), _ = spec.files()
        if file.name.lower().endswith(PARQUET_SUFFIXES) and _has_class_label(file):
            return Layout("parquet", layout.type), ""
        if not has_header(file):
            return layout if are_classes("label", read_list(root, file, "label")["label"]) else ATTRIBUTES, ""
        cells = read_cells(file, spec.image_column)
    except (InputError, pa.ArrowException, OSError):
        return layout, ""  # its format says what is wrong
    if not (spec.label_column or holds_classes(cells)):
        return ATTRIBUTES, ""
    index = label_index(cells)
    label = column_name(spec.label_column or ("" if index is None else cells.headings[index]))
    others = [cells.headings[at] for at in cells.label_indices if label and cells.headings[at] != label]
    remark = f"The class is the column {label}; --type attributes learns {some(others)} too." if others else ""
    is_plain = (cells.headings[cells.image_index], label, cells.split_index) == ("image", "label", None)
    return Layout("image_list", layout.type) if cells.label_indices and not is_plain else layout, remark


def _has_class_label(file: StoragePath) -> bool:
    with file.open() as opened:
        return bool(hub_features(pq.read_schema(opened), "ClassLabel"))


def column_keys(data: DataSpec, dataset: Dataset, given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The task's keys, with a remark. `given` are the user's kinds of columns."""
    tables = list(filter(None, (dataset.train, dataset.val)))
    names, kinds, keys = attribute_names(dataset.train), {}, dict[str, Any]()
    for name in (name for name in names if name not in map(column_name, given)):
        if not (cells := Cells(name, tables)).texts:
            continue
        if are_spaced_tags(name, cells.texts):
            keys["tag_separator"] = " "
        if not _holds_no_labels(cells, keys.get("tag_separator")):
            continue
        if len(names) == 1 and not all(map(is_number, cells.texts)):
            remedy = "If they are classes, use the type classification"
            raise cells.error(cells.texts[0], f"and the other cells look like ids, paths or free text. {remedy}")
        kinds[name] = "ignore" if len(names) > 1 else "number"
    keys |= {"columns": kinds} if kinds else {}
    task = {"type": "attributes", "data": data, **keys, "columns": kinds | dict(given)}
    spec = validated(AttributesSpec, task, "the given keys")
    columns = learned_columns(spec, dataset.train, dataset.val)
    remark = f"It learns {some([f'{column.name} ({column.kind})' for column in columns], 8)}."
    if ignored := [name for name, kind in kinds.items() if kind == "ignore"]:
        remark += f" It ignores {some(ignored)}, which look like ids, free text or constants."
    if [column.kind for column in columns] == ["number"] and len(names) == 1:
        remark += " If those numbers stand for classes, use the type classification."
    return keys, remark


def _holds_no_labels(cells: Cells, separator: str | None) -> bool:
    try:
        is_category = inferred_kind(cells, separator) == "category"
    except NoLabels:
        return True
    are_paths = all(text.lower().endswith(IMAGE_SUFFIXES) for text in cells.texts)
    return is_category and (are_paths or len(cells.texts) == 1 or len(cells.texts) == cells.counts.sum() > 3)
