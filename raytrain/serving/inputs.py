"""Files, folders, globs and lists become inputs with distinct names."""

import collections
import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raytrain.data.media.video import VIDEO_SUFFIXES
from raytrain.errors import InputError
from raytrain.formats.base import IMAGE_SUFFIXES, UNOPENED_SUFFIXES, files_in, is_stray, lines_of, stem
from raytrain.formats.inventory import unopened_among
from raytrain.serving.outputs import OutputFolder, real_path
from raytrain.storage import StoragePath

_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *UNOPENED_SUFFIXES)
_UNOPENED = "raytrain does not open its kind of file; save it as JPEG, PNG or MP4"
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json")
_PATH = rf"""["']?(.+?(?:{"|".join(map(re.escape, _SUFFIXES))}))(?=$|["'\s,;|])"""
_LISTED = re.compile(rf"""(?i)(?:\{{.*"raw_file":\s*)?{_PATH}""")


class Input(NamedTuple):
    file: StoragePath
    name: str
    """Its path from the folder that holds all the inputs, without the suffix unless that tells two apart."""
    is_video: bool


@dataclass
class FoundInputs:
    inputs: list[Input] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Files that cannot be inputs, each with the cause."""
    absent: list[StoragePath] = field(default_factory=list)
    """The arguments under which there is no file."""
    earlier_predictions: int = 0
    """How many files were left out for being those."""


def find_inputs(given: Sequence[str | os.PathLike[str]], outputs: OutputFolder, only_videos: bool) -> FoundInputs:
    """With `only_videos`, the pictures in a folder are one video's frames."""
    result, groups = FoundInputs(), []
    predictions = {real_path(file) for file in outputs.recorded()}
    for argument in map(StoragePath.parse, given):
        base, files = _expand(argument) if _is_utf8(argument) else (argument.parent, [argument])
        faults = [_name_fault(file) for file in files if not _is_utf8(file)]
        result.faults += faults
        files = list(filter(_is_utf8, files))
        unopened = set(unopened_among([file.path for file in files if file != argument]))
        result.faults += [f"{file}: {_UNOPENED}" for file in files if file.path in unopened]
        files = [file for file in files if not file.path.lower().endswith(UNOPENED_SUFFIXES) or file == argument]
        if predictions and (earlier := {file for file in files if real_path(file) in predictions}):
            # A search of a folder that holds --out comes upon them. Anything else asks for them.
            if argument.is_file() or not f"{real_path(outputs.root)}/".startswith(f"{real_path(base)}/"):
                raise InputError(f"{argument} is an input, and an earlier prediction in --out; choose another --out")
            files = [file for file in files if file not in earlier]
            result.earlier_predictions += len(earlier)
        if not (faults or unopened or any(file.is_file() for file in files)):
            result.absent.append(argument)
        if only_videos:
            files = [file if _is_video(file) or not file.is_file() else file.parent for file in files]
        groups.append((base, files))
    result.inputs = _named(groups, only_videos)
    return result


def _is_utf8(file: StoragePath) -> bool:
    """Python reads the other bytes of a name as surrogates, which neither pyarrow nor a Parquet table takes."""
    return not re.search("[\ud800-\udfff]", file.path)


def _name_fault(file: StoragePath) -> str:
    return f"{os.fsencode(str(file)).decode(errors='backslashreplace')}: its name is not UTF-8; rename it"


def _named(groups: Sequence[tuple[StoragePath, list[StoragePath]]], only_videos: bool) -> list[Input]:
    files = list(dict.fromkeys(file for _, group in groups for file in group))
    folders = [f"/{base.path}" for base, group in groups if group]
    folders += {f"/{posixpath.dirname(file.path)}" for file in files}
    start = len(posixpath.commonpath(folders or ["/"]).strip("/"))
    paths = [file.path.lstrip("/")[start:].lstrip("/") for file in files]
    stems = collections.Counter(stem(path).lower() for path in paths)
    inputs, taken = [], set()
    for file, path in zip(files, paths, strict=True):
        name = stem(path) if stems[stem(path).lower()] == 1 else path
        while name.lower() in taken:  # some disks do not tell letter cases apart
            name += "_"
        taken.add(name.lower())
        inputs.append(Input(file, name, only_videos or _is_video(file)))
    return inputs


def _is_video(file: StoragePath) -> bool:
    return file.path.lower().endswith(VIDEO_SUFFIXES)


def _expand(argument: StoragePath) -> tuple[StoragePath, list[StoragePath]]:
    """The folder that an argument's files are relative to, and those files."""
    if argument.is_folder():
        try:
            return argument, [argument.at(path) for path in files_in(argument, _SUFFIXES)]
        except OSError as error:
            raise InputError(f"cannot list {error.filename or argument}: {error.strerror or error}") from None
    if argument.is_file() and argument.name.lower().endswith(_LIST_SUFFIXES):
        return _listed(argument)
    if argument.is_file() or not glob.has_magic(argument.path):
        return argument.parent, [argument]  # if it is missing, it is named with the unreadable ones
    base = argument.at(posixpath.dirname(re.split(r"[*?\[]", argument.path)[0]))
    if not argument.is_local:
        raise InputError(f"{argument}: patterns work only on a disk; give the folder {base} or a list of files")
    paths = sorted(glob.glob(argument.path, recursive=True))
    wanted = [path for path in paths if path.lower().endswith(_SUFFIXES) and not is_stray(base.relative(path))]
    return base, [file for file in map(argument.at, wanted) if not os.path.isdir(file.path)]


def _listed(file: StoragePath) -> tuple[StoragePath, list[StoragePath]]:
    """A dataset's list. Its paths are relative to its folder, the one above (CULane) or one beside it (UCF101)."""
    paths = []
    for index, (number, line) in enumerate(lines_of(file)):
        if match := _LISTED.match(line.replace("\\/", "/").replace("\\", "/")):
            paths.append(match[1])
        elif index or "/" in line:  # else a header
            raise InputError(f"{file}, line {number}: expected the path of an image or video, not '{line[:200]}'")
    for base in _folders_near(file) if paths else ():
        if any((base / path.lstrip("/")).is_file() for path in paths[:20]):
            return base, [base / path.lstrip("/") for path in paths]
    files = [file.parent / path for path in paths]
    return files[0].parent if files else file.parent, files


def _folders_near(file: StoragePath) -> Iterator[StoragePath]:
    above = file.parent.parent
    yield from (file.parent, above)
    yield from above.folders() if len(above.children()) < 10 else ()
