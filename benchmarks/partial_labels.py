"""Detection from two datasets that each label some classes: python -m benchmarks.partial_labels DATA/bccd

BCCD's training images are split into two seeded halves, one labelled only for red cells and the other only for white
cells and platelets. Three runs with equal settings are scored on the same fully labelled images.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

import raytrain

HALVES = {"red": ("RBC",), "white": ("WBC", "Platelets")}
CLASSES = tuple(name for classes in HALVES.values() for name in classes)
SHOWN_SCORE = 0.4  # AP depends only on the order of the boxes, but a user also needs them to pass a threshold
Labelling = Mapping[str, Sequence[str]]
"""Images, each with the classes that are labelled in it."""


def write_coco(file: Path, bccd: Path, labelling: Labelling, categories: Sequence[str]) -> None:
    images, annotations = [], []
    for image_id, (name, classes) in enumerate(labelling.items(), 1):
        images.append({"id": image_id, "file_name": f"{name}.jpg"})
        for found in ElementTree.parse(bccd / f"Annotations/{name}.xml").iter("object"):
            if (label := found.findtext("name")) not in CLASSES:
                raise ValueError(f"{name}.xml has the unknown class {label!r}")
            left, top, right, bottom = (
                float(found.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")
            )
            if label in classes:
                box = [left, top, right - left, bottom - top]
                annotations.append({"image_id": image_id, "category_id": CLASSES.index(label) + 1, "bbox": box})
    listed = [{"id": CLASSES.index(name) + 1, "name": name} for name in categories]
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": listed}))


def write_dataset(
    root: Path, bccd: Path, train: Labelling, scored: Sequence[str], classes: Sequence[str]
) -> dict[str, str]:
    root.mkdir()
    write_coco(root / "train.json", bccd, train, classes)
    write_coco(root / "val.json", bccd, dict.fromkeys(scored, classes), classes)
    return {"format": "coco", "root": str(root), "images": str(bccd / "JPEGImages")}


def write_datasets(folder: Path, bccd: Path, scored_list: str) -> dict[str, Any]:
    """The `data` of each run."""
    train, scored = ((bccd / f"ImageSets/Main/{name}.txt").read_text().split() for name in ("train", scored_list))
    drawn = np.array_split(np.random.RandomState(0).permutation(train), len(HALVES))
    halves = {half: dict.fromkeys(sorted(names), HALVES[half]) for half, names in zip(HALVES, drawn, strict=True)}
    return {
        "all labels": write_dataset(folder / "all", bccd, dict.fromkeys(train, CLASSES), scored, CLASSES),
        "the halves as a list": [
            write_dataset(folder / half, bccd, halves[half], scored, HALVES[half]) for half in HALVES
        ],
        "the halves merged naively": write_dataset(
            folder / "naive", bccd, halves["red"] | halves["white"], scored, CLASSES
        ),
    }


def recipe_of(data: Any) -> dict[str, Any]:
    return {
        "steps": 220,
        "encoder": "resnet18.a1_in1k",
        "every": {"validate": "1000 epochs"},  # only the last weights are scored, so the scored images choose nothing
        "tracking": {"mlflow": False},
        "tasks": {
            "cells": {
                "type": "detection",
                "data": data,
                "size": [144, 192],
                "batch": 8,
                "head": "pyramid",
                "finest_stride": 4,
            }
        },
    }


def scores_in_words(run: Path, fully_labelled: dict[str, str]) -> str:
    scores, confident = (
        raytrain.evaluate(run, {"tasks.cells.data": fully_labelled, **keys}, quiet=True)
        for keys in ({}, {"tasks.cells.min_score": SHOWN_SCORE})
    )
    by_class = ", ".join(f"{label} {100 * scores[f'val/cells/ap50/{label}']:.1f}" for label in CLASSES)
    return (
        f"AP50 {100 * scores['val/cells/ap50']:.1f} ({by_class}), and {100 * confident['val/cells/ap50']:.1f} of the "
        f"boxes above {SHOWN_SCORE}, on {scores['val/cells/samples']} images"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bccd", type=Path)
    parser.add_argument("overrides", nargs="*", help="for all three runs, such as steps=1000")
    parser.add_argument("--on", choices=["val", "test"], default="test", help="the list of images to score")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the datasets and the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.out.resolve() if options.out else Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        datasets = write_datasets(folder, options.bccd.resolve(), options.on)
        for index, (name, data) in enumerate(datasets.items()):
            started, run = time.process_time(), folder / f"run-{index}"
            raytrain.train(recipe_of(data), options.overrides, workers=0, out=run, quiet=True)
            seconds = time.process_time() - started
            print(f"{name:26} {scores_in_words(run, datasets['all labels'])}; {seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
