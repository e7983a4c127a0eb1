"""Accounts for every file under a dataset's root: it is used as an image or a label, or known to be irrelevant."""

import collections
import dataclasses
import io
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from raytrain import registry
from raytrain.data.decoders import UNREADABLE, upright_size
from raytrain.data.parts import MergedDataset, holds_text
from raytrain.data.samples import Dataset, file_of
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, UNOPENED_SUFFIXES, FolderFormat
from raytrain.formats.finding.folder_names import holds_labels, split_in, words_of
from raytrain.formats.finding.splits import by_split
from raytrain.formats.inventory import Inventory, is_irrelevant, name_of, unopened_among
from raytrain.recipe.task_spec import DataSpec
from raytrain.storage import StoragePath, logging_reads

_LABELLED_BY_FOLDER = {"image_folder", "video_folder"}
_LISTS = ("image_list", "video_list", "table", "parquet")
"""They name all that they use, and their root may be a folder of anything, too large to list at each start."""
_BENCHMARKS = (
    *("colmap", "culane", "flickr", "hpatches", "kitti_object", "kitti_road", "lift_h5", "market1501", "mars", "mot"),
    *("phototour", "tusimple", "ucf101"),
)
"""Their downloads hold many further files, such as calibrations and other evaluation protocols."""
_COCO_KINDS = r"(?:keypoints|panoptic|stuff|image_info|densepose|_unlabell?ed)"
_SIDE_FILES = {
    "bdd100k": r"(?:^|/)(?:colormaps|color_labels|polygons|rles|bitmasks|10k|pose_21|(?:ins|pan)_seg|\w+_track_20)/",
    "cityscapes": r"_gt(?:fine|coarse)_|(?:^|/)(?:train_extra|camera|vehicle|disparity|rightimg8bit)/",
    "coco": _COCO_KINDS,
    "coco_captions": _COCO_KINDS,
    "photos": r"(?:^|/)h_?1(?:_|to)\d+p?(?:\.txt)?$",
    "voc": r"(?:^|/)(?:imagesets/|segmentationobject|segmentationclass(?:npy/|aug/|/.*npy$)|labelmap\.txt)",
    "yolo": r"(?:^|/)(?:obj\.data|notes\.json)$",
}
"""What a layout is known to hold beside the labels that are read."""
_FOLDERS_OF_NO_SAMPLES = frozenset(
    {"unlabelled", "unlabeled", "pred", "predict", "prediction", "predictions", "inference", "assets", "docs"}
    | {"visualization", "visualizations", "visualisation", "viz", "vis", "previews", "thumbnails"}
)
_FILE_COLUMNS = ("image", "mask", "files", "flow_x", "flow_y")
_PICTURE, _MAX_PATTERNS = "picture", 5
_MAX_OPENED, _HEADER_BYTES, _FEWEST_OF_ONE_KIND = 200, 1 << 20, 4


@dataclass(frozen=True)
class Reading:
    spec: DataSpec
    dataset: Dataset


@dataclass
class _Unused:
    unopened: list[str] = field(default_factory=list)
    """Pictures that cannot be opened."""
    labels: list[str] = field(default_factory=list)
    """Label files of a kind or a folder that was not read."""
    pictures: list[str] = field(default_factory=list)
    """In folders from which none was read."""
    left_out: list[str] = field(default_factory=list)
    """Pictures and label files among others that were read, as when a list names only some."""
    others: list[str] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)


def with_files_read(read: Callable[[], Dataset]) -> Dataset:
    with logging_reads() as paths:
        dataset = read()
    return dataclasses.replace(dataset, files_read=frozenset(paths))


def account_for_recipe(readings: Sequence[Reading]) -> list[str]:
    """For the datasets of a recipe, which may well use only one kind of a folder's labels. Returns notes."""
    by_root = collections.defaultdict(list)
    for part in (part for reading in readings for part in _parts(reading)):
        spec = part.spec
        if isinstance(spec, FolderFormat) and spec.format in registry.FORMATS and spec.format not in _LISTS:
            by_root[spec.folder()].append(part)
    notes, used = [], _used_files(readings) if by_root else set()
    for root, of_root in by_root.items():
        unused = _unused(Inventory(root), of_root, used)
        formats = {reading.spec.format for reading in of_root}
        notes += _refuse_or_note(root, of_root, unused, refuses_labels=formats <= _LABELLED_BY_FOLDER)
    return notes


def account_for_guess(inventory: Inventory, readings: Sequence[Reading], is_chosen: bool) -> list[str]:
    """For the datasets that `init` found in a folder. Unless the user chose them, no label file may be left over."""
    root, unused = inventory.root, _unused(inventory, readings, _used_files(readings))
    formats = {reading.spec.format for reading in readings}
    notes = _refuse_or_note(root, readings, unused, not is_chosen or formats <= _LABELLED_BY_FOLDER)
    if unused.pictures and not is_chosen:
        _refuse_telling_folders(inventory, readings, unused.pictures)
    if unused.tests:
        test = root.relative(unused.tests[0])
        notes.append(f"The test split is not used, such as {test}. If it has labels, data.val=test validates on it.")
    return notes + _note("Other files that are not used", root, unused.others)


def _refuse_or_note(root: StoragePath, readings: Sequence[Reading], unused: _Unused, refuses_labels: bool) -> list[str]:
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
    if any(map(holds_labels, folders)) or 2 * len(unused_names & used_names) > len(unused_names):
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
    return sorted({next(folder for folder in folders(path) if folder not in taken) for path in unused})[:_MAX_OPENED]


