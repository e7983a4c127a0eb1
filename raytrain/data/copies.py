"""Finds the samples that are one file, or copies of one, across any number of tables."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data import samples
from raytrain.data.parts import holds_text
from raytrain.data.samples import Reference
from raytrain.host import on_all_cores
from raytrain.plan.seeds import Indices
from raytrain.storage import StoragePath

MAX_FILES_COMPARED = 200_000
"""Of each table. Beyond these, only the same path is the same file."""
_FIRST_PASS_BYTES, _SECOND_PASS_BYTES = 1 << 12, 1 << 20
_FILES_PER_THREAD = 256


def content_ids(columns: Sequence[tuple[StoragePath, pa.ChunkedArray]]) -> list[Indices]:
    """For each root and file column, a number per row. Equal numbers are equal bytes."""
    names = [_full_names(root, column) for root, column in columns]
    encoded = pa.chunked_array(names, pa.large_binary()).combine_chunks().dictionary_encode()
    ends = np.cumsum([len(column_names) for column_names in names])
    ids = np.split(encoded.indices.to_numpy().astype(np.int64), ends[:-1])
    files: dict[int, StoragePath] = {}
    for (root, column), column_ids in zip(columns, ids, strict=True):
        references = column.slice(0, MAX_FILES_COMPARED).to_pylist()
        files |= {i: root / path for i, path in zip(column_ids.tolist(), references, strict=False) if _is_file(path)}
    first_copy = np.arange(len(encoded.dictionary))
    for copies in _copies(files):
        first_copy[copies] = copies[0]
    return [first_copy[column_ids] for column_ids in ids]


def _is_file(reference: Reference) -> bool:
    return isinstance(reference, str) and not reference.endswith("]")


def _full_names(root: StoragePath, column: pa.ChunkedArray) -> pa.Array:
    """Paths from the top or, where the table holds the bytes, their digests."""
    values = column.combine_chunks()
    if not holds_text(column):
        digests = [hashlib.blake2b(content, digest_size=16).digest() for content in values.to_pylist()]
        return pa.array(digests, pa.large_binary())
    prefix, separator = (pa.scalar(text, values.type) for text in (root.path, "/"))
    if pc.any(pc.match_substring_regex(values, r"^/|\.\./")).as_py():
        return pa.array([(root / path).path for path in values.to_pylist()], pa.large_binary())
    return pc.binary_join_element_wise(prefix, values, separator).cast(pa.large_binary())


def _copies(files: dict[int, StoragePath]) -> list[list[int]]:
    """Few files are read: only those of one size, and at first only a little of each."""
    sizes = _sizes(files)
    # In object storage each read is a request, so there a copy must also have kept its name.
    groups = _split_by([files], lambda i: i in sizes and (sizes[i], "" if files[i].is_local else files[i].name))
    for length in (_FIRST_PASS_BYTES, _SECOND_PASS_BYTES):
        suspects = [i for group in groups for i in group]
        chunks = [suspects[start : start + _FILES_PER_THREAD] for start in range(0, len(suspects), _FILES_PER_THREAD)]
        digests = on_all_cores(
            lambda chunk, length=length: {i: _digest(files[i], sizes[i], length) for i in chunk}, chunks
        )
        groups = _split_by(groups, {i: digest for chunk in digests for i, digest in chunk.items()}.get)
    return groups


def _split_by(groups: Iterable[Iterable[int]], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Splits the groups by a key, and keeps those of several. A false key matches nothing."""
    split: list[list[int]] = []
    for group in groups:
        by_key = defaultdict(list)
        for i in group:
            by_key[key(i)].append(i)
        split += [members for value, members in by_key.items() if value and len(members) > 1]
    return split


def _sizes(files: dict[int, StoragePath]) -> dict[int, int]:
    by_store = defaultdict(list)
    for i, file in files.items():
        by_store[file.at("" if file.is_local else file.path.partition("/")[0])].append(i)
    sizes: dict[int, int] = {}
    for store, members in by_store.items():
        member_sizes = store.sizes([files[i].path for i in members])
        sizes |= {i: size for i, size in zip(members, member_sizes, strict=True) if size}
    return sizes


def _digest(file: StoragePath, size: int, length: int) -> bytes | None:
    """Of a long video, its two ends stand for the whole."""
    with contextlib.suppress(OSError), samples.opened_lazily(file.parent, file.name) as opened:
        start = opened.read(length)
        opened.seek(max(len(start), size - length))
        return hashlib.blake2b(start + opened.read(length)).digest()
    return None
