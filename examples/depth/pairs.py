"""A format of your own: `rgb/NAME.jpg` beside `depth/NAME.png`. Run this file to make some."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.data.samples import Dataset
from raytrain.formats.base import FolderFormat, files_in, stem


class Pairs(FolderFormat):
    def read(self):
        root = self.folder()
        images = [root.relative(path) for path in files_in(root / "rgb")]
        if not images:
            raise self.wrong_layout("rgb/ and depth/")
        return Dataset(root, pa.table({"image": images, "depth": [f"depth/{stem(path[4:])}.png" for path in images]}))


def write_scenes(root, count=300):
    """Boxes in a haze, which hides more of what is farther."""
    chance = np.random.default_rng(0)
    for number in range(count):
        metres, colours = np.full((64, 64), 12.0), np.zeros((64, 64, 3))
        for distance in sorted(chance.uniform(1, 8, 4), reverse=True):
            top, left, side = *chance.integers(0, 48, 2), int(12 + 24 / distance)
            box = np.s_[top : top + side, left : left + side]
            metres[box], colours[box] = distance, chance.uniform(0, 200, 3) * (1, 1, 0)
        clear = np.exp(-metres / 6)[..., None]
        pictures = {"rgb/{}.jpg": (clear * colours + 230 * (1 - clear)).astype(np.uint8)}
        for name, pixels in (pictures | {"depth/{}.png": (1000 * metres).astype(np.uint16)}).items():
            (file := root / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)


if __name__ == "__main__":
    write_scenes(Path(__file__).with_name("scenes"))
