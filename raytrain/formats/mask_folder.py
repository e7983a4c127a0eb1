"""`images/` and `masks/` with matching names, directly in the root or split into `train` and `val`."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated

import pyarrow as pa
from pydantic import Field

from raytrain.data.decoders import IGNORE, Colour, MaskCoding, NoSuchClass, refuse_stretched
from raytrain.data.samples import Dataset, picture_size
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, child, files_in, lines_of, path_column, stem
from raytrain.formats.mask_values import BLACK_AND_WHITE, Counts, count_all, count_enough, refuse_ambiguous, totals
from raytrain.storage import StoragePath

_IMAGE_NAMES = ("images", "image", "imgs", "img")
_MASK_NAMES = ("masks", "mask", "labels", "annotations")
_LARGEST_GAP = 4
_REMOTE_PAIRS_CHECKED = 100


class MaskFolder(FolderFormat):
    classes: Annotated[int, Field(ge=2, le=255)] | list[str] | dict[str, int | Colour] | None = None
    """A count, names in order of value, or each name's value or colour. By default `classes.txt`, or the masks'."""
    ignore: int | list[int | Colour] | None = None
    """Values or colours left out of training and scores. By default 255, unless masks hold only 0 and 255."""
    stretch_masks: bool | None = None
    """Stretch a mask of other proportions over its image, instead of refusing it."""

    def read(self) -> Dataset:
        root = self.folder()
        train, val = self._split_folders(root)
        if train is None:
            raise self.wrong_layout("images/ and masks/, or the same under train/ and val/")
        unlabelled: list[str] = []
        tables = [
            _pairs(root, *folders, unlabelled if self.skip_unlabelled else None) for folders in (train, val) if folders
        ]
        masks = [root / path for table in tables for path in table["mask"].to_pylist()]
        coding = self._coding(root, masks)
        if not self.stretch_masks:
            for table in tables:
                self._refuse_stretched(root, table)
        return Dataset(root, tables[0], tables[1] if val else None, coding, unlabelled=unlabelled)

    def _split_folders(self, root: StoragePath) -> list[tuple[StoragePath, StoragePath] | None]:
        """`train/images`, or `images/train`, or no split."""
        if (pair := _folders(root)) is None:
            return [_folders(split) if split else None for split in self.splits(root)]
        splits = zip(*map(self.splits, pair), strict=True)
        train, val = ((images, masks) if images and masks else None for images, masks in splits)
        return [train, val] if train else [pair, None]

    def _coding(self, root: StoragePath, masks: list[StoragePath]) -> MaskCoding:
        ignored = self.ignore if isinstance(self.ignore, list) else [IGNORE if self.ignore is None else self.ignore]
        if values := self._listed_values(root):
            could_ignore_a_class = self.ignore is None and set(values.values()) <= set(range(IGNORE))
            counts = count_enough(masks) if could_ignore_a_class else {}
        else:
            counts = count_all(masks)
        seen = totals(counts).keys()
        if self.ignore is None and IGNORE in seen and seen <= BLACK_AND_WHITE and (values or 0 in seen):
            values = self._black_and_white(root, values)
        elif not values:
            values = {str(value): value for value in _classes_in(counts, ignored)}
        if not 2 <= len(values) <= IGNORE:
            raise InputError(f"{root} needs 2 to {IGNORE} classes, not {len(values)}: {some(list(values))}")
        if len({type(value) for value in values.values()}) > 1 or len(set(values.values())) < len(values):
            raise InputError("classes: give each class a value of its own, or each a colour of its own")
        kind = type(next(iter(values.values())))
        meanings: dict[int | Colour, int] = {value: IGNORE for value in ignored if type(value) is kind}
        meanings |= {value: index for index, value in enumerate(values.values())}
        coding = MaskCoding(tuple(values), meanings, stretches=bool(self.stretch_masks))
        if self.ignore is None:
            refuse_ambiguous(counts)
        for mask, pixels in counts.items():
            try:
                coding.refuse_unknown(pixels.keys())
            except NoSuchClass as error:
                raise InputError(f"{mask}: {error}") from None
        return coding

    def _listed_values(self, root: StoragePath) -> Mapping[str, int | Colour]:
        listed = child(root, "classes.txt")
        classes = self.classes or (listed and [line for _, line in lines_of(listed)]) or {}
        if isinstance(classes, dict):
            return classes
        names = [str(index) for index in range(classes)] if isinstance(classes, int) else classes
        if len(set(names)) < len(names):
            raise InputError(f"classes: a name is repeated in {some(names, 20)}")
        return {name: index for index, name in enumerate(names)}

    def _black_and_white(self, root: StoragePath, listed: Mapping[str, int | Colour]) -> dict[str, int]:
        """Two classes that were saved as 0 and 255, so that 255 is not the ignored value."""
        if listed and (len(listed) != 2 or isinstance(self.classes, dict)):
            raise InputError(
                f"the masks of {root} hold only 0 and 255, and 255 is none of the classes {some(list(listed))}, so "
                "only the background would be scored. Give classes: {background: 0, foreground: 255}, or ignore: 255"
            )
        return dict(zip(listed or ("0", "255"), (0, 255), strict=True))

    def _refuse_stretched(self, root: StoragePath, table: pa.Table) -> None:
        """The reader checks each mask too, but for data beyond the cache only once training has begun."""
        for pair in (table if root.is_local else table.slice(0, _REMOTE_PAIRS_CHECKED)).to_pylist():
            mask_size, image_size = (picture_size(root, pair[column]) for column in ("mask", "image"))
            if mask_size and image_size:
                refuse_stretched(root / pair["mask"], mask_size, image_size)


def _classes_in(counts: Counts, ignored: Sequence[int | Colour]) -> list[int | Colour]:
    mask_with = {value: mask for mask, values in counts.items() for value in values}
    classes = sorted(mask_with.keys() - set(ignored))
    # Values that skip many numbers are blur from resizing or JPEG, or a slip, more often than they are classes.
    for previous, value in itertools.pairwise(classes):
        if value - previous > _LARGEST_GAP:  # type: ignore[operator]
            raise InputError(
                f"{mask_with[value]}: the mask holds {value}, which is no class: the other values stop at {previous}. "
                "Fix the mask, or list the value under the data's classes or ignore"
            )
    return classes


def _folders(parent: StoragePath) -> tuple[StoragePath, StoragePath] | None:
    images, masks = child(parent, *_IMAGE_NAMES), child(parent, *_MASK_NAMES)
    return (images, masks) if images and masks else None


def _pairs(
    root: StoragePath, image_folder: StoragePath, mask_folder: StoragePath, unlabelled: list[str] | None
) -> pa.Table:
    """Images without a mask are added to `unlabelled`, or else refused."""
    images, masks = _by_name(image_folder), _by_name(mask_folder)
    masks = {name if name in images else re.sub(r"[_-](mask|label|gt|seg)$", "", name): masks[name] for name in masks}
    if not images:
        raise InputError(f"{image_folder} holds no images")
    if unpaired := [images[name] for name in images if name not in masks]:
        if unlabelled is None or len(unpaired) == len(images):
            remedy = ". To train without those, set skip_unlabelled: true under data" * (len(unpaired) < len(images))
            raise InputError(f"{mask_folder} has no mask for {some(unpaired)}{remedy}")
        unlabelled += unpaired
        images = {name: path for name, path in images.items() if name in masks}
    if unpaired := [masks[name] for name in masks if name not in images]:
        raise InputError(f"{image_folder} has no image for {some(unpaired)}")
    mask_paths = [masks[name] for name in images]
    return pa.table({"image": path_column(root, list(images.values())), "mask": path_column(root, mask_paths)})


def _by_name(folder: StoragePath) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in files_in(folder):
        other = named.setdefault(stem(path[len(folder.path) + 1 :]).lower(), path)
        if other != path:
            raise InputError(f"{other} and {path} have the same name, so images and masks cannot be paired")
    return named
