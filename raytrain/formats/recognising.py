"""Tells a folder's layouts from its files' names and, where those leave a doubt, their content."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raytrain.errors import InputError, some
from raytrain.formats import evidence
from raytrain.formats.base import ANY_IMAGE_SUFFIX, IMAGE_SUFFIXES, stem
from raytrain.formats.cvat import Cvat
from raytrain.formats.finding.folder_names import IMAGE_WORDS, split_in, split_of
from raytrain.formats.image_names import names_show_classes
from raytrain.formats.inventory import Inventory, is_irrelevant
from raytrain.formats.label_studio import LabelStudio
from raytrain.formats.table_file import TABLE_SUFFIXES
from raytrain.formats.videos import MEDIA_SUFFIXES

_IMAGE = f"({ANY_IMAGE_SUFFIX})"
_LIST = r"train(ing)?\.(txt|csv|tsv)"
_ANYWHERE = "(.*/)?"
_PARTS_OF_LAYOUTS = ("annotations", "data_road")
_SIDE_BY_SIDE = ("segmentation", "detection", "attributes", "classification", "captioning")
Evidence = str | Callable[[Inventory], object]
"""A pattern that some path must match, from the root and in lower case, or any other test of the files."""
_in_cvat = functools.partial(evidence.exported, Cvat.suffix, Cvat.signature)
_in_label_studio = functools.partial(evidence.exported, LabelStudio.suffix, LabelStudio.signature)


class Layout(NamedTuple):
    format: str
    type: str
    use: str = ""
    """The format's key of that name, where it has several kinds of label for one type."""

    @property
    def kind(self) -> str:
        return self.use or self.type


def _is_mostly_videos(files: Inventory) -> bool:
    """A picture beside a video of its name is a thumbnail, unless it is a phone's photo with its moving part."""
    videos = {stem(path) for path in files.paths if path.lower().endswith(MEDIA_SUFFIXES)}
    if not videos:
        return False
    images = [path for path in files.pictures if path.lower().endswith(IMAGE_SUFFIXES)]
    videos -= {stem(path) for path in images if path.lower().endswith(".heic")}
    return len(videos) >= sum(stem(path) not in videos for path in images)


def class_folders(files: Inventory) -> set[str]:
    """The names of the pictures' folders, but for those of splits and of images."""
    folders = {files.root.relative(path).rpartition("/")[0] for path in files.pictures}
    names = {name for folder in folders for name in folder.split("/") if name}
    siblings = list(filter(split_in, names))
    return {name for name in names if not (split_of(name, siblings) or name.lower() in IMAGE_WORDS)}


def _has_table(files: Inventory) -> bool:
    return bool(files.tables((".txt", *TABLE_SUFFIXES)))


