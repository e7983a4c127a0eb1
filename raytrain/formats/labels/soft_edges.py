"""Tells masks of two classes, whose edges were blurred or went through JPEG, from masks of several classes."""

import numpy as np

from raytrain.data.decoders import IGNORE, UNREADABLE, open_mask
from raytrain.formats.labels.mask_values import BLACK_AND_WHITE, Counts, totals
from raytrain.host import on_all_cores
from raytrain.storage import StoragePath

THRESHOLD = 128
_NOISE = 8  # how far JPEG scatters the values of an even area
_JPEG_OFFSET = 3  # how far it moves them all
_FEW_LEVELS = 16
_MOST_EVEN, _LEAST_ON_SLOPES = 0.05, 0.5


def are_two_soft_classes(counts: Counts) -> bool:
    levels = {value for value in totals(counts) if isinstance(value, int)}
    greys = levels - BLACK_AND_WHITE
    if not (len(greys) >= 3 and min(levels) <= _NOISE and IGNORE - _NOISE <= max(levels) <= IGNORE):
        return False
    # Class numbers lie at one end, and blur leaves values at both.
    if not min(greys) < THRESHOLD <= max(greys):
        return False
    masks = [mask for mask, values in counts.items() if not values.keys() <= BLACK_AND_WHITE]
    return not any(on_all_cores(lambda mask: _has_grey_class(mask, len(greys) < _FEW_LEVELS), masks))


def _has_grey_class(file: StoragePath, may_be_lines: bool) -> bool:
    """A class fills even areas or, if it is thin, ridges. The greys of an edge lie on the slope from dark to bright."""
    import cv2

    try:
        content = file.read_within()
        values = np.asarray(open_mask(content, False)).astype(np.uint8)
    except UNREADABLE:
        return False
    offset = _JPEG_OFFSET if content.startswith(b"\xff\xd8") else 0

    def extremes(side: int) -> tuple[np.ndarray, np.ndarray]:
        window = np.ones((side, side), np.uint8)
        return cv2.erode(values, window), cv2.dilate(values, window)

    darkest, brightest = extremes(5)
    is_grey = (values > offset) & (values < IGNORE - offset)
    is_mid_grey = (values > 2 * _NOISE) & (values < IGNORE - 2 * _NOISE)
    is_even = (is_grey & (darkest == brightest)) | (is_mid_grey & (brightest - darkest <= _NOISE))
    if is_even.sum() > _MOST_EVEN * is_grey.sum():
        return True
    darkest, brightest = extremes(3)
    is_on_slope = is_mid_grey & (darkest < values) & (values < brightest)
    return may_be_lines and bool(is_on_slope.sum() < _LEAST_ON_SLOPES * is_mid_grey.sum())
