"""Pieces of preview pictures."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

RIGHT, WRONG, PLAIN = "#2e9e4f", "#d63b3b", "#555555"
_BORDER, _CAPTION, _GAP = 3, 15, 4
_SHORTEST_SIDE, _LONGEST_SIDE = 128, 480


def spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices."""
    return [int(index) for index in np.linspace(0, count - 1, min(count, most)).round()]


def class_colours(count: int) -> np.ndarray:
    """Hues a golden angle apart, so that neighbouring classes differ."""
    return 255 * np.array([colorsys.hsv_to_rgb((0.72 + 0.618034 * index) % 1, 0.9, 1) for index in range(count)])


def tile(pixels: Tensor | np.ndarray, caption: str, colour: str = PLAIN) -> Image.Image:
    """An H x W x 3 image at a readable size, in a coloured frame with a caption."""
    image = Image.fromarray(np.asarray(pixels).astype(np.uint8))
    zoom = min(max(max(image.size), _SHORTEST_SIDE), _LONGEST_SIDE) / max(image.size)
    image = image.resize((max(1, round(image.width * zoom)), max(1, round(image.height * zoom))))
    framed = Image.new("RGB", (image.width + 2 * _BORDER, image.height + _BORDER + _CAPTION), colour)
    framed.paste(image, (_BORDER, _BORDER))
    ImageDraw.Draw(framed).text((_BORDER, image.height + _BORDER + 1), caption[:80], fill="white")
    return framed


def sheet(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = tiles[0].width + _GAP, tiles[0].height + _GAP
    rows = -(-len(tiles) // columns)
    picture = Image.new("RGB", (min(columns, len(tiles)) * width + _GAP, rows * height + _GAP), "white")
    for index, each in enumerate(tiles):
        picture.paste(each, (_GAP + index % columns * width, _GAP + index // columns * height))
    return picture