def without_excluded(spec: DataSpec, dataset: Dataset) -> Dataset:
    """For any format, whether or not it looked at `exclude` itself."""
    if not (isinstance(spec, FolderFormat) and spec.exclude and holds_text(dataset.train["image"])):
        return dataset

    def kept(table: pa.Table) -> pa.Table:
        paths = [(file_of(dataset.root, image) or dataset.root).path for image in table["image"].to_pylist()]
        wanted = set(spec.without_excluded(dataset.root, paths))
        return table.filter([path in wanted for path in paths])

    return dataclasses.replace(dataset, train=kept(dataset.train), val=(dataset.val and kept(dataset.val)) or None)


def _parts(reading: Reading) -> list[Reading]:
    if isinstance(dataset := reading.dataset, MergedDataset):
        return [Reading(part.spec, part.header) for part in dataset.parts]
    return [reading]


def _used_files(readings: Iterable[Reading]) -> set[str]:
    used: set[str] = set()
    for reading in readings:
        used |= reading.dataset.files_read
        for part in _parts(reading):
            used |= files_named(part.dataset.root, part.dataset.unlabelled)
            used |= {fault.partition(": ")[0] for fault in part.dataset.unreadable}
        used |= sample_files(reading.dataset)
    return used


def sample_files(dataset: Dataset) -> set[str]:
    """The paths of the images, masks and frames in its tables."""
    files: set[str] = set()
    for table in filter(None, (dataset.train, dataset.val)):
        for column in (table[name] for name in _FILE_COLUMNS if name in table.column_names):
            values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
            if holds_text(values):
                files |= files_named(dataset.root, values.unique().drop_null().to_pylist())
    return files


def files_named(root: StoragePath, references: Iterable[str]) -> set[str]:
    def path_of(reference: str) -> str:
        is_plain = not (reference.startswith("/") or reference.endswith("]") or "./" in reference)
        return f"{root.path}/{reference}" if is_plain else (file_of(root, reference) or root).path

    return set(map(path_of, references))


def _unused(inventory: Inventory, readings: Sequence[Reading], used: set[str]) -> _Unused:
    root, specs = inventory.root, [reading.spec for reading in readings if isinstance(reading.spec, FolderFormat)]
    used_folders = {path.rpartition("/")[0] for path in used}
    paths: Sequence[str] = [path for path in inventory.paths if path not in used and not is_irrelevant(path)]
    for spec in specs:
        paths = spec.without_excluded(root, paths)
    if any(spec.format in _BENCHMARKS for spec in specs):
        beside_samples = {path for path in paths if posixpath.dirname(path) in used_folders}
        return _Unused(unopened=[path for path in unopened_among(inventory.paths) if path in beside_samples])
    by_split_name = _by_split(inventory, [path for path in paths if not _is_aside(root, path, specs, used_folders)])
    unused = _Unused(tests=by_split_name.pop("test", []))
    for split in ("train", "val"):
        if any(getattr(spec, split) for spec in specs):  # the user chose another
            by_split_name.pop(split, None)
    _sort_into(unused, inventory, sorted(path for group in by_split_name.values() for path in group), used)
    if all(reading.dataset.val is not None for reading in readings):  # so lists of the splits add nothing
        lists = set(filter(inventory.is_bare_list, unused.labels[:_MAX_OPENED]))
        unused.labels = [path for path in unused.labels if path not in lists]
        unused.others = sorted({*unused.others, *lists})
    return unused


def _by_split(inventory: Inventory, paths: Sequence[str]) -> dict[str | None, list[str]]:
    """A list or table tells its split by its own name too, and a picture or its label file does not."""
    groups = collections.defaultdict[str | None, list[str]](list)
    for split, members in by_split(inventory.root, paths).items():
        for path in members:
            name = name_of(path)
            groups[split if split or name in inventory.names else split_in(name)].append(path)
    return groups


def _sort_into(unused: _Unused, inventory: Inventory, paths: Sequence[str], used: set[str]) -> None:
    if not paths:
        return
    root, pictures, unopened = inventory.root, set(inventory.pictures), set(unopened_among(inventory.paths))

    def place_of(path: str) -> tuple[str, str]:
        return path.rpartition("/")[0], _PICTURE if path in pictures else posixpath.splitext(path)[1].lower()

    used_in, unused_in = collections.Counter(map(place_of, used)), collections.Counter(map(place_of, paths))

    def group_of(path: str) -> list[str]:
        place = place_of(path)
        is_loose = place[0] == root.path and not used_in[root.path, _PICTURE]  # a logo, say
        if path in pictures:
            return unused.left_out if used_in[place] or is_loose else unused.pictures
        if path in unopened or _is_picture(root.at(path)):
            return unused.others if is_loose else unused.unopened
        if not inventory.is_label_file(path):
            return unused.others
        return unused.left_out if used_in[place] >= _FEWEST_OF_ONE_KIND else unused.labels

    crowds: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        if path in unopened or not path.lower().endswith(UNOPENED_SUFFIXES):  # else its JPEG is beside it
            place = place_of(path)
            group = crowds.get(place) or group_of(path)
            group.append(path)
            if unused_in[place] > _MAX_OPENED:  # one speaks for the others
                crowds[place] = group


def _is_aside(root: StoragePath, path: str, specs: Sequence[FolderFormat], used_folders: set[str]) -> bool:
    relative = root.relative(path)
    if any(re.search(_SIDE_FILES[spec.format], relative.lower()) for spec in specs if spec.format in _SIDE_FILES):
        return True
    words = words_of(posixpath.dirname(relative))
    return posixpath.dirname(path) not in used_folders and not _FOLDERS_OF_NO_SAMPLES.isdisjoint(words)


def _is_picture(file: StoragePath) -> bool:
    try:
        return bool(upright_size(io.BytesIO(file.peek(_HEADER_BYTES))))
    except UNREADABLE:
        return False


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
