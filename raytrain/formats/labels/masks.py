"""What the formats with a mask file per image share: the tables, and what the masks' values mean."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated

import pyarrow as pa
from pydantic import Field

from raytrain.data.decoders import IGNORE, Colour, MaskCoding, NoSuchClass, refuse_stretched
from raytrain.data.samples import Dataset, picture_size
from raytrain.errors import InputError, some
from raytrain.formats.base import IF_VALIDATION, FolderFormat, path_column
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.pairs import refuse_left_over, split_images
from raytrain.formats.labels.class_lists import ClassValues, listed_classes
from raytrain.formats.labels.mask_values import (
    BLACK_AND_WHITE,
    Counts,
    count_all,
    count_enough,
    kind_of,
    refuse_ambiguous,
    totals,
)
from raytrain.formats.labels.remarks import SOFT_MASKS, Remarks
from raytrain.formats.labels.soft_edges import THRESHOLD, are_two_soft_classes
from raytrain.storage import StoragePath

_LARGEST_GAP = 4
_MOST_UNLISTED_COLOURS, _MOST_SPREAD_LEVELS = 40, 16
_FEWEST_MASKS, _FEWEST_PIXELS = 3, 20
_REMOTE_PAIRS_CHECKED, _MASKS_SURVEYED = 100, 200


class _Doubt(InputError):
    """Of some masks, which the others may remove."""


class MaskFormat(FolderFormat):
    classes: Annotated[int, Field(ge=2, le=255)] | list[str] | dict[str, int | Colour] | None = None
    """Of masks: a count, names in order of value, or each name's value or colour. By default those in a file such as
    `classes.txt`, or the masks'."""
    ignore: int | list[int | Colour] | None = None
    """Values or colours left out of training and scores. By default 255, unless masks hold only 0 and 255."""
    stretch_masks: bool | None = None
    """Stretch a mask of other proportions over its image, instead of refusing it."""

    _masks_opened: int | None = None

    def survey(self) -> Dataset:
        """Opens only some of the masks, unless those leave a doubt."""
        sampling = self.model_copy()
        sampling._masks_opened = _MASKS_SURVEYED
        try:
            return sampling.read()
        except _Doubt:
            return self.read()

    def masked(
        self,
        finder: ImageFinder,
        masks: Sequence[str],
        files: Sequence[str],
        lists: Sequence[str] = (),
        standard: MaskCoding | None = None,
        sides: Sequence[Sequence[str]] = (),
    ) -> Dataset:
        """`files` may hold a list of classes, and `lists` those of the splits. `standard` is a benchmark's coding.

        `sides` are the images to train and to validate on, where those are not to be looked for.
        """
        root, remarks = finder.root, Remarks()
        mask_of, orphans = finder.paired(masks)
        splits = [
            self._labelled(side, mask_of, remarks) for side in sides or split_images(self, finder, mask_of, lists)
        ]
        used = [mask_of[image] for side in splits for image in side]
        refuse_left_over(self, finder, splits, mask_of, orphans)
        tables = [
            pa.table({"image": path_column(root, side), "mask": path_column(root, [mask_of[path] for path in side])})
            for side in splits
        ]
        step = len(used) // self._masks_opened + 1 if self._masks_opened else 1
        if standard and not self.classes:
            coding = MaskCoding(
                standard.classes, {**standard.meanings, **(self._ignored(int) if self.ignore is not None else {})}
            )
        else:
            try:
                coding = self._coding(root, [root.at(mask) for mask in used[::step]], files)
            except InputError as error:
                raise (_Doubt if step > 1 else InputError)(str(error)) from None
        if len(coding.classes) == 2 and len(coding.meanings) > IGNORE:
            remarks.add(f"{SOFT_MASKS} that part at {THRESHOLD}", used[0], len(used))
        coding = MaskCoding(coding.classes, coding.meanings, stretches=bool(self.stretch_masks))
        for table in () if self.stretch_masks else tables:
            _refuse_stretched(root, table[::step] if table else table)
        return Dataset(root, tables[0], tables[1] or None, coding, **remarks.fields())

    def _labelled(self, images: Sequence[str], mask_of: Mapping[str, str], remarks: Remarks) -> list[str]:
        if unpaired := [image for image in images if image not in mask_of]:
            if len(unpaired) == len(images):
                raise InputError(f"there is no mask for any image of a split: {some(unpaired, 3)}. {IF_VALIDATION}")
            if not self.skip_unlabelled:
                remedy = "To train without those, set skip_unlabelled: true under data"
                raise InputError(f"there is no mask for {some(unpaired)}. {remedy}")
            remarks.unlabelled += unpaired
        return [image for image in images if image in mask_of]

    def _ignored(self, kind: type) -> dict[int | Colour, int]:
        values = self.ignore if isinstance(self.ignore, list) else [IGNORE if self.ignore is None else self.ignore]
        return {value: IGNORE for value in values if type(value) is kind}

    def _coding(self, root: StoragePath, masks: list[StoragePath], files: Sequence[str]) -> MaskCoding:
        kind = kind_of(masks)
        if values := self._given_values() or listed_classes(root, files, masks, kind == "colours"):
            could_ignore_a_class = self.ignore is None and set(values.values()) <= {*range(IGNORE)}
            is_black_and_white = self.ignore is None and set(values.values()) == BLACK_AND_WHITE
            counts = count_enough(masks) if could_ignore_a_class or is_black_and_white else {}
        else:
            counts = count_all(masks, by_colour=kind == "colours")
        seen = totals(counts).keys()
        if self.ignore is None and len(values) in (0, 2) and are_two_soft_classes(counts):
            return _thresholded(self._black_and_white(root, values))
        if self.ignore is None and IGNORE in seen and seen <= BLACK_AND_WHITE and (values or 0 in seen):
            values = self._black_and_white(root, values)
        elif not values and kind == "colours":
            values = _colours_in(counts, self._ignored(tuple))
        elif not values:
            values = {str(value): value for value in _numbers_in(counts, self._ignored(int), kind == "palette")}
        if not 2 <= len(values) <= IGNORE:
            raise InputError(f"{root} needs 2 to {IGNORE} classes, not {len(values)}: {some(list(values))}")
        if len({type(value) for value in values.values()}) > 1 or len(set(values.values())) < len(values):
            raise InputError("classes: give each class a value of its own, or each a colour of its own")
        indices = {value: index for index, value in enumerate(values.values())}
        coding = MaskCoding(tuple(values), self._ignored(type(next(iter(indices)))) | indices)
        if self.ignore is None and IGNORE not in indices:
            refuse_ambiguous(counts)
        for mask, pixels in counts.items():
            try:
                coding.refuse_unknown(pixels.keys())
            except NoSuchClass as error:
                raise InputError(f"{mask}: {error}") from None
        return coding

    def _given_values(self) -> ClassValues:
        if isinstance(self.classes, dict):
            return self.classes
        names = [str(index) for index in range(self.classes)] if isinstance(self.classes, int) else self.classes or []
        if len(set(names)) < len(names):
            raise InputError(f"classes: a name is repeated in {some(names, 20)}")
        return {name: index for index, name in enumerate(names)}

    def _black_and_white(self, root: StoragePath, listed: ClassValues) -> ClassValues:
        """Two classes that were saved as 0 and 255, so that 255 is not the ignored value."""
        if set(listed.values()) == BLACK_AND_WHITE:
            return listed
        if listed and (len(listed) != 2 or isinstance(self.classes, dict)):
            raise InputError(
                f"the masks of {root} hold only 0 and 255, and 255 is none of the classes {some(list(listed))}, so "
                "only the background would be scored. Give classes: {background: 0, foreground: 255}, or ignore: 255"
            )
        return dict(zip(listed or ("0", "255"), (0, 255), strict=True))


