"""One writer per run or sweep folder."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from raytrain.background import repeating
from raytrain.errors import InputError
from raytrain.object_store import best_effort
from raytrain.storage import StoragePath

_BEAT_SECONDS = 8.0
_BEATS_TO_EXPIRE = 2
_POLLS_PER_BEAT = 10


@contextlib.contextmanager
def locked(folder: StoragePath, rival: str = "another process is writing to") -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_file_lock(folder / ".lock") if folder.is_local else _lease(folder / ".lock"))
        except TimeoutError:
            raise InputError(f"{rival} {folder}; wait for it, or choose another folder") from None
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror or error}; choose another --out") from None
        yield


def _file_lock(file: StoragePath) -> filelock.BaseFileLock:
    """The system frees it however this process ends."""
    Path(file.parent.path).mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(file.path, blocking=False)


@contextlib.contextmanager
def _lease(file: StoragePath) -> Iterator[None]:
    """Object storage has no locks. The holder keeps rewriting a file; one that stays still was left by a kill."""
    token = uuid.uuid4().hex.encode()
    if previous := file.read_if_there():
        for _ in range(_BEATS_TO_EXPIRE * _POLLS_PER_BEAT):
            time.sleep(_BEAT_SECONDS / _POLLS_PER_BEAT)
            if file.read_if_there() not in (previous, b""):
                raise TimeoutError

    def is_held() -> bool:
        return file.read_if_there().startswith(token)

    def heartbeat() -> None:
        if is_held():
            file.write(token + f" {time.time()}".encode())

    file.write(token)
    time.sleep(_BEAT_SECONDS / _POLLS_PER_BEAT)  # of two that start together, the later write stands
    if not is_held():
        raise TimeoutError
    try:
        with repeating(heartbeat, _BEAT_SECONDS):
            yield
    finally:
        with best_effort():
            if is_held():
                file.remove()
