"""A folder of a command's results. Only a file that raytrain recorded writing there, and that is still as it was
written, is ever replaced or removed.

A record is stored before its files, so a kill leaves no file unrecorded. Each write has a record of its own, since
Ray's workers share no lock and object storage cannot append. They are merged when the command ends.
"""

import collections
import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from raytrain.errors import InputError, some
from raytrain.formats.base import is_stray
from raytrain.formats.own_outputs import RECORD_FORMAT, RECORDS, read_record
from raytrain.storage import PARTIAL, StoragePath, whole_name

_STAGING = ".raytrain/staging"
_CONCURRENT_REQUESTS = 32
_CHUNK_BYTES = 4 << 20
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class OutputFolder:
    """A file's name is its path from `place`."""

    root: StoragePath
    command: str

    def __post_init__(self) -> None:
        with refusing_unwritable(self.root):
            if self.root.is_file():
                raise InputError(f"{self.root} is a file; --out takes a folder")

    def recorded(self) -> list[StoragePath]:
        """The files that this command has written here, whatever has become of them."""
        with refusing_unwritable(self.root):
            return [self.root / name for name in self._checksums(self._record_files(self.command))]

    def foreign(self, names: Iterable[str]) -> list[StoragePath]:
        """The files of these names, or in folders of these names, that raytrain did not write as they are now."""

        def is_foreign(name: str) -> bool:
            written = checksums.get(whole_name(name))
            if not written:
                return not is_stray(name)
            return not name.endswith(PARTIAL) and _checksum_of(self.root / name) not in written

        with refusing_unwritable(self.root):
            files = self._files(names)
            checksums = self._checksums(self._record_files())
            return [self.root / name for name in itertools.compress(files, self._map(is_foreign, files))]

    def claim(self, names: Collection[str]) -> list[StoragePath]:
        """Refuses foreign files under these names, and returns those that this command wrote there earlier."""
        if foreign := self.foreign(names):
            raise InputError(
                f"the results would replace or mix with {some(foreign, 3)}, which raytrain did not write, or has no "
                "record of writing as they are now. Choose another --out, or move those files"
            )
        recorded = {file.path for file in self.recorded()}
        files = [self.root / name for name in self._files(names)]
        return [file for file in files if whole_name(file.path) in recorded]

    def begin(self) -> StoragePath:
        """Shows before the work that the folder can be written to. Returns a new file in it."""
        with refusing_unwritable(self.root):
            (self.root / _STAGING / self.command).remove()  # what a kill left
            return self._record({})

    def remove(self, files: Collection[StoragePath]) -> None:
        """`files` are what `claim` returned. The folders that they leave empty go too."""
        names = {self.root.relative(file.path) for file in files}
        folders = {name[: slash.start()] for name in names for slash in re.finditer("/", name)}
        with refusing_unwritable(self.root):
            self._map(StoragePath.remove, files)
            for folder in (self.root / name for name in sorted(folders, reverse=True)):
                if not folder.files():
                    folder.remove()
        self.merge_records(without=names)

    def write(self, contents: Mapping[str, bytes]) -> None:
        """The names must have been claimed."""
        with refusing_unwritable(self.root):
            if contents:
                self._record({name: [_checksum([content])] for name, content in contents.items()})
            for name, content in contents.items():
                with (self.root / name).writing(durable=False) as file:
                    file.write(content)

    @contextlib.contextmanager
    def staging(self) -> Iterator[StoragePath]:
        """A local folder for files that are too large to hold in memory. At the end they move into this one."""
        with refusing_unwritable(self.root):
            parent = (self.root / _STAGING / self.command).path if self.root.is_local else tempfile.gettempdir()
            os.makedirs(parent, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                staged = StoragePath.parse(folder)
                yield staged
                files = {staged.relative(path): staged.at(path) for path in staged.files()}
                self._record({name: [_checksum_of(file)] for name, file in files.items()})
                self._map(lambda name: _move(files[name], self.root / name), files)

    def merge_records(self, without: Collection[str] = ()) -> None:
        with refusing_unwritable(self.root):
            records = self._record_files(self.command)
            checksums = self._checksums(records)
            self._record({name: sorted(checksums[name]) for name in sorted(checksums.keys() - without)}, durable=True)
            self._map(StoragePath.remove, records)

    def _files(self, names: Iterable[str]) -> list[str]:
        entries = [self.root / name for name in names]
        paths = [path for entry in entries for path in ([entry.path] if entry.is_file() else entry.files())]
        return [self.root.relative(path) for path in paths]

    def _record(self, checksums: Mapping[str, list[str]], durable: bool = False) -> StoragePath:
        record = self.root / RECORDS / self.command / f"{uuid.uuid4().hex}.json"
        with record.writing(durable) as file:
            file.write(json.dumps({"format": RECORD_FORMAT, "files": checksums}).encode())
        return record

    def _record_files(self, command: str = "") -> list[StoragePath]:
        """By default those of every command."""
        return [self.root.at(path) for path in (self.root / RECORDS / command).files() if path.endswith(".json")]

    def _checksums(self, records: Iterable[StoragePath]) -> dict[str, set[str]]:
        """For each name, those of every content that was written under it."""
        checksums = collections.defaultdict(set)
        for record in self._map(read_record, records):
            for name, written in record.items():
                checksums[name].update(written)
        return dict(checksums)

    def _map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            return list((map if self.root.is_local else pool.map)(work, items))


@contextlib.contextmanager
def refusing_unwritable(out: StoragePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot write to {out}: {cause}. Mend that, or write somewhere else") from None


def real_path(file: StoragePath) -> str:
    """The same for every way to one file."""
    return os.path.realpath(file.path) if file.is_local else file.path


def _move(source: StoragePath, target: StoragePath) -> None:
    if target.is_local:
        os.makedirs(target.parent.path, exist_ok=True)
        shutil.move(source.path, target.path)
    else:
        with source.open() as content, target.writing() as file:
            shutil.copyfileobj(content, file, _CHUNK_BYTES)


def _checksum_of(file: StoragePath) -> str:
    with file.open() as opened:
        return _checksum(iter(lambda: opened.read(_CHUNK_BYTES), b""))


def _checksum(chunks: Iterable[bytes]) -> str:
    size = crc = 0
    for chunk in chunks:
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return f"{size}:{crc:08x}"