# A format (and its `use`), a task type, and all the evidence. Of those for one type, the first is tried first.
_SIGNATURES: Sequence[tuple[str, str, Sequence[Evidence]]] = (
    ("market1501", "embedding", [r"(market[^/]*/)?bounding_box_train/.*"]),
    ("mars", "embedding", [r"bbox_train/.*"]),
    ("mot", "embedding", [rf"{_ANYWHERE}img1/.*", rf"{_ANYWHERE}gt/gt\.txt"]),
    ("kitti_road", "segmentation", [r"(data_road/)?training/gt_image_2/.*"]),
    ("kitti_object", "detection", [r"(training/)?label_2/.*"]),
    ("culane", "lanes", [r".*\.lines\.txt"]),
    ("tusimple", "lanes", [r"(train_set/)?label_data.*\.json"]),
    ("ucf101", "video", [rf"{_ANYWHERE}classind\.txt", rf"{_ANYWHERE}trainlist01\.txt"]),
    ("flickr", "captioning", [rf".*\.token(\.txt)?|{_ANYWHERE}(captions\.(txt|csv)|results\.csv)"]),
    ("coco", "detection", [r"annotations/.*instances.*\.json|.*coco\.json"]),
    ("coco", "detection", [evidence.coco_boxes]),
    ("coco_captions", "captioning", [r".*caption.*\.json"]),
    ("colmap", "local_features", [rf"{_ANYWHERE}images\.(bin|txt)", r".*\.db"]),
    ("lift_h5", "local_features", [r"split-.*\.h5"]),
    ("phototour", "local_features", [rf"{_ANYWHERE}patches\d+\.bmp"]),
    ("photos", "local_features", [rf"{_ANYWHERE}h_?1(_|to)2p?"]),  # as `hpatches`, these could only be scored
    ("bdd100k", "detection", [evidence.bdd100k_boxes]),
    *((f"bdd100k:{use}", "segmentation", [evidence.bdd100k_masks(use)]) for use in ("drivable", "lanes", "sem_seg")),
    ("cityscapes", "segmentation", [evidence.cityscapes]),
    ("voc", "detection", [evidence.voc_boxes]),
    ("voc", "segmentation", [evidence.voc_masks]),
    ("cvat", "detection", [_in_cvat(rb"<box\s")]),
    ("label_studio", "detection", [_in_label_studio(rb'"height"\s*:[^{}]*"rotation"|"rectanglelabels"')]),
    ("labelme", "detection", [evidence.in_labelme(r'"shape_type"\s*:\s*"(?:\w*rectangle|rotation)"')]),
    ("yolo", "detection", [evidence.yolo_labels]),
    ("yolo", "detection", [rf"{_ANYWHERE}labels/.*\.txt|data\.ya?ml|obj\.names"]),
    ("mask_folder", "segmentation", [evidence.paired_masks]),
    ("coco", "segmentation", [evidence.coco_masks]),
    ("cvat", "segmentation", [_in_cvat(rb"<(?:polygon|mask|ellipse)\s")]),
    ("label_studio", "segmentation", [_in_label_studio(rb'"(?:points|rle|radiusX)"')]),
    ("labelme", "segmentation", [evidence.in_labelme(r'"(?:polygon|circle)"|"mask"\s*:\s*"|"lineColor"')]),
    ("cvat", "classification", [_in_cvat(rb"<tag\s")]),
    ("label_studio", "classification", [_in_label_studio(rb'"choices?"\s*:')]),
    ("labelme", "classification", [evidence.in_labelme(r'(?s)"flags"\s*:\s*\{[^{}]*true[^{}]*\},\s*"shapes"')]),
    ("video_list", "video", [_LIST, _is_mostly_videos]),
    ("parquet", "classification", [r".*\.(parquet|pq)"]),
    ("image_list", "classification", [_has_table]),
    ("image_list", "classification", [_LIST]),
)
# What a folder is taken for if it shows none of those. Only the first that fits is tried.
_WITHOUT_LABEL_FILES: Sequence[tuple[str, str, Sequence[Evidence]]] = (
    ("video_folder", "video", [".*/.*", _is_mostly_videos]),
    ("image_folder", "classification", [f".*{_IMAGE}", class_folders]),
    ("image_names", "classification", [names_show_classes]),
    ("photos", "local_features", [f".*{_IMAGE}"]),
)
_OTHER_TYPES = {"hpatches": "local_features", "table": "attributes"}


def recognised(
    files: Inventory, kept: Callable[[Inventory], Inventory] = lambda files: files
) -> tuple[Inventory, list[Layout]]:
    """The files of the dataset, which may lie in a folder within a folder, and its layouts, the surest first."""
    nested = [kept(inner) for inner in unwrapped(files)][::-1]
    for signatures in (_SIGNATURES, _WITHOUT_LABEL_FILES):
        for inner in nested:
            layouts = _layouts(inner, signatures)
            if first := next(layouts, None):
                has_others = signatures is _SIGNATURES and first.type in _SIDE_BY_SIDE
                others = [layout for layout in layouts if layout.type in _SIDE_BY_SIDE] if has_others else []
                return inner, list(dict.fromkeys([first, *others]))
    found = some([files.root.relative(path) for path in files.paths], 6) or "no files"
    raise InputError(
        f"{files.root} holds no images or videos in a known layout, but {found}. `raytrain list formats` shows them"
    )


def usual_type(format: str) -> str | None:
    types = (kind for name, kind, _ in (*_SIGNATURES, *_WITHOUT_LABEL_FILES) if name == format)
    return next(types, _OTHER_TYPES.get(format))


def unwrapped(files: Inventory) -> list[Inventory]:
    """The folder, and each further one that is all that the last holds, as unpacking an archive leaves them."""
    start = len(files.root.path) + 1
    names = {path[start:].partition("/")[:2] for path in files.paths}
    names = {(name, slash) for name, slash in names if slash or name.endswith("yaml") or not is_irrelevant(name)}
    if len(names) != 1:
        return [files]
    name, slash = names.pop()
    is_wrapper = slash and not split_of(name) and name.lower() not in _PARTS_OF_LAYOUTS
    return [files, *(unwrapped(files.within(files.root / name)) if is_wrapper else ())]


def _layouts(files: Inventory, signatures: Sequence[tuple[str, str, Sequence[Evidence]]]) -> Iterator[Layout]:
    start = len(files.root.path) + 1
    paths = [path[start:].lower() for path in files.paths]

    def holds(sign: Evidence) -> object:
        return sign(files) if callable(sign) else any(map(re.compile(sign).fullmatch, paths))

    for name, task_type, signs in signatures:
        if all(map(holds, signs)):
            format, _, use = name.partition(":")
            yield Layout(format, task_type, use)
