"""Files and folders on a local disk or in object storage, behind one small interface."""

import contextlib
import errno
import json
import mmap
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs

from raytrain.errors import InputError, redact, refuse_newer
from raytrain.object_store import ObjectStore, store_at

Location = str | os.PathLike[str]
PARTIAL = ".partial"
MAX_TEXT_BYTES, MAX_SAMPLE_BYTES = 4 << 30, 1 << 30
# Where `ray job submit --working-dir` unpacks its copy. The path is new for each cluster and each change of the files.
JOB_FOLDER = re.compile(r"/[^\s'\",\[\]{}]*/working_dir_files/[^/\s'\",\[\]{}]+")
_URI = re.compile(r"(?P<head>\w+://(?:[^/:@]*:[^@]*@)?)(?P<path>[^?]*)(?P<query>\?.*)?")
_DISK = fs.LocalFileSystem()
_REMOTE_POLL_SECONDS = 10.0
_read_logs: dict[object, set[str]] = {}


@dataclass(frozen=True, repr=False)
class StoragePath:
    """A path in a file system. It prints without credentials."""

    path: str
    head: str = ""  # "s3://", with the credentials if any; empty for the local disk
    query: str = ""

    @classmethod
    def parse(cls, text: "str | os.PathLike[str]") -> "StoragePath":
        text = os.fspath(text).removeprefix("file://")
        if match := _URI.fullmatch(text):
            return cls(match["path"].rstrip("/"), match["head"], match["query"] or "")
        return cls(os.path.abspath(os.path.expanduser(text)))

    @property
    def is_local(self) -> bool:
        return not self.head

    @property
    def uri(self) -> str:
        return f"{self.head}{self.path}{self.query}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        return self.at(posixpath.dirname(self.path))

    @property
    def _store(self) -> ObjectStore:
        return store_at(self.head, self.path.partition("/")[0], self.query)

    def __setstate__(self, state: dict[str, str]) -> None:
        ObjectStore.is_worker_process = True  # only a driver sends paths, and only to its workers
        vars(self).update(state)

    def __repr__(self) -> str:
        return redact(self.uri)

    def __truediv__(self, name: str) -> "StoragePath":
        return self.at(posixpath.normpath(posixpath.join(self.path, name)))

    def at(self, path: str) -> "StoragePath":
        """Another path in the same file system."""
        return StoragePath(path, self.head, self.query)

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_folder(self) -> bool:
        return bool(self._info().type == fs.FileType.Directory)

    def children(self) -> list["StoragePath"]:
        return [self.at(path) for path in sorted(self._list(recursive=False))]

    def folders(self) -> list["StoragePath"]:
        infos = self._list(recursive=False)
        return [self.at(path) for path in sorted(infos) if infos[path].type == fs.FileType.Directory]

    def files(self) -> list[str]:
        """The path of every file below this folder, sorted. Broken links count, so that they get reported."""
        if self.is_local:
            return sorted(_walk(self.path, {os.path.realpath(self.path)})) if self.is_folder() else []
        return sorted(path for path, info in self._list(recursive=True).items() if info.type != fs.FileType.Directory)

    def versions(self, paths: Sequence[str]) -> list[str | None]:
        """For each path in this file system, text that changes when the file does, or None if it is missing."""
        return [info and f"{info.size}:{info.mtime_ns}" for info in self._file_infos(paths)]

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        return [info and info.size for info in self._file_infos(paths)]

    def _file_infos(self, paths: Sequence[str]) -> list[Any]:
        if self.is_local:
            infos = _DISK.get_file_info(list(paths))
        else:  # one request per thousand files instead of one per file
            folders = {posixpath.dirname(path) for path in paths}
            listed = {path: info for folder in folders for path, info in self.at(folder)._list(recursive=False).items()}
            infos = [listed.get(path) for path in paths]
        return [info if info and info.is_file else None for info in infos]

    def open(self) -> Any:
        self._note_read()
        return _DISK.open_input_file(self.path) if self.is_local else self._store.open(self.path)

    def read(self, start: int = 0) -> bytes:
        file: Any = open(self.path, "rb", buffering=0) if self.is_local else self.open()  # noqa: SIM115
        with file:
            if start:
                file.seek(start if self.is_local else min(start, file.size()))
            return bytes(file.read())

    def read_within(self, most_bytes: int = MAX_SAMPLE_BYTES) -> bytes:
        """For a file that the user gave: by default an image, or something else of one sample."""
        self._note_read()
        file: Any = open(self.path, "rb", buffering=0) if self.is_local else self.open()  # noqa: SIM115
        with file:
            refuse_larger(os.fstat(file.fileno()).st_size if self.is_local else file.size(), most_bytes)
            return bytes(file.read())

    def peek(self, count: int) -> bytes:
        """The first bytes, to tell what a file is. `logging_reads` does not count that."""
        with open(self.path, "rb") if self.is_local else self._store.open(self.path) as file:
            return bytes(file.read(count))

    def read_if_there(self, start: int = 0) -> bytes:
        try:
            return self.read(start)
        except FileNotFoundError:
            return b""

    def relative(self, path: str) -> str:
        """A path of this file system, relative to this folder."""
        inside = path.removeprefix(f"{self.path}/")
        return inside if inside != path else posixpath.relpath(f"/{path}", f"/{self.path}")

    def read_text(self) -> str:
        """The text of a file that the user wrote."""
        try:
            text = self.read_within(MAX_TEXT_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{self} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror or error}") from error
        if "\0" in text:
            raise InputError(f"{self} is not UTF-8 text (it holds zero bytes, as UTF-16 does); save it as UTF-8")
        return text

    def write(self, content: bytes) -> None:
        if not self.is_local:
            self._store.upload(self.path, content)
            return
        with self.writing() as file:
            file.write(content)

    @contextlib.contextmanager
    def writing(self, durable: bool = True) -> Iterator[Any]:
        """Replace the file. A reader finds the old content or the new, never a part; if `durable`, so does a crash."""
        if not self.is_local:
            with tempfile.TemporaryFile() as spool, open(spool.fileno(), "wb", closefd=False) as file:
                yield file
                file.close()
                is_empty = os.fstat(spool.fileno()).st_size == 0
                self._store.upload(self.path, b"" if is_empty else mmap.mmap(spool.fileno(), 0))
            return
        partial = Path(f"{self.path}.{uuid.uuid4().hex[:8]}{PARTIAL}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.is_local:
                (_DISK.delete_dir if self.is_folder() else _DISK.delete_file)(self.path)
            else:
                self._store.remove(self.path, self.is_folder())

    def poll_seconds(self, on_disk: float) -> float:
        """How long to wait between polls of this file: every request to object storage is paid for."""
        return on_disk if self.is_local else _REMOTE_POLL_SECONDS

    def _note_read(self) -> None:
        for paths in tuple(_read_logs.values()):
            paths.add(self.path)

    def _info(self) -> Any:
        return _DISK.get_file_info(self.path) if self.is_local else self._store.info(self.path)

    def _list(self, recursive: bool) -> dict[str, Any]:
        """By path."""
        if self.is_local:
            return {info.path: info for info in _DISK.get_file_info(fs.FileSelector(self.path, True, recursive))}
        return self._store.listing(self.path, recursive)


@contextlib.contextmanager
def logging_reads() -> Iterator[set[str]]:
    """The paths of the user's files that are opened meanwhile, on any thread."""
    key = object()
    try:
        yield _read_logs.setdefault(key, set())
    finally:
        del _read_logs[key]


def _walk(folder: str, ancestors: set[str]) -> Iterator[str]:
    """pyarrow would leave broken links out, and follow a circle of links until every file is listed 40 times."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif (real := os.path.realpath(entry.path)) in ancestors:
            raise InputError(f"{entry.path} leads through a link to a folder that holds it; remove the link")
        else:
            yield from _walk(entry.path, ancestors | {real})


def whole_name(name: str) -> str:
    """The name that a file was to get, if it is one that a kill cut short."""
    return re.sub(rf"\.[0-9a-f]{{8}}\{PARTIAL}$", "", name)


def refuse_larger(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise OSError(errno.EFBIG, f"it has {size:,} bytes, and the limit is {most_bytes >> 30} GB")


@contextlib.contextmanager
def stored_json(file: StoragePath, known_format: int) -> Iterator[dict[str, Any]]:
    """One of raytrain's own files. Whatever goes wrong in taking its content apart is reported as damage."""
    try:
        content = json.loads(file.read())
        refuse_newer(content["format"], known_format, file)
        yield content
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged, or is not raytrain's: {error}") from None


def job_folder() -> str | None:
    """The copy of the working folder that this process runs in, if it is part of a Ray job."""
    match = JOB_FOLDER.match(os.getcwd())
    return match[0] if match else None


def moved_into_job(text: str) -> str:
    """Paths into an earlier Ray job's copy of the working folder now lead into this job's."""
    return JOB_FOLDER.sub(lambda _: job_folder() or os.getcwd(), text)