def _thresholded(values: ClassValues) -> MaskCoding:
    """Black and white come first, since predicted masks take each class's first value."""
    meanings = {value: index for index, value in enumerate(values.values())}
    greys = {grey: meanings[0 if grey < THRESHOLD else IGNORE] for grey in range(1, IGNORE)}
    return MaskCoding(tuple(values), {**meanings, **greys})  # type: ignore[dict-item]


def _numbers_in(counts: Counts, ignored: Mapping[int | Colour, int], is_palette: bool) -> list[int | Colour]:
    mask_with = {value: mask for mask, values in counts.items() for value in values}
    classes = sorted(mask_with.keys() - ignored.keys())
    # Beside greys that are spread out, 255 could be one more class.
    are_spread = IGNORE not in mask_with and len(classes) <= _MOST_SPREAD_LEVELS and not _slips(counts)
    # Otherwise greys that skip many numbers are blur from resizing, or a slip, more often than they are classes.
    for previous, value in () if is_palette or are_spread else itertools.pairwise(classes):
        if value - previous > _LARGEST_GAP:  # type: ignore[operator]
            raise InputError(
                f"{mask_with[value]}: the mask holds {value}, which is no class: the other values stop at {previous}. "
                "Fix the mask, or list the value under the data's classes or ignore"
            )
    return classes


def _colours_in(counts: Counts, ignored: Mapping[int | Colour, int]) -> ClassValues:
    colours = sorted(totals(counts).keys() - ignored.keys())
    if len(colours) > _MOST_UNLISTED_COLOURS or _slips(counts) - ignored.keys():
        raise InputError(
            f"{next(iter(counts))}: the masks are in colour, and some of their {len(colours)} colours are rare. "
            "Give each class's colour, as classes: {road: [255, 0, 255], ...}"
        )
    return {"#{:02x}{:02x}{:02x}".format(*colour): colour for colour in colours}  # type: ignore[misc]


def _slips(counts: Counts) -> set[int | Colour]:
    """The values that fill an area in too few masks to be taken for a class unasked."""
    areas = collections.Counter(
        value for values in counts.values() for value, pixels in values.items() if pixels >= _FEWEST_PIXELS
    )
    return {value for value in totals(counts) if areas[value] < _FEWEST_MASKS}


def _refuse_stretched(root: StoragePath, table: pa.Table) -> None:
    """The reader checks each mask too, but for data beyond the cache only once training has begun."""
    for pair in (table if root.is_local else table.slice(0, _REMOTE_PAIRS_CHECKED)).to_pylist():
        mask_size, image_size = (picture_size(root, pair[column]) for column in ("mask", "image"))
        if mask_size and image_size:
            refuse_stretched(root / pair["mask"], mask_size, image_size)
