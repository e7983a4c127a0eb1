"""What a format is, and the pieces that layouts have in common."""

import csv
import fnmatch
import glob
import math
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, TypeVar

import pyarrow as pa
from pydantic import Field, field_validator

from raytrain.data.decoders import UNREADABLE
from raytrain.data.reader import refuse_unreadable
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.finding.folder_names import SplitName
from raytrain.formats.finding.splits import by_split, named_split, refuse_rival_folders, split_entry
from raytrain.formats.names import refusing_undecodable_names
from raytrain.formats.own_outputs import without_own_outputs
from raytrain.host import on_all_cores
from raytrain.recipe.fields import Location, OneOrMore
from raytrain.recipe.task_spec import DataSpec
from raytrain.storage import StoragePath

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".mpo"),
)
UNOPENED_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"),
    *(".dcm", ".dicom", ".exr", ".hdr", ".j2k", ".jp2", ".jpe", ".jxl", ".pbm", ".pcx", ".pnm", ".psd", ".svg", ".tga"),
    *(".3gp", ".flv", ".m2ts", ".mts", ".ogv"),
)
"""Pictures and videos that are not read, and so must be reported."""
ANY_IMAGE_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
HELD_OUT = "none"
IF_VALIDATION = "If it is for validation, set val: none under data to hold out some training samples instead"
_LEGACY_SPLITS = (("train", "training"), ("val", "valid", "validation"))
_EMPTY_FIELD = re.compile(r"(?:^|[,;]\s*)[,;]\s*[^\s,;]")
T = TypeVar("T")


class Format(DataSpec):
    """A dataset layout. Its fields are the keys under a task's `data`."""

    def read(self) -> Dataset:
        raise NotImplementedError

    def survey(self) -> Dataset:
        """For `init`, which counts and measures the samples. A format that is slow to read may give only `image`."""
        return self.read()

    def refuse_unreadable(self, faults: Sequence[str], readable: Sequence[object]) -> None:
        """For a format that `opens_files`."""
        if not (self.skip_unreadable and readable):
            refuse_unreadable(faults)


