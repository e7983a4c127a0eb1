"""One task's training or validation samples, ready to be read."""

import copy
import math
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data import samples
from raytrain.data.cache import Cache
from raytrain.data.decoder_key import decoder_key
from raytrain.data.decoders import Decoder, context_of, covered_by
from raytrain.data.fields import Field, Geometry
from raytrain.data.reader import Block, Faults, Reader, stamp_column
from raytrain.errors import InputError, some
from raytrain.host import core_count, on_all_cores
from raytrain.plan.samplers import TABLE_ROWS, samples_of
from raytrain.plan.seeds import Indices, key_of
from raytrain.storage import StoragePath

# Looking up every file of a larger list would take minutes, so later rows are checked when they are first read.
_ROWS_CHECKED_AHEAD = 200_000
_MAX_ROWS_CACHED_WHOLE = 2_000_000  # each cached row's file is looked up at every start
_SCAN_BYTES = 16 << 20
_SCAN_ROWS = 512


def cache_bytes(rows: int, decoders: Mapping[str, Decoder]) -> int:
    return rows * sum(Cache.row_bytes(Field.decoded_by(decoder)) for decoder in decoders.values())


class Split:
    """A sample is one row of the table or, like a clip of frames, several."""

    def __init__(
        self, root: StoragePath, table: pa.Table, decoders: Mapping[str, Decoder], cached_share: float, budget: int
    ) -> None:
        self.sample_rows: Indices | None = None
        """Samples x rows, for a split that is scored in samples of several rows."""
        self.table = table.combine_chunks()  # `take` would otherwise join the chunks at every call
        most = len(table) if len(table) <= _MAX_ROWS_CACHED_WHOLE else _ROWS_CHECKED_AHEAD
        self.capacity = min(most, math.floor(len(table) * cached_share))
        lists = [field.name for field in table.schema if pa.types.is_list(field.type) and _is_numeric(field.type)]
        self._longest = {name: pc.max(pc.list_value_length(table[name])).as_py() or 1 for name in lists}
        self.is_warm = False
        """Whether this machine's cache is known to hold every row."""
        checked = self.table.slice(0, max(self.capacity, _ROWS_CHECKED_AHEAD))
        self.stamps, self._cache_stamps = {}, {}
        for column in decoders:
            self.stamps[column], self._cache_stamps[column] = samples.stamps_of(root, checked[column].to_pylist())
        covered = {column: covered_by(decoder, column) for column, decoder in decoders.items()}
        self._covered = {column: name for column, name in covered.items() if name and name in table.column_names}
        for column, name in self._covered.items():
            if name in decoders:  # a mask is compared with its image again when either changes
                self._cache_stamps[column] = np.add(self._cache_stamps[column], self._cache_stamps[name])
        caches = {}
        for column, decoder in decoders.items():
            sources = checked.select([column, *context_of(decoder, column)])
            key = key_of(decoder_key(decoder), str(root), samples.fingerprint(sources))
            caches[column] = Cache(key, self.capacity, Field.decoded_by(decoder), budget)
        self.reader = Reader(root, decoders, caches)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def sample_count(self) -> int:
        return len(self.table if self.sample_rows is None else self.sample_rows)

    @property
    def rows_per_sample(self) -> int:
        return 1 if self.sample_rows is None else self.sample_rows.shape[1]

    @property
    def sample_bytes(self) -> int:
        return max(1, sum(field.nbytes for field in self.reader.fields.values()))

    def fields(self, geometry: Mapping[str, Geometry]) -> dict[str, Field]:
        """The type of every column that a row brings to a batch."""
        row = self.blank(samples_of(np.zeros(1, np.int64)))
        if lacking := [name for name in geometry if name not in row]:
            raise InputError(f"geometry names {some(lacking)}, which is neither a decoded file nor a column of numbers")
        return {name: Field(values.shape[1:], values.dtype, geometry.get(name)) for name, values in row.items()}

    def describe(self, samples: Indices) -> Block:
        return {"row": samples, TABLE_ROWS: samples if self.sample_rows is None else self.sample_rows[samples]}

    def request(self, rows: Indices) -> pa.Table:
        """What a reader on any machine needs to produce the pixels of `rows`."""
        columns = {"row": pa.array(rows)}
        for column in self.stamps:
            names = (column, *context_of(self.reader.decoders[column], column), self._covered.get(column))
            columns |= {name: self.table[name].take(rows) for name in names if name and name not in columns}
            columns[stamp_column(column)] = self._cache_stamps[column].take(rows, mode="clip")
        return pa.table(columns)

    def targets(self, rows: Indices) -> Block:
        """The table's numeric columns, and the row numbers. Lists are padded with zeros to the table's longest."""
        block: Block = {"row": rows}
        for field in self.table.schema:
            if field.name in self.stamps or not _is_numeric(field.type):
                continue
            values = self.table[field.name].take(rows).combine_chunks()
            if field.name in self._longest:
                items = _as_array(values.flatten())
                is_item = np.arange(self._longest[field.name]) < _as_array(values.value_lengths())[:, None]
                block[field.name] = np.zeros((*is_item.shape, *items.shape[1:]), items.dtype)
                block[field.name][is_item] = items
            else:
                block[field.name] = _as_array(values)
        return block

    def blank(self, described: Block) -> Block:
        """Those samples, with zeros in place of what the files hold."""
        count = described[TABLE_ROWS].size
        return self.joined(described, {name: field.zeros(count) for name, field in self.reader.fields.items()})

    def read(self, samples: Indices) -> Block:
        described = self.describe(samples)
        return self.joined(described, self.reader.read(self.request(described[TABLE_ROWS].ravel())))

    def joined(self, described: Block, pixels: Block) -> Block:
        """Samples with their rows' pixels and targets, which have an axis for the rows if a sample has several."""
        rows = described[TABLE_ROWS]
        by_row = pixels | self.targets(rows.ravel())
        return {name: values.reshape(*rows.shape, *values.shape[1:]) for name, values in by_row.items()} | described

    def without(self, columns: Collection[str]) -> "Split":
        """A copy that does not read these file columns, or those named after them, as `flow.y` is after `flow`."""
        lighter, reader, prefixes = copy.copy(self), self.reader, tuple(f"{name}." for name in columns)
        lighter.stamps = {name: self.stamps[name] for name in self.stamps if not f"{name}.".startswith(prefixes)}
        decoders = {name: reader.decoders[name] for name in lighter.stamps}
        lighter.reader = Reader(reader.root, decoders, {name: reader.caches[name] for name in decoders})
        return lighter

    def missing(self) -> Faults:
        return {
            int(row): f"{self.reader.root / self.table[column][row].as_py()}: no such file"
            for column, stamps in self.stamps.items()
            for row in np.flatnonzero(stamps == 0)
        }

    def scan(self, count: int) -> Faults:
        """Decode the first `count` rows on all cores, which fills the cache, and return their faults."""
        size = min(_SCAN_ROWS, max(1, _SCAN_BYTES // self.sample_bytes), math.ceil(count / core_count()) or 1)

        def scan_from(start: int) -> Faults:
            return self.reader.scan(self.request(np.arange(start, min(count, start + size))))

        by_chunk = on_all_cores(scan_from, range(0, count, size))
        self.is_warm = count == self.capacity == len(self)
        return {row: cause for faults in by_chunk for row, cause in faults.items()}

    def name_of(self, sample: int) -> str:
        reference = self.table["image"][self.describe(np.array([sample]))[TABLE_ROWS].item(0)].as_py()
        return reference if isinstance(reference, str) else f"sample {sample}"

    def first_file(self) -> StoragePath | None:
        """A file that a machine must see to read this split, if there is any."""
        return samples.file_of(self.reader.root, self.table["image"][0].as_py())

    def shipped(self, most_bytes: int) -> "Split | None":
        """A copy that holds its files' bytes in place of their paths, unless they are too many."""
        shipped = copy.copy(self)
        for column in self.stamps:
            contents = []
            for reference in self.table[column]:
                contents.append(samples.load(self.reader.root, reference.as_py()))
                if (most_bytes := most_bytes - len(contents[-1])) < 0:
                    return None
            index = self.table.schema.get_field_index(column)
            shipped.table = shipped.table.set_column(index, column, pa.array(contents, pa.large_binary()))
        return shipped


def _as_array(values: pa.Array) -> np.ndarray:
    shape = [len(values)]
    while pa.types.is_fixed_size_list(values.type):
        shape.append(values.type.list_size)
        values = values.flatten()
    array: np.ndarray = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _is_numeric(kind: pa.DataType) -> bool:
    if pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind):
        return _is_numeric(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))
