"""A sample's picture, above a line for each of its known attributes."""

from collections.abc import Mapping

from PIL import Image, ImageDraw
from torch import Tensor

from raytrain.tasks import drawing
from raytrain.tasks.attributes.layout import Layout, Value, in_words

_MAX_LINES, _LINE_HEIGHT, _LEAST_WIDTH = 12, 13, 200
_TOLERANCE = 0.5
"""In standard deviations: how far off a number is drawn as right."""


def card(layout: Layout, pixels: Tensor, guesses: Mapping[str, Value], truths: Mapping[str, Value]) -> Image.Image:
    lines = []
    for column in layout.columns:
        if column.name in truths:
            guess, truth = guesses[column.name], truths[column.name]
            is_right = guess == truth
            text = f"{column.name[:20]}: {in_words(guess)}" + ("" if is_right else f", is {in_words(truth)}")
            if isinstance(guess, float) and isinstance(truth, float):
                is_right = abs(guess - truth) <= _TOLERANCE * column.std
            lines.append((is_right, text))
    right = sum(is_right for is_right, _ in lines)
    tile = drawing.tile(pixels, f"{right} of {len(lines)}", drawing.RIGHT if right == len(lines) else drawing.WRONG)
    height = tile.height + _LINE_HEIGHT * min(len(layout.columns), _MAX_LINES) + 4
    picture = Image.new("RGB", (max(tile.width, _LEAST_WIDTH), height), "white")
    picture.paste(tile)
    for index, (is_right, text) in enumerate(sorted(lines, key=lambda line: line[0])[:_MAX_LINES]):
        at = (2, tile.height + index * _LINE_HEIGHT)
        ImageDraw.Draw(picture).text(at, text, fill=drawing.RIGHT if is_right else drawing.WRONG)
    return picture