class FolderFormat(Format):
    root: Location
    """The dataset's folder."""
    train: str | None = None
    """The folder or list to train on, where it has not the layout's usual name."""
    val: str | None = None
    """The same for validation, such as `test`. With `none`, a share of the training samples is held out."""
    exclude: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Files and folders within `root` to leave out, as patterns such as `drafts` or `*.xml`. They are not reported."""

    @field_validator("root")
    @classmethod
    def _is_utf8(cls, root: str) -> str:
        with refusing_undecodable_names():
            return root.encode().decode()

    def folder(self) -> StoragePath:
        root = StoragePath.parse(self.root)
        if not root.is_folder():
            raise InputError(f"root {root} is not a folder")
        return root

    def without_excluded(self, root: StoragePath, paths: Sequence[str]) -> Sequence[str]:
        if not self.exclude:
            return paths
        names = [pattern.replace("\\", "/").removeprefix("./").rstrip("/") for pattern in self.exclude]
        patterns = [form for name in names for form in (glob.escape(name), name)]  # a name may hold brackets
        excluded = re.compile("|".join(fnmatch.translate(f"{pattern}/*") for pattern in patterns), re.IGNORECASE)
        return [path for path in paths if not excluded.match(f"{root.relative(path)}/")]

    def all_files(self, root: StoragePath) -> Sequence[str]:
        return self.without_excluded(root, files_in(root, ("",)))

    def named_files(
        self, root: StoragePath, files: Sequence[str], given: str, by_file_name: bool = False, what: str = "split"
    ) -> list[str]:
        """Those that a key such as `val` means."""
        if not (matches := named_split(root, files, given, by_file_name)):
            raise InputError(f"{root} has no {what} '{given}' among {some([root.relative(path) for path in files])}")
        return matches

    def splits(
        self,
        parent: StoragePath,
        suffixes: Sequence[str] = ("",),
        usual: Sequence[Sequence[str]] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> tuple[StoragePath | None, StoragePath | None]:
        """The training and validation folders or lists in `parent`. Their names may leave out one of `suffixes`.

        `usual` is for a layout with names of its own: those of each split, the preferred one first.
        """
        usual = usual or (_LEGACY_SPLITS if self.legacy_layout else None)

        def find(given: str | None, split: SplitName, names: Sequence[str]) -> StoragePath | None:
            if given == HELD_OUT:
                return None
            if not (given or usual):
                return split_entry(parent, split, suffixes)
            names = [(aliases or {}).get(given, given).lower()] if given else names
            by_name = child(parent, *(name + suffix for name in names for suffix in suffixes))
            candidates = [by_name, parent / given, StoragePath.parse(self.root) / given] if given else [by_name]
            found = next((path for path in candidates if path and (path.is_file() or path.is_folder())), None)
            if given and not found:
                raise InputError(f"{parent} has no split '{given}'; it holds {_listing(parent)}")
            return found

        train_names, val_names = usual or ((), ())
        return find(self.train, "train", train_names), find(self.val, "val", val_names)

    def splits_by_word(self, root: StoragePath, files: Sequence[str]) -> tuple[list[str], list[str]]:
        """Of files that each hold many samples, by a word in their paths. A file without any such word trains."""
        groups = _by_legacy_word(root, files) if self.legacy_layout else by_split(root, files, by_file_name=True)

        def named(given: str) -> list[str]:
            return [(root / given).path] if (root / given).is_file() else self.named_files(root, files, given, True)

        train = named(self.train) if self.train else sorted([*groups.get("train", ()), *groups.get(None, ())])
        val = [] if self.val == HELD_OUT else named(self.val) if self.val else groups.get("val", [])
        return [path for path in train if path not in val], val

    def splits_by_folder(self, root: StoragePath, files: Sequence[str]) -> tuple[list[str], list[str]]:
        """Of images, by the folders that they lie in at any depth. Without a training folder, all others train."""
        groups = by_split(root, files)

        def find(given: str | None, split: SplitName) -> list[str]:
            if given:
                return [] if given == HELD_OUT else self.named_files(root, files, given)
            refuse_rival_folders(root, groups.get(split, ()), split)
            return groups.get(split, [])

        train, val = find(self.train, "train"), find(self.val, "val")
        train = train or sorted(set(groups.get(None, ())) - set(val))
        if files and not train:
            raise InputError(f"{root} has no training split beside {root.relative(files[0])}. Name one with train")
        return train, val

    def refuse_unused_validation(self, root: StoragePath, files: Sequence[str], trained: Collection[str]) -> None:
        """For a dataset in which no validation split was found. `files` are all its images and labels."""
        if self.val is not None or self.legacy_layout:
            return
        if unused := sorted(set(by_split(root, files).get("val", ())) - set(trained)):
            raise InputError(
                f"{root} has validation files that the format {self.format} cannot use, since they lack their labels "
                f"or images: {some([root.relative(path) for path in unused], 3)}. Add those, or set val: none under "
                "data to hold out some training samples instead"
            )
        for parent in filter(None, (root, child(root, "images"))):
            if parent.is_folder() and (folder := split_entry(parent, "val")) and not files_in(folder, ("",)):
                raise InputError(f"{folder} is empty. Fill it, or set val: none under data")

    def wrong_layout(self, expected: str) -> InputError:
        root = StoragePath.parse(self.root)
        return InputError(f"{root} is not in the {self.format} layout: expected {expected}, found {_listing(root)}")


def _by_legacy_word(root: StoragePath, files: Sequence[str]) -> dict[SplitName | None, list[str]]:
    groups: dict[SplitName | None, list[str]] = {}
    for path in files:
        words = set(re.split(r"[^a-z]+", root.relative(path).lower()))
        split: SplitName = "val" if words & set(_LEGACY_SPLITS[1]) else "test" if "test" in words else "train"
        groups.setdefault(split, []).append(path)
    return groups


def _listing(folder: StoragePath) -> str:
    return some([entry.name for entry in folder.children()], 8) or "nothing"


def is_stray(relative_path: str) -> bool:
    """Hidden files and folders, and what operating systems leave beside a user's own."""
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in relative_path.split("/"))


