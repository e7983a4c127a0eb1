"""`images/` and `masks/` with matching names, directly in the root or split into `train` and `val`."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Annotated

import pyarrow as pa
from pydantic import Field

from raytrain.data.decoders import IGNORE, UNREADABLE, Colour, MaskCoding, NoSuchClass, mask_values, open_mask
from raytrain.data.host import on_all_cores
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, child, files_in, lines_of, path_column, stem
from raytrain.formats.boxes import frame_of
from raytrain.storage import Place

_IMAGE_NAMES = ("images", "image", "imgs", "img")
_MASK_NAMES = ("masks", "mask", "labels", "annotations")
_LARGEST_GAP = 4
_ASPECT_SLACK = 0.03
_REMOTE_PAIRS_LOOKED_AT = 100


class MaskFolder(FolderFormat):
    classes: Annotated[int, Field(ge=2, le=255)] | list[str] | dict[str, int | Colour] | None = None
    """A count, names in order of value, or each name's value or colour. By default `classes.txt`, or the masks'."""
    ignore: int | list[int | Colour] | None = None
    """Values or colours left out of training and scores. By default 255, unless masks hold only 0 and 255."""

    def read(self) -> Dataset:
        root = self.folder()
        train, val = self._split_folders(root)
        if train is None:
            raise self.wrong_layout("images/ and masks/, or the same under train/ and val/")
        tables = [_pairs(root, *folders) for folders in (train, val) if folders]
        masks = [root / path for table in tables for path in table["mask"].to_pylist()]
        return Dataset(root, tables[0], tables[1] if val else None, self._coding(root, masks))

    def _split_folders(self, root: Place) -> list[tuple[Place, Place] | None]:
        """`train/images`, or `images/train`, or no split."""
        if (pair := _folders(root)) is None:
            return [_folders(split) if split else None for split in self.splits(root)]
        train, val = (
            (one, other) if one and other else None for one, other in zip(*map(self.splits, pair), strict=True)
        )
        return [train, val] if train else [pair, None]

    def _coding(self, root: Place, masks: list[Place]) -> MaskCoding:
        ignored = self.ignore if isinstance(self.ignore, list) else [IGNORE if self.ignore is None else self.ignore]
        listed = child(root, "classes.txt")
        classes = self.classes or (listed and [line for _, line in lines_of(listed)])
        values: dict[str, int | Colour]
        if isinstance(classes, dict):
            values = classes
        elif not classes:
            values = {str(value): value for value in self._found_classes(masks, ignored)}
        else:
            names = [str(index) for index in range(classes)] if isinstance(classes, int) else classes
            if len(set(names)) < len(names):
                raise InputError(f"classes: a name is repeated in {some(names, 20)}")
            values = {name: index for index, name in enumerate(names)}
            if len(names) == 2 and self._black_and_white(masks):
                values[names[1]] = 255
        if not 2 <= len(values) <= IGNORE:
            raise InputError(f"{root} needs 2 to {IGNORE} classes, not {len(values)}: {some(list(values))}")
        if len({type(value) for value in values.values()}) > 1 or len(set(values.values())) < len(values):
            raise InputError("classes: give each class a value of its own, or each a colour of its own")
        kind = type(next(iter(values.values())))
        meanings: dict[int | Colour, int] = {value: IGNORE for value in ignored if type(value) is kind}
        return MaskCoding(tuple(values), meanings | {value: index for index, value in enumerate(values.values())})

    def _found_classes(self, masks: list[Place], ignored: Sequence[int | Colour]) -> list[int | Colour]:
        found = {
            value: mask for mask, values in zip(masks, on_all_cores(_values, masks), strict=True) for value in values
        }
        if found.keys() == {0, 255} and self.ignore is None:
            return [0, 255]
        classes = sorted(found.keys() - set(ignored))
        # Values that skip many numbers are blur from resizing or JPEG, or a slip, more often than they are classes.
        for before, value in itertools.pairwise(classes):
            if value - before > _LARGEST_GAP:  # type: ignore[operator]
                raise InputError(
                    f"{found[value]}: the mask holds {value}, which is no class: the other values stop at {before}. "
                    "Fix the mask, or list the value under the data's classes or ignore"
                )
        return classes

    def _black_and_white(self, masks: list[Place]) -> bool:
        """Whether two classes were saved as 0 and 255, in which case 255 is not the ignored value."""
        return self.ignore is None and all(_values(mask) <= {0, 255} for mask in masks)


def _values(mask: Place) -> set[int | Colour]:
    try:
        return mask_values(open_mask(mask.read_within(), by_colour=False))
    except NoSuchClass as error:
        raise InputError(f"{mask}: {error}") from None
    except UNREADABLE:
        return set()  # reported with the other unreadable files


def _folders(parent: Place) -> tuple[Place, Place] | None:
    images, masks = child(parent, *_IMAGE_NAMES), child(parent, *_MASK_NAMES)
    return (images, masks) if images and masks else None


def _pairs(root: Place, image_folder: Place, mask_folder: Place) -> pa.Table:
    images, masks = _by_name(image_folder), _by_name(mask_folder)
    masks = {name if name in images else re.sub(r"[_-](mask|label|gt|seg)$", "", name): masks[name] for name in masks}
    if not images:
        raise InputError(f"{image_folder} holds no images")
    if lone := [images[name] for name in images if name not in masks]:
        raise InputError(f"{mask_folder} has no mask for {some(lone)}")
    if lone := [masks[name] for name in masks if name not in images]:
        raise InputError(f"{image_folder} has no image for {some(lone)}")
    for name, image in images.items() if root.is_local else itertools.islice(images.items(), _REMOTE_PAIRS_LOOKED_AT):
        _refuse_turned(root.at(image), root.at(masks[name]))
    return pa.table(
        {"image": path_column(root, list(images.values())), "mask": path_column(root, [masks[n] for n in images])}
    )


def _refuse_turned(image: Place, mask: Place) -> None:
    """A mask of another size is stretched with its image, which would hide that it lies on its side."""
    if (own := frame_of(image)) and (other := frame_of(mask)):
        shape, mask_shape = math.log(own[0] / own[1]), math.log(other[0] / other[1])
        if abs(shape + mask_shape) < _ASPECT_SLACK < abs(shape - mask_shape):
            raise InputError(
                f"{mask} is {other[1]} wide and {other[0]} high, but upright its image is {own[1]} and {own[0]}. "
                "It may have been drawn without the image's EXIF rotation; turn it, or remove that tag"
            )


def _by_name(folder: Place) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in files_in(folder):
        other = named.setdefault(stem(path[len(folder.path) + 1 :]).lower(), path)
        if other != path:
            raise InputError(f"{other} and {path} have the same name, so images and masks cannot be paired")
    return named
