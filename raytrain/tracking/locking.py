"""One writer per run or sweep folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from raytrain.errors import InputError
from raytrain.storage import Place


@contextlib.contextmanager
def locked(folder: Place) -> Iterator[None]:
    """Keep other processes out of a folder. The system frees the lock however this one ends."""
    try:
        Path(folder.path).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(Path(folder.path, ".lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another process is writing to {folder}; wait for it, or choose another --out") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; choose another --out") from None
    with lock:
        yield
