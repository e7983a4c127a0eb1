"""The range of a dataset's 16-bit images. One range for all keeps a dim image dimmer than a bright one."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from raytrain.data import samples
from raytrain.data.decoders import UNREADABLE, values_of_16_bits
from raytrain.data.media.rendering import Rendering, used_bits
from raytrain.data.samples import Dataset, Reference
from raytrain.errors import InputError
from raytrain.host import on_all_cores
from raytrain.storage import StoragePath

_FIRST_SAMPLE, _FULL_SAMPLE = 8, 128
_SUFFIXES = (".png", ".tif", ".tiff", ".pgm")
_USUAL_QUANTILE = 0.95
_BITS_THAT_BLACKEN = 4  # a range this much too wide leaves 16 levels


def rendering_of(datasets: Mapping[str, Dataset]) -> Rendering:
    """One for all the tasks of a model, since they share a decoded image when predicting."""
    bits = {task: depth for task, dataset in datasets.items() if (depth := _bits_of(dataset))}
    if not bits:
        return Rendering()
    fewest, most = min(bits, key=bits.__getitem__), max(bits, key=bits.__getitem__)
    if bits[most] - bits[fewest] >= _BITS_THAT_BLACKEN:
        raise InputError(
            f"the 16-bit images in {datasets[fewest].root} use {bits[fewest]} bits and those in {datasets[most].root} "
            f"{bits[most]}, so one model would see the former as black. Save them with one range, or train them apart"
        )
    return Rendering(bits[most])


def _bits_of(dataset: Dataset) -> int | None:
    def depths_in(count: int) -> list[int]:
        return sorted(filter(None, on_all_cores(functools.partial(_used_bits, dataset.root), _sampled(dataset, count))))

    if not (depths := depths_in(_FIRST_SAMPLE)):
        return None
    if depths.count(16) < 2:  # otherwise more images could not change it
        depths = depths_in(_FULL_SAMPLE) or depths
    # A rare image of a far wider range is clipped, and does not darken all the others.
    usual = depths[int(_USUAL_QUANTILE * (len(depths) - 1))]
    return max(depth for depth in depths if depth < usual + _BITS_THAT_BLACKEN)


def _sampled(dataset: Dataset, count: int) -> Sequence[Reference]:
    """Of evenly spread rows, the files that can have 16 bits. A video stands for its first frame's file."""
    table = dataset.train
    # Each Parquet row group is read whole, so there the first rows serve.
    span = min(len(table), count) if samples.is_cell(table["image"][0].as_py()) else len(table)
    rows = np.linspace(0, span - 1, min(span, count)).astype(int).tolist()
    references = [table["image"][row].as_py() for row in rows]
    if {"frames", "files"} <= set(table.column_names):
        references = [file for row in rows for file in table["files"][row].as_py()[:1]]
    return [file for file in references if isinstance(file, bytes) or samples.is_cell(file) or _has_suffix(file)]


def _has_suffix(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def _used_bits(root: StoragePath, reference: Reference) -> int | None:
    try:
        with samples.opened_lazily(root, reference) as file:
            values = values_of_16_bits(file)
    except UNREADABLE:
        return None  # reported with the other unreadable files
    return None if values is None else used_bits(values)
