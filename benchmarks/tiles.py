"""Cuts CamVid's training frames into small tiles with masks of people, so that most tiles are empty.

It takes CamVid's folder and the folder to write. `val` is for choosing settings, and `test` for reporting. `pruned` is
`train` with only one in ten of its empty tiles.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, SHRINK = 32, 2
PEOPLE = (9, 10)
# Neighbouring frames look alike, so every other one is left out, and runs of them stay in one split.
SPLITS, FRAMES_PER_RUN = ("train", "val", "train", "test", "train"), 5
EMPTY_PER_KEPT = 10


def main(camvid: Path, out: Path) -> None:
    rng = np.random.default_rng(0)
    for number, file in enumerate(sorted(camvid.glob("images/train/*.jpg"))[::2]):
        image, labels = Image.open(file).reduce(SHRINK), Image.open(camvid / f"masks/train/{file.stem}.png")
        mask = Image.fromarray(np.isin(labels, PEOPLE)[::SHRINK, ::SHRINK].astype(np.uint8))
        split = SPLITS[number // FRAMES_PER_RUN % len(SPLITS)]
        for left, top in itertools.product(*(range(0, side - SIDE + 1, SIDE) for side in image.size)):
            box = (left, top, left + SIDE, top + SIDE)
            is_kept = split == "train" and (mask.crop(box).getbbox() or rng.random() < 1 / EMPTY_PER_KEPT)
            for folder, (kind, whole) in itertools.product(
                [split, "pruned"] if is_kept else [split], {"images": image, "masks": mask}.items()
            ):
                (out / kind / folder).mkdir(parents=True, exist_ok=True)
                whole.crop(box).save(out / kind / folder / f"{file.stem}-{left}-{top}.png")
    (out / "classes.txt").write_text("background\nperson\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
