"""Sample tables, and the files that they point to.

A table has one row per sample. A file column holds, per row, a path, a box in an image, a cell of a Parquet
file, or the bytes themselves.
"""

import functools
import io
import math
import os
import re
import stat
import zlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from raytrain.data.decoders import MAX_PIXELS, UNREADABLE, MaskCoding, open_rgb, upright_size
from raytrain.data.media.headers import HEAD_BYTES, plain_size
from raytrain.data.media.video import VIDEO_SUFFIXES
from raytrain.plan.seeds import key_of
from raytrain.storage import StoragePath

Reference = str | bytes
_INCIDENTAL = {b"raytrain": b"incidental"}
_CELL = re.compile(r"(?P<path>.*)\[(?P<column>[^\[\]]*):(?P<group>\d+):(?P<row>\d+)\]")
_CROP = re.compile(r"(?P<path>.*)\[(?P<box>\d+,\d+,\d+,\d+)\]")


@dataclass(frozen=True)
class Dataset:
    """What a format found."""

    root: StoragePath
    """Paths in the tables count from here."""
    train: pa.Table
    val: pa.Table | None = None
    masks: MaskCoding | None = None
    classes: Mapping[str, int] = field(default_factory=dict)
    """Where the layout lists its classes: their names in its order, each with the number that it gives them."""
    unreadable: Sequence[str] = ()
    """Files that the format had to open and could not, each with the cause. They are not in the tables."""
    unlabelled: Sequence[str] = ()
    """Images that are left out of the tables, because they have no label file."""
    unfit_keys: Sequence[str] = ()
    """Errors about keys that do not fit these files. They stop training, but a trained model may be scored here."""
    notes: Sequence[str] = ()
    """What the format settled by itself and the user should hear, such as how many boxes it cut."""
    files_read: Set[str] = frozenset()
    """The paths of the files that the format opened. They are noted as it reads."""


def sample_count(table: pa.Table | None) -> int:
    """Of a format's table, as a user counts them: images or videos, and not the clips or patches that are drawn."""
    if table is None:
        return 0
    has_patches_of_photos = "keypoint" in table.column_names and not (table["cell"].to_numpy() >= 0).any()
    return len(table["image"].unique()) if has_patches_of_photos else len(table)


def array_column(values: np.ndarray) -> pa.Array:
    """Each row's numbers, flattened, as one value."""
    return pa.FixedSizeListArray.from_arrays(values.ravel(), math.prod(values.shape[1:]))


def array_of(table: pa.Table, column: str) -> np.ndarray:
    """Undoes `array_column`."""
    return np.asarray(table[column].combine_chunks().flatten().to_numpy()).reshape(len(table), -1)


def cell_reference(path: str, column: str, row_group: int, row: int) -> str:
    return f"{path}[{column}:{row_group}:{row}]"


def is_cell(reference: Reference) -> bool:
    return isinstance(reference, str) and bool(_as_part(reference, _CELL))


def crop_reference(path: str, box: Sequence[int]) -> str:
    return f"{path}[{','.join(map(str, box))}]"


def load(root: StoragePath, reference: Reference) -> bytes:
    if isinstance(reference, bytes):
        return reference
    if crop := _as_part(reference, _CROP):
        left, top, right, bottom = map(int, crop["box"].split(","))
        _picture(root / crop["path"]).crop((left, top, right, bottom)).save(buffer := io.BytesIO(), "PPM")
        return buffer.getvalue()
    if cell := _as_part(reference, _CELL):
        content = _row_group(root / cell["path"], cell["column"], int(cell["group"]))[int(cell["row"])].as_py()
        return bytes((content["bytes"] if isinstance(content, dict) else content) or b"")
    return (root / reference).read_within()


def opened(root: StoragePath, reference: Reference) -> IO[bytes]:
    """Only a video may be of any length."""
    is_video = isinstance(reference, str) and reference.lower().endswith(VIDEO_SUFFIXES)
    return (root / str(reference)).open() if is_video else io.BytesIO(load(root, reference))


