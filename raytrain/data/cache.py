"""Decoded pixels on each machine's disk, filled by whichever process needs them first.

A cache file holds one stamp per row, then the rows' pixels. An entry counts only while its stamp is its source file's.
Every writer of an entry writes the same bytes, so processes share a file without a lock.
"""

import contextlib
import mmap
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from raytrain.data.decoders import Pixels
from raytrain.data.fields import Field
from raytrain.plan.seeds import Indices

VERSION = 2  # raise it when a built-in decoder's pixels change
_STAMP_BYTES = 8
_KEEP_FREE = 1 << 30

_mapped: dict[Path, mmap.mmap] = {}  # mapping a file again would fault every page in again


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raytrain")
    return Path(os.environ.get("RAYTRAIN_CACHE") or default)


@dataclass(frozen=True)
class Cache:
    """The first `capacity` rows of one file column."""

    key: int
    capacity: int
    field: Field
    budget: int
    """Bytes that all cache files on a machine may take together."""

    @staticmethod
    def row_bytes(field: Field) -> int:
        return field.nbytes + _STAMP_BYTES

    @property
    def path(self) -> Path:
        return cache_folder() / f"v{VERSION}-{self.key:016x}-{self.capacity}.pixels"

    def holds(self, rows: Indices, stamps: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self._held(self._map(), rows, stamps)

    def get(self, rows: Indices, stamps: NDArray[np.int64]) -> tuple[NDArray[np.bool_], Pixels | None]:
        """Which rows the cache holds and, if any, an array for all rows in which those have their pixels."""
        mapping = self._map()  # one mapping for both, since it outlives its file's eviction
        held = self._held(mapping, rows, stamps)
        if mapping is None or not held.any():
            return held, None
        stored = self.field.view(mapping, self.capacity, offset=self.capacity * _STAMP_BYTES)
        return held, stored.take(rows, axis=0, mode="clip")

    def put(self, rows: Indices, stamps: NDArray[np.int64], pixels: Pixels) -> None:
        fitting = np.flatnonzero(rows < self.capacity)
        if not len(fitting):
            return
        # A full disk or an evicted file only costs speed: the rows are decoded again next time.
        with contextlib.suppress(OSError), open(self.path, "r+b") as file:
            for index in fitting:
                file.seek(self.capacity * _STAMP_BYTES + int(rows[index]) * pixels[index].nbytes)
                file.write(pixels[index].data)
            file.flush()
            os.fsync(file.fileno())  # after a power cut, no stamp may vouch for pixels that were lost
            for index in fitting:
                os.pwrite(file.fileno(), stamps[index].tobytes(), int(rows[index]) * _STAMP_BYTES)

    def _held(self, mapping: mmap.mmap | None, rows: Indices, stamps: NDArray[np.int64]) -> NDArray[np.bool_]:
        if mapping is None:
            return np.zeros(len(rows), bool)
        stored = np.frombuffer(mapping, np.int64, self.capacity)
        return np.asarray((rows < self.capacity) & (stamps != 0) & (stored.take(rows, mode="clip") == stamps))

    def _map(self) -> mmap.mmap | None:
        path = self.path
        if self.capacity and not (path in _mapped and path.exists()):
            for evicted in [known for known in list(_mapped) if not known.exists()]:
                _mapped.pop(evicted, None)
            with contextlib.suppress(OSError):
                _mapped[path] = self._open()
        return _mapped.get(path)

    def _open(self) -> mmap.mmap:
        size = self.capacity * self.row_bytes(self.field)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.parent / "lock"):
            if not self.path.exists():
                _evict(self.path.parent, self.budget - size)
                if shutil.disk_usage(self.path.parent).free < size + _KEEP_FREE:
                    raise OSError("the cache would fill the disk")
            self.path.touch()
            with self.path.open("r+b") as file:
                file.truncate(size)
                return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)


def _evict(folder: Path, allowed: int) -> None:
    """Delete the files opened longest ago until the rest fit in `allowed` bytes."""
    for path in sorted(folder.glob("v*.pixels"), key=lambda path: -path.stat().st_mtime_ns):
        allowed -= path.stat().st_size
        if allowed < 0:
            path.unlink()
