"""Pieces of preview pictures."""

import colorsys
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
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


def tinted(pixels: np.ndarray, mask: np.ndarray, classes: int) -> np.ndarray:
    """Class 0 keeps its look, the others take their colours, and pixels of no class darken."""
    colours = np.zeros((256, 3))
    colours[:classes] = class_colours(classes)
    return np.where(mask[..., None] == 0, pixels, 0.45 * pixels + 0.55 * colours[mask]).astype(np.uint8)


def write(image: Image.Image, text: str, at: tuple[float, float] = (0, 0), colour: Any = PLAIN) -> Image.Image:
    """White text on a patch of colour, in place."""
    pen, font = ImageDraw.Draw(image), _font(max(10, min(image.size) // 30))
    text = text.replace("\n", " ")
    pen.rectangle(pen.textbbox(at, f" {text} ", font), fill=colour)
    pen.text(at, f" {text}", fill="white", font=font)
    return image


def outlined(image: Image.Image, objects: Sequence[tuple[int, Sequence[float], str]]) -> Image.Image:
    """Each object is a class index or -1, a box and a caption. Draws in place."""
    for index, box, caption in reversed(objects):
        colour = tuple((0.8 * class_colours(index + 1)[-1]).astype(int)) if index >= 0 else PLAIN
        ImageDraw.Draw(image).rectangle(list(box), outline=colour, width=max(2, min(image.size) // 200))
        if caption:
            write(image, caption, (box[0], max(0, box[1] - 13)), colour)
    return image


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def tile(pixels: Tensor | np.ndarray, caption: str, colour: str = PLAIN) -> Image.Image:
    """An RGB or grey image at a readable size, in a coloured frame with a caption."""
    image = Image.fromarray(np.asarray(pixels).astype(np.uint8)).convert("RGB")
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
    for index, image in enumerate(tiles):
        picture.paste(image, (_GAP + index % columns * width, _GAP + index // columns * height))
    return picture