def opened_lazily(root: StoragePath, reference: Reference) -> IO[bytes]:
    """For reading a header: a whole file is not loaded."""
    if isinstance(reference, bytes) or reference.endswith("]"):
        return io.BytesIO(load(root, reference))
    file = root / reference
    return open(file.path, "rb") if file.is_local else file.open()


def picture_size(root: StoragePath, reference: Reference) -> tuple[int, int] | None:
    """Height and width, or None for what is no readable picture."""
    try:
        with opened_lazily(root, reference) as file:
            size = plain_size(file.read(HEAD_BYTES))
            return size if size and 0 < math.prod(size) <= MAX_PIXELS else upright_size(file)
    except UNREADABLE:
        return None


def file_of(root: StoragePath, reference: Reference) -> StoragePath | None:
    if isinstance(reference, bytes):
        return None
    part = _as_part(reference, _CELL) or _as_part(reference, _CROP)
    return root / (part["path"] if part else reference)


def stamps_of(root: StoragePath, references: Sequence[Reference]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Per file, two numbers that change with its content, and are 0 for a missing one.

    The first is of its size and time, which a copy can keep. The second, for the cache, also changes when another file
    of that size and time takes its place.
    """
    _row_group.cache_clear()
    _picture.cache_clear()
    if references and isinstance(references[0], bytes):
        stamps = np.array([key_of(len(content), zlib.crc32(content)) for content in references], np.int64)  # type: ignore[arg-type]
        return stamps, stamps
    paths = {name: file.path for name in dict.fromkeys(references) if (file := file_of(root, name))}
    distinct = list(set(paths.values()))
    if root.is_local:
        by_path = {path: _local_stamps(path) for path in distinct}
    else:  # an object that is moved gets a new time
        versions = zip(distinct, root.versions(distinct), strict=True)
        by_path = {path: (key_of(version) if version else 0,) * 2 for path, version in versions}
    pairs = np.array([by_path[paths[reference]] for reference in references], np.int64).reshape(-1, 2)
    return pairs[:, 0].copy(), pairs[:, 1].copy()


def _local_stamps(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except PermissionError:
        raise
    except (OSError, ValueError):
        return 0, 0
    if not stat.S_ISREG(status.st_mode):
        return 0, 0
    stamp = key_of(f"{status.st_size}:{status.st_mtime_ns}")
    return stamp, hash((stamp, status.st_ino, status.st_ctime_ns))  # the hash of integers is the same in every process


def fingerprint(table: pa.Table) -> int:
    """Changes when any value in the table does."""
    checksum = 0
    for start in range(0, len(table), 1 << 18):
        # `take` writes the values afresh, free of the slicing and chunking that made the table.
        piece = table.slice(start, 1 << 18)
        piece = piece.take(np.arange(len(piece))).combine_chunks()
        for column in piece.columns:
            for buffer in column.chunk(0).buffers()[1:]:
                checksum = zlib.crc32(buffer or b"", checksum)
    return key_of(len(table), checksum)


def split_fingerprint(train: pa.Table, val: pa.Table) -> int:
    def essential(table: pa.Table) -> pa.Table:
        return table.drop_columns([field.name for field in table.schema if field.metadata == _INCIDENTAL])

    return key_of(fingerprint(essential(train)), fingerprint(essential(val)))


def with_incidental_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    """For what decides neither the weights nor the headline score. A run resumes though such a column has changed."""
    return table.append_column(pa.field(name, values.type, metadata=_INCIDENTAL), values)


def _as_part(reference: str, kind: re.Pattern[str]) -> re.Match[str] | None:
    return kind.fullmatch(reference) if reference.endswith("]") else None


@functools.lru_cache(maxsize=16)
def _picture(file: StoragePath) -> Image.Image:
    image = open_rgb(file.read_within())
    image.load()
    return image


@functools.lru_cache(maxsize=4)
def _row_group(file: StoragePath, column: str, group: int) -> Any:
    import pyarrow.parquet as pq

    with file.open() as opened:
        return pq.ParquetFile(opened).read_row_group(group, [column], use_threads=False).column(0)
