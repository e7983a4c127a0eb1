"""A class in each file's name, as in `cat.12.jpg` or `great_dane_7.jpg`, optionally in `train/` and `val/`."""

import posixpath
import re
from collections.abc import Sequence

import pyarrow as pa
from pydantic import field_validator

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, FolderFormat, having, path_column, stem, text_column
from raytrain.formats.finding.folder_names import role_of, split_in, words_of
from raytrain.formats.finding.splits import by_split
from raytrain.formats.inventory import Inventory

_BEFORE_A_NUMBER = r"^(\D*[^\W\d_])[ ._(-]*\d+\)?$"
_NO_CLASSES = frozenset(
    {"dsc", "dscf", "dscn", "dji", "gopr", "imgp", "pxl", "p", "photo", "pic", "picture", "screenshot", "frame"}
    | {"scan", "left", "right", "cam", "camera", "download", "untitled"}
)
"""What cameras and programs call their files."""
_FEWEST_PER_CLASS = 3


class ImageNames(FolderFormat):
    label_pattern: str | None = None
    """A regular expression whose one group is the class, searched for in each file's name without its suffix. By
    default the class is what comes before a closing number."""

    @field_validator("label_pattern")
    @classmethod
    def _has_one_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.compile(pattern).groups != 1:
                raise ValueError("put the class, and nothing else, in parentheses")
        except re.error as error:
            raise ValueError(f"it is no regular expression: {error}") from None
        return pattern

    def read(self) -> Dataset:
        root = self.folder()
        if not (images := having(self.all_files(root), IMAGE_SUFFIXES)):
            raise self.wrong_layout("images such as cat.1.jpg and dog.2.jpg")

        def table(paths: Sequence[str]) -> pa.Table:
            labels = [_label(path, self.label_pattern) for path in paths]
            if bare := [root.relative(path) for path, label in zip(paths, labels, strict=True) if not label]:
                raise InputError(
                    f"{root}: there is no class in the name of {some(bare, 3)}. Give another label_pattern, name those "
                    "under exclude or, if they are all of a validation split, set val: none under data"
                )
            return pa.table({"image": path_column(root, paths), "label": text_column(labels)})

        train, val = self.splits_by_folder(root, images)
        return Dataset(root, table(train), table(val) if val else None)


def names_show_classes(files: Inventory) -> bool:
    groups = by_split(files.root, having(files.pictures, IMAGE_SUFFIXES))
    images = groups.get("train") or groups.get(None, [])
    labels = set(map(_label, images))
    return 1 < len(labels) <= len(images) / _FEWEST_PER_CLASS and all(map(_may_be_a_class, labels))


def _label(path: str, pattern: str | None = None) -> str | None:
    match = re.search(pattern or _BEFORE_A_NUMBER, stem(posixpath.basename(path)))
    return match[1] if match else None


def _may_be_a_class(label: str | None) -> bool:
    if not label or set(words_of(label)) <= _NO_CLASSES:
        return False
    return len(words_of(label)) > 1 or not (role_of([label]) or split_in(label) in ("val", "test"))
