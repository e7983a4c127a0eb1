"""Sorts the files under a dataset's root that no reading used, by what they are."""

import collections
import io
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from raytrain.data.decoders import UNREADABLE, upright_size
from raytrain.formats.base import UNOPENED_SUFFIXES, FolderFormat
from raytrain.formats.finding.folder_names import split_in, words_of
from raytrain.formats.finding.splits import by_split
from raytrain.formats.inventory import Inventory, is_irrelevant, name_of, unopened_among
from raytrain.formats.readings import Reading
from raytrain.storage import StoragePath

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
_PICTURE = "picture"
MAX_OPENED, _HEADER_BYTES, _FEWEST_OF_ONE_KIND = 200, 1 << 20, 4


@dataclass
class Unused:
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


def unused_files(inventory: Inventory, readings: Sequence[Reading], used: set[str]) -> Unused:
    root, specs = inventory.root, [reading.spec for reading in readings if isinstance(reading.spec, FolderFormat)]
    used_folders = {path.rpartition("/")[0] for path in used}
    paths: Sequence[str] = [path for path in inventory.paths if path not in used and not is_irrelevant(path)]
    for spec in specs:
        paths = spec.without_excluded(root, paths)
    if any(spec.format in _BENCHMARKS for spec in specs):
        beside_samples = {path for path in paths if posixpath.dirname(path) in used_folders}
        return Unused(unopened=[path for path in unopened_among(inventory.paths) if path in beside_samples])
    by_split_name = _by_split(inventory, [path for path in paths if not _is_aside(root, path, specs, used_folders)])
    unused = Unused(tests=by_split_name.pop("test", []))
    for split in ("train", "val"):
        if any(getattr(spec, split) for spec in specs):  # the user chose another
            by_split_name.pop(split, None)
    _sort_into(unused, inventory, sorted(path for group in by_split_name.values() for path in group), used)
    if all(reading.dataset.val is not None for reading in readings):  # so lists of the splits add nothing
        lists = set(filter(inventory.is_bare_list, unused.labels[:MAX_OPENED]))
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


def _sort_into(unused: Unused, inventory: Inventory, paths: Sequence[str], used: set[str]) -> None:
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
            if unused_in[place] > MAX_OPENED:  # one speaks for the others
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
