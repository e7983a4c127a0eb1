"""What the values in a folder of masks show about their meaning. Above all: whether 255 is a class or is ignored."""

import collections
from collections.abc import Mapping, Sequence
from typing import Literal

from raytrain.data.decoders import IGNORE, UNREADABLE, Colour, InColour, NoSuchClass, mask_counts, open_mask
from raytrain.errors import InputError
from raytrain.host import on_all_cores
from raytrain.storage import StoragePath

Counts = Mapping[StoragePath, Mapping[int | Colour, int]]
"""Per mask, the pixels of each value."""
BLACK_AND_WHITE = frozenset({0, IGNORE})
_SAMPLED_MASKS = 16
_STRAY_FRACTION = 0.02


def counts_in(mask: StoragePath, by_colour: bool = False) -> dict[int | Colour, int]:
    try:
        return mask_counts(open_mask(mask.read_within(), by_colour))
    except NoSuchClass as error:
        raise InputError(f"{mask}: {error}") from None
    except UNREADABLE:
        return {}  # reported with the other unreadable files


def kind_of(masks: Sequence[StoragePath]) -> Literal["greys", "palette", "colours"]:
    """By a few of them, since a mask with nothing on it is black in every kind."""
    modes = set()
    for mask in _sample(masks):
        try:
            modes.add(open_mask(mask.read_within(), False).mode)
        except InColour:
            return "colours"
        except UNREADABLE:
            continue
    return "palette" if "P" in modes else "greys"


def count_all(masks: Sequence[StoragePath], by_colour: bool = False) -> Counts:
    return dict(zip(masks, on_all_cores(lambda mask: counts_in(mask, by_colour), masks), strict=True))


def count_enough(masks: Sequence[StoragePath]) -> Counts:
    """Of a few masks if those clearly hold class numbers, and otherwise of all."""
    sample = count_all(_sample(masks))
    return count_all(masks) if totals(sample).keys() <= BLACK_AND_WHITE or _stray_mask(sample) else sample


def totals(counts: Counts) -> collections.Counter[int | Colour]:
    pixels = collections.Counter[int | Colour]()
    for mask_pixels in counts.values():
        pixels.update(mask_pixels)
    return pixels


def refuse_ambiguous(counts: Counts) -> None:
    """Ignoring 255 where it is the foreground would leave only background to score."""
    if mask := _stray_mask(counts):
        raise InputError(
            f"{mask}: the mask holds {min(counts[mask].keys() - BLACK_AND_WHITE)}, but the masks look black and white, "
            "so 255 may be the foreground or what is ignored. For the foreground, leave only 0 and 255 in every mask; "
            "otherwise set ignore: 255 under data"
        )


def _sample(masks: Sequence[StoragePath]) -> Sequence[StoragePath]:
    return masks[:: -(-len(masks) // _SAMPLED_MASKS)]


def _stray_mask(counts: Counts) -> StoragePath | None:
    """The first mask with values besides 0 and 255, if those look like slips among black and white."""
    pixels = totals(counts)
    others = pixels.keys() - BLACK_AND_WHITE
    are_few = sum(pixels[value] for value in others) < _STRAY_FRACTION * min(pixels[0], pixels[IGNORE])
    are_soft_edges = IGNORE - 1 in others and IGNORE in pixels
    plain = sum(values.keys() == BLACK_AND_WHITE for values in counts.values())
    with_both = sum(values.keys() >= {1, IGNORE} for values in counts.values())
    are_two_codings = others == {1} and plain > with_both
    if not (are_few or are_soft_edges or are_two_codings):
        return None
    return next((mask for mask, values in counts.items() if not values.keys() <= BLACK_AND_WHITE), None)
