"""Turns rows of a sample table into pixels, from the cache where it has them. It runs on any machine."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.data import samples
from raytrain.data.cache import Cache
from raytrain.data.decoders import (
    UNREADABLE,
    Decoder,
    PartsDecoder,
    Pixels,
    Refused,
    context_of,
    covered_by,
    refuse_stretched,
)
from raytrain.data.fields import Field
from raytrain.errors import InputError, some
from raytrain.storage import StoragePath

WINDOW_BYTES = 256 << 20
Block = dict[str, NDArray[Any]]
Faults = dict[int, str]
"""Row, to what is wrong with its file."""


class _Lossless(np.ndarray):
    """Refuses the values that assigning to an array of integers would wrap or truncate."""

    def __setitem__(self, index: Any, values: Any) -> None:
        values = np.asarray(values)
        if values.dtype != self.dtype and self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            fits = (values >= limits.min) & (values <= limits.max) & (np.floor(values) == values)
            if not fits.all():
                raise Refused(
                    f"its decoder gave {values[~fits][0]:g}, but {self.dtype} holds whole numbers from {limits.min} to "
                    f"{limits.max}. Give the decoder `dtype = np.float32`, or scale and round its values"
                )
        super().__setitem__(index, values)


@dataclass(frozen=True)
class Reader:
    """A request is a table with `row`, each file column, and that column's stamps."""

    root: StoragePath
    decoders: Mapping[str, Decoder]
    caches: Mapping[str, Cache]

    @property
    def fields(self) -> dict[str, Field]:
        return {column: cache.field for column, cache in self.caches.items()}

    def read(self, request: pa.Table) -> Block:
        faults: Faults = {}
        block = {column: self._read_column(request, column, faults) for column in self.decoders}
        refuse_unreadable(faults.values())
        return block

    def scan(self, request: pa.Table) -> Faults:
        """Decode what the cache lacks, keep what fits there, and return the faults."""
        faults: Faults = {}
        for column, cache in self.caches.items():
            lacking = ~cache.holds(request["row"].to_numpy(), request[stamp_column(column)].to_numpy())
            self._decode(request.filter(lacking), column, faults)
        return faults

    def _read_column(self, request: pa.Table, column: str, faults: Faults) -> Pixels:
        held, pixels = self.caches[column].get(request["row"].to_numpy(), request[stamp_column(column)].to_numpy())
        if pixels is None:
            return self._decode(request, column, faults)
        if not held.all():
            pixels[~held] = self._decode(request.filter(~held), column, faults)
        return pixels

    def _decode(self, request: pa.Table, column: str, faults: Faults) -> Pixels:
        decode = self.decoders[column]
        # In row order, so that a Parquet row group is read once, and a row that repeats is decoded once.
        rows, first, places = np.unique(request["row"].to_numpy(), return_index=True, return_inverse=True)
        stamps = request[stamp_column(column)].to_numpy()[first]
        pixels = self.caches[column].field.zeros(len(rows))
        checked = pixels.view(_Lossless)
        references, *columns = (request[name].take(first).to_pylist() for name in (column, *context_of(decode, column)))
        contexts, in_file = list(zip(*columns, strict=True)) or [()] * len(rows), slice(0, 0)
        for reference, same in itertools.groupby(references):
            in_file = slice(in_file.stop, in_file.stop + len(list(same)))
            try:
                if isinstance(decode, PartsDecoder):
                    with samples.opened(self.root, reference) as file:
                        decode.parts(file, contexts[in_file], checked[in_file])
                else:
                    content = samples.load(self.root, reference)
                    for index in range(in_file.start, in_file.stop):
                        checked[index] = decode(content, *contexts[index])
                    if (covered := covered_by(decode, column)) in request.column_names and isinstance(reference, str):
                        self._compare_sizes(reference, content, request[covered][first[in_file.start]].as_py())
            except UNREADABLE as error:
                name = (
                    self.root / reference if isinstance(reference, str) else f"{column} of sample {rows[in_file.start]}"
                )
                if isinstance(error, Refused):
                    raise InputError(f"{name}: {error}") from None
                faults |= dict.fromkeys(rows[in_file].tolist(), f"{name}: {getattr(error, 'strerror', None) or error}")
                stamps[in_file] = 0
        self.caches[column].put(rows, stamps, pixels)
        return pixels[places]

    def _compare_sizes(self, mask: str, content: bytes, image: samples.Reference) -> None:
        mask_size, image_size = (samples.picture_size(self.root, reference) for reference in (content, image))
        if mask_size and image_size:  # an unreadable image is reported with its own column
            refuse_stretched(self.root / mask, mask_size, image_size)


class Source(Protocol):
    """Where requests are read: here, or through Ray Data."""

    @property
    def window_bytes(self) -> int:
        """The most that one call should return."""

    def __call__(self, reader: Reader, requests: list[pa.Table]) -> list[Block]:
        """One block per request, in order."""


def stamp_column(column: str) -> str:
    return f"{column}.stamp"


def refuse_unreadable(faults: Iterable[str]) -> None:
    if listed := some(list(dict.fromkeys(faults)), 20, "\n  "):
        raise InputError(f"unreadable files:\n  {listed}\nMend or remove them, or set skip_unreadable: true under data")
