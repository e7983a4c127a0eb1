"""Accounts for every file under a dataset's root: those that are not used stop a command, or are named."""

import collections
import itertools
import json
import posixpath
from collections.abc import Sequence

from raytrain import registry
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, FolderFormat, is_stray
from raytrain.formats.finding.folder_names import holds_labels
from raytrain.formats.finding.images import has_label_mark
from raytrain.formats.finding.splits import by_split
from raytrain.formats.inventory import Inventory, is_picture_name, name_of, unopened_among
from raytrain.formats.readings import Reading, parts_of, used_files
from raytrain.formats.unused_files import MAX_OPENED, Unused, unused_files
from raytrain.storage import StoragePath

_LABELLED_BY_PATH = {"image_folder", "image_names", "video_folder"}
_LISTS = ("image_list", "video_list", "table", "parquet")
"""They name all that they use, and their root may be a folder of anything, too large to list at each start."""
_MAX_PATTERNS, _MAX_LISTED = 5, 200_000


def account_for_recipe(readings: Sequence[Reading]) -> list[str]:
    """For the datasets of a recipe, which may well use only one kind of a folder's labels. Returns notes."""
    by_root, lists = collections.defaultdict(list), []
    for part in (part for reading in readings for part in parts_of(reading)):
        spec = part.spec
        if spec.format in _LISTS:
            lists += [part] if sum(len(reading.dataset.train) for reading in readings) <= _MAX_LISTED else []
        elif isinstance(spec, FolderFormat) and spec.format in registry.FORMATS:
            by_root[spec.folder()].append(part)
    used = used_files(readings) if by_root or lists else set()
    notes = list(dict.fromkeys(note for part in lists for note in _beside_listed(part, used)))
    for root, of_root in by_root.items():
        unused = unused_files(Inventory(root), of_root, used)
        formats = {reading.spec.format for reading in of_root}
        notes += _refuse_or_note(root, of_root, unused, refuses_labels=formats <= _LABELLED_BY_PATH)
    return notes


def _beside_listed(reading: Reading, used: set[str]) -> list[str]:
    """Notes on the pictures in the folders that a list draws from."""
    root, spec = reading.dataset.root, reading.spec
    folders = {posixpath.dirname(path) for path in used if path.startswith(f"{root.path}/") and is_picture_name(path)}
    paths = [
        entry.path for folder in sorted(folders) for entry in root.at(folder).children() if not is_stray(entry.name)
    ]
    paths = list(spec.without_excluded(root, paths)) if isinstance(spec, FolderFormat) else paths
    unlabelled = set(map(name_of, reading.dataset.unlabelled))
    pictures = [*filter(is_picture_name, paths), *unopened_among(paths)]
    left_over = [path for path in pictures if path not in used and name_of(path) not in unlabelled]
    return _note("Pictures that no list names", root, left_over)


def account_for_guess(inventory: Inventory, readings: Sequence[Reading], is_chosen: bool) -> list[str]:
    """For the datasets that `init` found in a folder. Unless the user chose them, no label file may be left over."""
    root, unused = inventory.root, unused_files(inventory, readings, used_files(readings))
    formats = {reading.spec.format for reading in readings}
    notes = _refuse_or_note(root, readings, unused, not is_chosen or formats <= _LABELLED_BY_PATH)
    if unused.pictures and not is_chosen:
        _refuse_telling_folders(inventory, readings, unused.pictures)
    if unused.tests:
        test = root.relative(unused.tests[0])
        notes.append(f"The test split is not used, such as {test}. If it has labels, data.val=test validates on it.")
    return notes + _note("Other files that are not used", root, unused.others)


def _refuse_or_note(root: StoragePath, readings: Sequence[Reading], unused: Unused, refuses_labels: bool) -> list[str]:
    formats = some(list(dict.fromkeys(reading.spec.format for reading in readings)))
    if unused.unopened and not all(reading.spec.skip_unreadable for reading in readings):
        raise InputError(
            f"{root} holds pictures of a kind that raytrain does not open, or without their suffix: "
            f"{_listed(root, unused.unopened)}. Save them as JPEG, PNG or MP4, or set skip_unreadable: true under data"
        )
    if unused.labels and refuses_labels:
        raise InputError(
            f"{root} holds label files that {formats} does not read: {_listed(root, unused.labels)}. Choose a format "
            f"that reads them, or set exclude: {exclude_value(root, unused.labels)} under data"
        )
    return [
        *_note("Pictures that cannot be opened, and are skipped", root, unused.unopened),
        *_note("Label files that are not read", root, unused.labels),
        *_note("Pictures or their label files that are not used", root, sorted([*unused.pictures, *unused.left_out])),
    ]


def _refuse_telling_folders(inventory: Inventory, readings: Sequence[Reading], pictures: Sequence[str]) -> None:
    """Unused pictures may be masks, or a split under another name."""
    root, unused_names = inventory.root, set(map(name_of, pictures))
    used_names = {name_of(path) for path in set(inventory.pictures) - set(pictures)}
    folders = {posixpath.dirname(root.relative(path)) for path in pictures}
    if all(map(has_label_mark, pictures)):
        guess = "They are named like masks. If they are the ones to learn, name their folder with masks under data"
    elif any(map(holds_labels, folders)) or 2 * len(unused_names & used_names) > len(unused_names):
        guess = "They may be masks, or copies"
    elif by_split(root, pictures).keys() != {None}:
        guess = "Their folder is named like a split, so their labels may be missing"
    elif len(pictures) > 1 and not all(reading.dataset.val or getattr(reading.spec, "val", 0) for reading in readings):
        guess = "If they are for validation, name their folder val, or name it with val under data"
    else:
        return
    raise InputError(
        f"{root} holds pictures that would not be used: {_listed(root, pictures)}. {guess}. To leave them out, set "
        f"exclude: {json.dumps(_unused_folders(inventory, pictures), ensure_ascii=False)} under data"
    )


def _unused_folders(inventory: Inventory, unused: Sequence[str]) -> list[str]:
    """The highest ones that hold those pictures and no others."""

    def folders(path: str) -> list[str]:
        return list(itertools.accumulate(inventory.root.relative(path).split("/"), posixpath.join))

    one_in_each = {path.rpartition("/")[0]: path for path in set(inventory.pictures) - set(unused)}
    taken = {folder for path in one_in_each.values() for folder in folders(path)}
    return sorted({next(folder for folder in folders(path) if folder not in taken) for path in unused})[:MAX_OPENED]


def _note(what: str, root: StoragePath, paths: Sequence[str]) -> list[str]:
    return [f"{what}, in {root}: {len(paths):,} ({_listed(root, paths)})"] if paths else []


def _listed(root: StoragePath, paths: Sequence[str]) -> str:
    return some([root.relative(path) for path in paths], 4)


def exclude_value(root: StoragePath, paths: Sequence[str]) -> str:
    """A value for `exclude` that covers the paths."""
    relative = [root.relative(path) for path in paths]
    kinds = {posixpath.join(posixpath.dirname(path), f"*{posixpath.splitext(path)[1]}") for path in relative}
    suffixes = {f"*{posixpath.splitext(path)[1]}" for path in relative}
    patterns = sorted(kinds if len(kinds) <= _MAX_PATTERNS else suffixes)
    if len(relative) <= _MAX_PATTERNS or {*patterns} & {"*", *(f"*{suffix}" for suffix in IMAGE_SUFFIXES)}:
        patterns = relative[: _MAX_PATTERNS**2]  # a star also matches folders, and so would match the samples
    return json.dumps(patterns, ensure_ascii=False)
