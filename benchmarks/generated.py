"""Datasets on disk that cost as much to decode as real ones, and have something to learn."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from raytrain.host import on_all_cores


def _picture(size: tuple[int, int], seed: int, label: int) -> tuple[Image.Image, Image.Image]:
    """Blotches and grain, with a polygon in the label's colour; and the polygon's mask."""
    chance, (height, width) = np.random.default_rng(seed), size
    image, mask = Image.new("RGB", (width, height)), Image.new("L", (width, height))
    image.paste(Image.fromarray(chance.integers(0, 200, (6, 8, 3), np.uint8)).resize(image.size))
    circle = (width * chance.uniform(0.3, 0.7), height * chance.uniform(0.3, 0.7), 0.3 * min(size))
    for canvas, fill in ((image, tuple(np.random.default_rng(label).integers(0, 256, 3).tolist())), (mask, 1)):
        ImageDraw.Draw(canvas).regular_polygon(circle, 3 + label % 4, 0, fill)
    grain = Image.fromarray(chance.integers(0, 256, (height // 2, width // 2, 3), np.uint8)).resize(image.size)
    return Image.blend(image, grain, 0.15), mask


def photos(root: Path, count: int, size: tuple[int, int], labels: int) -> dict:
    def write(index: int) -> None:
        (folder := root / str(index % labels)).mkdir(parents=True, exist_ok=True)
        _picture(size, index, index % labels)[0].save(folder / f"{index}.jpg", quality=90)

    on_all_cores(write, range(count))
    return {"format": "image_folder", "root": str(root), "val_fraction": 0.03}


def frames(root: Path, count: int, size: tuple[int, int]) -> dict:
    def write(index: int) -> None:
        for folder, picture in zip(("images", "masks"), _picture(size, index, 0), strict=True):
            (root / folder).mkdir(parents=True, exist_ok=True)
            picture.save(root / folder / f"{index}.png", compress_level=1)

    on_all_cores(write, range(count))
    return {"format": "mask_folder", "root": str(root), "classes": 2, "val_fraction": 0.03}
