"""A run of 0.1.0 keeps the samples and classes that it had, where a new one finds others."""

import contextlib
from types import SimpleNamespace

import pytest
from drawn_files import blocks, images, read, write

from raytrain import InputError
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.migration import added_since_format_1
from raytrain.splits.datasets import prepare_data

MASK, LINE = blocks((1, 0, 0, 9, 9)), "0 0.5 0.5 0.2 0.2\n"


def masked(images, masks, names="ab"):
    return {f"{images}/{name}.png": None for name in names} | {f"{masks}/{name}.png": MASK for name in names}


def boxed(split, names="ab"):
    pairs = ({f"images/{split}/{name}.png": None, f"labels/{split}/{name}.txt": LINE} for name in names)
    return {path: content for pair in pairs for path, content in pair.items()}


def coco(*names, attributes=None):
    box = {"category_id": 1, "bbox": [20, 10, 20, 10], "attributes": attributes or {}}
    return {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
        "annotations": [box | {"id": number, "image_id": number} for number in range(len(names))],
        "categories": [
            {"id": 0, "name": "all", "supercategory": "none"},
            {"id": 1, "name": "car", "supercategory": "all"},
        ],
    }


def of_release(format):
    return {
        key.removeprefix("t.data."): value for key, value in added_since_format_1({"t.data.format": format}).items()
    }


TRAIN, FLAT = ["images/train/a.png", "images/train/b.png"], ["images/a.png", "images/b.png"]
# The format, the files, and what 0.1.0 read: the images to train and to validate on, and the classes.
CASES = {
    "val_set": (
        "image_folder",
        dict.fromkeys(["train/x/a.png", "train/y/b.png", "val_set/x/c.png"]),
        [["train/x/a.png", "train/y/b.png"], [], []],
    ),
    "two lists": (
        "image_list",
        {"a.png": None, "b.png": None, "train.txt": "a.png x", "train.csv": "b.png,x", "val_list.txt": "b.png x"},
        [["a.png"], [], []],
    ),
    "list beside masks": ("mask_folder", masked("images", "masks") | {"val.txt": "b"}, [FLAT, [], ["0", "1"]]),
    "two mask folders": (
        "mask_folder",
        masked("images", "labels") | masked("images", "masks") | {"class_names.txt": "sky\nroad"},
        [FLAT, [], ["0", "1"]],
    ),
    "validation without masks": (
        "mask_folder",
        masked("images/train", "masks/train") | {"images/val/c.png": None},
        [TRAIN, [], ["0", "1"]],
    ),
    "val in data.yaml": (
        "yolo",
        boxed("train") | boxed("test", "c") | {"data.yaml": "{train: images/train, val: images/test, names: [car]}"},
        [TRAIN, [], ["car"]],
    ),
    "path in data.yaml": (
        "yolo",
        boxed("train")
        | boxed("val", "c")
        | {f"more/{path}": content for path, content in (boxed("train", "d") | boxed("val", "e")).items()}
        | {"data.yaml": "{path: more, train: images/train, val: images/val, names: [car]}"},
        [TRAIN, ["images/val/c.png"], ["car"]],
    ),
    "grouping category": (
        "coco",
        dict.fromkeys(FLAT) | {"annotations/train.json": coco("a.png"), "val.json": coco("b.png")},
        [FLAT[:1], [], ["all", "car"]],
    ),
}


def found(format, root, **keys):
    dataset = read(format, root, **keys)
    return [*images(dataset), list(dataset.masks.classes if dataset.masks else dataset.classes or ())]


@pytest.mark.parametrize("case", CASES)
def test_a_stored_recipe_finds_what_the_release_did(tmp_path, case):
    format, files, expected = CASES[case]
    assert found(format, write(tmp_path, files), **of_release(format)) == expected
    with contextlib.suppress(InputError):
        assert found(format, tmp_path) != expected


def test_a_later_recipe_is_not_migrated():
    assert not added_since_format_1({"t.data.format": "yolo", "t.data.hold_out": "by_name"})


POSE = {name: "0 0.5 0.5 0.2 0.2 0.45 0.45" if content else None for name, content in boxed("train", "abc").items()}
TURNED = dict.fromkeys(FLAT) | {"train.json": coco("a.png", "b.png", attributes={"rotation": 30})}
MISREAD = {
    "yolo": (POSE | {"data.yaml": "{names: [car], kpt_shape: [1, 2]}"}, "keypoints for polygons"),
    "coco": (TURNED, "rotation of boxes"),
}


@pytest.mark.parametrize("format", MISREAD)
def test_a_run_on_misread_labels_is_told_why_it_cannot_resume(tmp_path, format):
    files, cause = MISREAD[format]
    data = {"format": format, "root": str(write(tmp_path, files)), **of_release(format)}
    recipe = load_recipe({"encoder": "resnet10t", "tasks": {"t": {"type": "detection", "size": 32, "data": data}}})
    checkpoint = SimpleNamespace(folder=tmp_path, about={"tasks": {"t": {"fingerprint": 0}}})
    with pytest.raises(InputError, match=f"{cause}.*cannot resume"):
        prepare_data(recipe, print, checkpoint=checkpoint)
