"""Temporary folders that do not outlive their use, even after a kill."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = "raytrain-"
_SECONDS_TO_TAKE_THE_LOCK = 2


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A killed process cannot remove its folder, so the next one does: the system has freed the folder's lock."""
    root = Path(os.environ.get("RAY_TMPDIR", "/tmp"))  # short, because Ray puts sockets below it
    for lock in root.glob(f"{_PREFIX}*/in-use"):
        with contextlib.suppress(OSError):  # in use, or another user's
            if time.time() - lock.stat().st_mtime > _SECONDS_TO_TAKE_THE_LOCK:
                with filelock.FileLock(lock, blocking=False):
                    shutil.rmtree(lock.parent)
    root.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=root, ignore_cleanup_errors=True) as folder,
        filelock.FileLock(Path(folder, "in-use")),
    ):
        yield Path(folder)
