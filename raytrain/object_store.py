"""Requests to object storage. They are retried through an outage, and never publish a part of an object."""

import contextlib
import contextvars
import functools
import io
import posixpath
import random
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from raytrain.errors import InputError, StorageError, redact

T = TypeVar("T")
OUTAGE_SECONDS = 180.0
_MAX_BACKOFF, _SECONDS_AFTER_GIVING_UP = 4.0, 30.0
# pyarrow has one error class for all of these. Whatever is not known to be permanent is retried.
_PERMANENT = re.compile(
    r"ACCESS_DENIED|NO_SUCH_|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND"
    r"|Not a regular file|(?:HTTP status |\] )(?:301|40[0-5])\b"
)
_NO_CONNECTION = re.compile(r"NETWORK_CONNECTION|Fail(?:ed)? to (?:connect|get a new connection)|resolve host")
_is_best_effort = contextvars.ContextVar("is_best_effort", default=False)


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """For work that is repeated or can be done without: a failure of storage ends the block, and nothing else."""
    token = _is_best_effort.set(True)
    try:
        with contextlib.suppress(OSError, StorageError):
            yield
    finally:
        _is_best_effort.reset(token)


class ObjectStore:
    """One bucket or account. Its paths start with the URI's authority, as in `bucket/key`."""

    is_worker_process = False
    """The driver has checked a worker's addresses, so there a first connection that fails is an outage too."""

    def __init__(self, head: str, authority: str, query: str) -> None:
        self._name, self._authority = redact(f"{head}{authority}{query}"), authority
        if head.startswith("s3:"):  # one request for a small object, in place of three
            query = f"{query}{'&' if query else '?'}allow_delayed_open=true"
        self._uri = f"{head}{authority}/{query}"
        self._has_answered = False
        self._gave_up_at = self._warned_at = -float("inf")
        try:
            self._filesystem, root = fs.FileSystem.from_uri(self._uri)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot open {self._name}: {error}") from None
        # Azure's and Hadoop's URIs start with a host, which is no part of the file system's paths.
        self._root = posixpath.join(root, "")

    def info(self, path: str) -> Any:
        return self.retried(lambda: self._filesystem.get_file_info(self._inner(path)))

    def listing(self, path: str, recursive: bool) -> dict[str, Any]:
        selector = fs.FileSelector(self._inner(path), True, recursive)
        infos = self.retried(lambda: self._filesystem.get_file_info(selector))
        return {f"{self._authority}/{info.path.removeprefix(self._root)}": info for info in infos}

    def open(self, path: str) -> Any:
        file = self.retried(lambda: self._filesystem.open_input_file(self._inner(path)))
        return pa.PythonFile(_RetryingFile(file, self), "r")

    def upload(self, path: str, content: Any) -> None:
        with ThreadPoolExecutor(1) as thread:  # on this one, an interrupt would close the stream, which publishes it
            self.retried(lambda: thread.submit(self._put, self._inner(path), content).result())

    def remove(self, path: str, is_folder: bool) -> None:
        delete = self._filesystem.delete_dir if is_folder else self._filesystem.delete_file
        self.retried(lambda: delete(self._inner(path)))

    def retried(self, request: Callable[[], T]) -> T:
        """Raises `OSError` for what is wrong with the object, and `StorageError` once the outage has lasted."""
        started, backoff = time.monotonic(), 0.25
        while True:
            try:
                response = request()
            except OSError as error:
                if _is_permanent(error):
                    self._has_answered = True
                    raise
                self._raise_unless_retryable(error, time.monotonic() - started)
                time.sleep(random.Random().uniform(backoff / 2, backoff))  # so that the workers do not return together
                backoff = min(2 * backoff, _MAX_BACKOFF)
            else:
                self._has_answered = True
                return response

    def _raise_unless_retryable(self, error: OSError, waited: float) -> None:
        now, cause = time.monotonic(), redact(str(error))  # Azure's errors hold the signed URL
        if _is_best_effort.get():
            raise StorageError(f"{self._name} is failing: {cause}") from None
        if _NO_CONNECTION.search(cause) and not (self._has_answered or self.is_worker_process):
            raise InputError(f"cannot reach {self._name}: {cause}") from None
        if waited > OUTAGE_SECONDS or now - self._gave_up_at < _SECONDS_AFTER_GIVING_UP:
            self._gave_up_at = now  # the requests that clean up after this one do not wait again
            raise StorageError(
                f"{self._name} has been failing for {OUTAGE_SECONDS:.0f} s: {cause}. "
                "Once it is back, the same command continues from the last checkpoint"
            ) from None
        if now - self._warned_at > OUTAGE_SECONDS:
            self._warned_at = now
            print(f"{self._name} is failing; trying for up to {OUTAGE_SECONDS:.0f} s. {cause}", file=sys.__stderr__)

    def _put(self, path: str, content: Any) -> None:
        # Opening a blob on Azure empties it at once, while a copy replaces it in one step.
        staged = f"{path}.{uuid.uuid4().hex[:8]}.partial" if self._filesystem.type_name == "abfs" else path
        with self._filesystem.open_output_stream(staged, compression=None) as stream:
            stream.write(content)
        if staged != path:
            self._filesystem.copy_file(staged, path)
            self._filesystem.delete_file(staged)

    def _inner(self, path: str) -> str:
        return (self._root + path.partition("/")[2]).rstrip("/")


store_at = functools.cache(ObjectStore)


def _is_permanent(error: OSError) -> bool:
    wrong_path = FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError
    return isinstance(error, wrong_path) or bool(_PERMANENT.search(str(error)))


class _RetryingFile(io.RawIOBase):
    def __init__(self, file: Any, store: ObjectStore) -> None:
        self._file, self._store, self._position = file, store, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size() - self._position)
        count = left if size < 0 else min(size, left)
        content = self._store.retried(lambda: self._file.read_at(count, self._position)) if count else b""
        self._position += len(content)
        return bytes(content)
