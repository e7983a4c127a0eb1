"""Tells a folder's layout from the names of its files, and how large its pictures are."""

import contextlib
import io
import re
from collections.abc import Iterator

import numpy as np

from raytrain.data import samples
from raytrain.data.decoders import UNREADABLE, upright_size
from raytrain.data.media import video
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import ANY_IMAGE_SUFFIX, child, files_in
from raytrain.formats.finding.folder_names import TRAIN_NAMES
from raytrain.formats.table import TABLE_SUFFIXES
from raytrain.formats.table_file import first_rows
from raytrain.formats.videos import MEDIA_SUFFIXES
from raytrain.storage import StoragePath

_IMAGE, _VIDEO = f"({ANY_IMAGE_SUFFIX})", f"({'|'.join(map(re.escape, MEDIA_SUFFIXES))})"
_LIST = r"train(ing)?\.(txt|csv|tsv)"
_FRACTION_OR_TAGS = re.compile(r"-?\d+[.,]0*[1-9]\d*|.+\|.+")
_SAMPLED = 25
_SIDE_BY_SIDE = ("segmentation", "detection", "attributes")
_ANYWHERE = "(.*/)?"
_PAIRED_FOLDERS = ("images?|imgs?", "masks?|labels|annotations")

# A format, the task type that it is mostly for, and the paths that must all occur. The first that fits wins.
_SIGNATURES = (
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
    ("coco_captions", "captioning", [r".*caption.*\.json"]),
    ("parquet", "classification", [r".*\.(parquet|pq)"]),
    ("colmap", "local_features", [rf"{_ANYWHERE}images\.(bin|txt)", r".*\.db"]),
    ("lift_h5", "local_features", [r"split-.*\.h5"]),
    ("phototour", "local_features", [rf"{_ANYWHERE}patches\d+\.bmp"]),
    ("photos", "local_features", [rf"{_ANYWHERE}h_?1(_|to)2p?"]),  # as `hpatches`, these could only be scored
    ("yolo", "detection", [rf"{_ANYWHERE}labels/.*\.txt|data\.ya?ml|obj\.names"]),
    ("mask_folder", "segmentation", [rf"([^/]+/)?({names})/.*{_IMAGE}" for names in _PAIRED_FOLDERS]),
    ("coco", "detection", [r"(annotations/|train[^/]*/)[^/]*\.json|(train|instances|annotations)[^/]*\.json"]),
    ("video_list", "video", [_LIST, f".*{_VIDEO}"]),
    ("image_list", "classification", [_LIST]),
    ("video_folder", "video", [f".*/.*{_VIDEO}"]),
    ("image_folder", "classification", [f"(?!(train|val)/[^/]*$).*/.*{_IMAGE}"]),
    ("photos", "local_features", [f".*{_IMAGE}"]),
)


def recognised(folder: StoragePath, wanted_type: str | None = None) -> tuple[str, str]:
    """The format and the task type. `wanted_type` can ask for a table of attributes beside other labels."""
    if not folder.is_folder():
        raise InputError(f"{folder} is not a folder")
    if wanted_type == "attributes":
        return "table", wanted_type
    for layout in _layouts(folder):
        return layout
    raise InputError(f"{folder} holds no images or videos in a known layout; `raytrain list` shows the formats")


def holds_attributes(folder: StoragePath) -> bool:
    """Whether it has a training table with more than a class for each image: several columns, fractions or tags."""
    file = child(folder, *(name + suffix for name in TRAIN_NAMES for suffix in TABLE_SUFFIXES))
    if not (file and (rows := first_rows(file))):
        return False
    headings = [heading for heading in rows[0] if heading]
    if len(rows) == 1 and "label" in headings:  # Hugging Face's Parquet files have further columns beside it
        return False
    return len(headings) > 1 or any(_FRACTION_OR_TAGS.fullmatch(cell) for row in rows[1:] for cell in row)


def further_layouts(folder: StoragePath, first_type: str) -> list[tuple[str, str]]:
    """The formats and task types of other labels for the same images."""
    formats: dict[str, str] = {}
    for format, task_type in _layouts(folder) if first_type in _SIDE_BY_SIDE else ():
        formats.setdefault(task_type, format)
    return [(formats[kind], kind) for kind in _SIDE_BY_SIDE if kind in formats and kind != first_type]


def _layouts(folder: StoragePath) -> Iterator[tuple[str, str]]:
    paths = [folder.relative(path).lower() for path in files_in(folder, ("",))]
    for format, task_type, patterns in _SIGNATURES:
        if all(any(map(re.compile(pattern).fullmatch, paths)) for pattern in patterns):
            is_table = format in ("parquet", "image_list") and holds_attributes(folder)
            yield ("table", "attributes") if is_table else (format, task_type)


def sample_frames(dataset: Dataset) -> list[tuple[int, int]]:
    """The heights and widths of a few samples from all over the training split."""
    table, frames = dataset.train, []
    for row in table.take(np.linspace(0, len(table) - 1, min(len(table), _SAMPLED)).astype(int)).to_pylist():
        with contextlib.suppress(*UNREADABLE):  # `check` names these
            if "frames" in row and not row["files"]:
                with video.opened(dataset.root / row["image"]) as opened:
                    frames.append(next(opened.images()).size[::-1])
            else:
                content = samples.load(dataset.root, row["files"][0] if "frames" in row else row["image"])
                frames.append(upright_size(io.BytesIO(content)))
    return frames
