"""Finds the training and validation splits: among a folder's entries, or in the paths of files."""

import posixpath
from collections.abc import Mapping, Sequence

from raytrain.errors import InputError, some
from raytrain.formats.finding.folder_names import (
    SplitName,
    holds_labels,
    split_in,
    split_of,
    splits_of_folders,
    words_of,
)
from raytrain.storage import StoragePath


def split_entry(parent: StoragePath, split: SplitName, suffixes: Sequence[str] = ("",)) -> StoragePath | None:
    """The folder, or the file with one of `suffixes`, that is named for the split. The suffix "" stands for folders."""
    folders = [folder for folder in parent.folders() if not holds_labels(folder.name)] if "" in suffixes else []
    endings = tuple(filter(None, suffixes))
    files = [entry for entry in parent.children() if entry.name.lower().endswith(endings)]
    by_folder = entry_named_for(split, {folder: folder.name for folder in folders})
    return by_folder or entry_named_for(split, {file: posixpath.splitext(file.name)[0] for file in files})


def entry_named_for(split: SplitName, names: Mapping[StoragePath, str]) -> StoragePath | None:
    """A plain name such as `train` comes before one such as `cars_train`."""
    names = {path: name for path, name in names.items() if split_in(name) and not name.startswith(".")}
    for siblings in ((), names.values()):
        if matches := [path for path, name in names.items() if split_of(name, siblings) == split]:
            refuse_several(matches, split)
            return matches[0]
    return None


def refuse_several(matches: Sequence[object], split: str) -> None:
    if len(matches) > 1:
        raise InputError(f"{some(matches, separator=' and ')} could each be the {split} split. Name one with {split}")


def by_split(root: StoragePath, paths: Sequence[str], by_file_name: bool = False) -> dict[SplitName | None, list[str]]:
    """By the folders that the files lie in. `by_file_name` is for files that each hold a split's labels."""
    folders = {path: posixpath.dirname(root.relative(path)) for path in paths}
    splits = splits_of_folders(set(folders.values()))
    groups: dict[SplitName | None, list[str]] = {}
    for path, folder in folders.items():
        in_name = split_in(posixpath.splitext(posixpath.basename(path))[0]) if by_file_name else None
        in_folder = splits[folder]
        groups.setdefault(in_name or (in_folder[0] if in_folder else None), []).append(path)
    return groups


def refuse_rival_folders(root: StoragePath, paths: Sequence[str], split: SplitName) -> None:
    """`val` beside `valid` may be a copy of it, or another split altogether."""
    splits = splits_of_folders({posixpath.dirname(root.relative(path)) for path in paths})
    side_by_side: dict[str, list[StoragePath]] = {}
    for folder in sorted({found[1] for found in splits.values() if found}):
        side_by_side.setdefault(posixpath.dirname(folder), []).append(root / folder)
    for folders in side_by_side.values():
        refuse_several(folders, split)


def named_split(root: StoragePath, paths: Sequence[str], given: str, by_file_name: bool = False) -> list[str]:
    """The files that the key `train` or `val` means: by their path, a folder's name, or a word in one."""
    place, wanted = (root / given).path, given.lower().strip("/")

    def searched(path: str) -> str:
        return root.relative(path) if by_file_name else posixpath.dirname(root.relative(path))

    return (
        [path for path in paths if f"{path}/".startswith(f"{place}/")]
        or [path for path in paths if f"/{wanted}/" in f"/{searched(path).lower()}/"]
        or [path for path in paths if f" {' '.join(words_of(given))} " in f" {' '.join(words_of(searched(path)))} "]
    )