def files_in(folder: StoragePath, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    start = len(folder.path) + 1
    paths = without_own_outputs(folder, folder.files())
    return [path for path in paths if path.lower().endswith(suffixes) and not is_stray(path[start:])]


def having(files: Sequence[str], suffixes: tuple[str, ...]) -> list[str]:
    return [path for path in files if path.lower().endswith(suffixes)]


def in_folder(root: StoragePath, files: Sequence[str], *names: str) -> list[str]:
    """The files below a folder of the first of `names` that there is, at any depth and in any letter case."""
    start = len(root.path)
    folders = {path.rpartition("/")[0] for path in files}
    for name in names:
        if inside := {folder for folder in folders if f"/{name.lower()}/" in f"{folder[start:].lower()}/"}:
            return [path for path in files if path.rpartition("/")[0] in inside]
    return []


def child(folder: StoragePath, *names: str) -> StoragePath | None:
    """The first of `names` that the folder holds, in any letter case."""
    children = {entry.name.lower(): entry for entry in folder.children()}
    return next((children[name] for name in names if name in children), None)


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def lines_of(file: StoragePath) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list, without blank ones and # comments."""
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if line.strip().strip(' \t,;"') and not line.lstrip().startswith("#"):
            yield number, line.strip()


def fields_of(file: StoragePath) -> Iterator[tuple[str, list[str]]]:
    """Each line's file and number, for errors, and its fields. Spaces, tabs, commas and semicolons all separate."""
    name = str(file)
    for number, line in lines_of(file):
        where = f"{name}, line {number}"
        if "," in line or ";" in line:
            if _EMPTY_FIELD.search(line):
                raise InputError(f"{where}: a field is empty")
            if re.search(r"\d,\d", line) and re.search(r"\d[\s;]+[-\d]", line):
                raise InputError(f"{where}: commas beside other separators may be decimal ones; write 10.5, not 10,5")
        yield where, line.replace(",", " ").replace(";", " ").replace('"', "").split()


def csv_fields(text: str, separator: str) -> list[str]:
    """The fields that are not empty."""
    return [field.strip() for field in next(csv.reader([text.strip()], delimiter=separator), []) if field.strip()]


def numbers_of(fields: Sequence[str], where: str) -> list[float]:
    try:
        numbers = [float(field) for field in fields]
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{where}: a number is not finite")
    return numbers


def text_column(values: Sequence[str | None]) -> pa.Array:
    return pa.array(values, pa.large_string())


def file_column(files: Sequence[str | bytes]) -> pa.Array:
    """Paths, or the files' own bytes."""
    return pa.array(files, pa.large_binary() if isinstance(files[0], bytes) else pa.large_string())


def path_column(root: StoragePath, paths: Sequence[str]) -> pa.Array:
    """Paths are stored relative to the root, so that they are short and the same on every machine."""
    return text_column([root.relative(path) for path in paths])


def each_readable(work: Callable[[int], T], names: Sequence[object], unreadable: list[str]) -> list[T]:
    """`work` for each index, on all cores. A file that it cannot read is added to `unreadable`."""

    def attempt(index: int) -> T | str:
        try:
            return work(index)
        except UnicodeEncodeError:  # of its name, which is refused as such
            raise
        except UNREADABLE as error:
            return f"{names[index]}: {getattr(error, 'strerror', None) or error}"

    results = on_all_cores(attempt, range(len(names)))
    unreadable += [result for result in results if isinstance(result, str)]
    return [result for result in results if not isinstance(result, str)]
