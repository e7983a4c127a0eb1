"""Whatever its folders are called and however they are nested, a dataset is read the same or refused with the cause."""

import io
import json
import posixpath
import random

import numpy as np
import pytest
from PIL import Image

import raytrain
from raytrain import InputError
from raytrain.recipe.loading import load_recipe

SEEDS, SAMPLES = 8, {"train": ["a", "b", "c", "d"], "val": ["e", "f"]}
SPELLINGS = {
    "train": ["Train", "training", "training_set", "train2017", "TrainSet", "train_data", "first", "2024-03"],
    "val": ["valid", "Validation", "val_set", "val2017", "VAL", "holdout", "dev"],
    "images": ["Images", "img", "JPEGImages", "photos", "raw", "scans"],
    "masks": ["Masks", "label", "gt", "ground_truth", "annotations", "outlines", "y"],
    "labels": ["Labels", "annotations", "ann", "boxes", "txt"],
}
WRAPPERS = ["export", "data", "my dataset v2", "images", "archive (1)", "labels"]
MEANINGLESS = {"first", "2024-03", "holdout", "dev"}


def class_of(name):
    return ord(name) % 2


def encoded(pixels, format):
    Image.fromarray(pixels).save(content := io.BytesIO(), format)
    return content.getvalue()


def photo(name):
    return encoded(np.random.default_rng(ord(name)).integers(0, 256, (32, 48, 3), np.uint8), "JPEG")


def mask(name):
    return encoded(np.tri(32, 48, ord(name) % 8, np.uint8), "PNG")


def yolo(name):
    return f"{class_of(name)} 0.5 0.5 0.{ord(name)} 0.5"


def voc(name):
    box = f"<xmin>1</xmin><ymin>2</ymin><xmax>{ord(name) - 80}</xmax><ymax>20</ymax>"
    return f"<annotation><object><name>c{class_of(name)}</name><bndbox>{box}</bndbox></object></annotation>"


def coco(names):
    return json.dumps(
        {
            "images": [{"id": ord(name), "file_name": f"{name}.jpg"} for name in names],
            "annotations": [
                {"image_id": ord(name), "category_id": 1, "bbox": [1, 2, ord(name) - 80, 9]} for name in names
            ],
            "categories": [{"id": 1, "name": "thing"}],
        }
    )


def one_hot(names):
    return "\n".join(["filename,cat,dog", *(f"{name}.jpg,{class_of(name)},{1 - class_of(name)}" for name in names)])


def by_id(names):
    return "\n".join(["id,label", *(f"{name},c{class_of(name)}" for name in names)])


# Paths with `{name}` are a file for each sample, and the others one for each split.
LAYOUTS = {
    "class folders": {"{split}/c{label}/{name}.jpg": photo},
    "a table in each split": {"{split}/{name}.jpg": photo, "{split}/_classes.csv": one_hot},
    "tables of ids": {"images/{split}/{name}.jpg": photo, "{split}.csv": by_id},
    "masks by role": {"images/{split}/{name}.jpg": photo, "masks/{split}/{name}.png": mask},
    "masks by split": {"{split}/images/{name}.jpg": photo, "{split}/masks/{name}.png": mask},
    "masks beside": {"{split}/{name}.jpg": photo, "{split}/{name}_mask.png": mask},
    "yolo by role": {"images/{split}/{name}.jpg": photo, "labels/{split}/{name}.txt": yolo},
    "yolo by split": {"{split}/images/{name}.jpg": photo, "{split}/labels/{name}.txt": yolo},
    "voc": {"images/{name}.jpg": photo, "labels/{name}.xml": voc, "ImageSets/Main/{split}.txt": "\n".join},
    "coco": {"images/{split}/{name}.jpg": photo, "labels/instances_{split}.json": coco},
    "coco in each split": {"{split}/{name}.jpg": photo, "{split}/_annotations.coco.json": coco},
}


def files_of(layout):
    for pattern, content in layout.items():
        for split, names in SAMPLES.items():
            if "{name}" not in pattern:
                yield pattern.format(split=split), content(names)
            for name in names if "{name}" in pattern else ():
                yield pattern.format(split=split, name=name, label=class_of(name)), content(name)


def changed(files, rng):
    """Some folders get other names, one may lie in itself as unpacking leaves it, and the whole may be wrapped."""
    names = {name: rng.choice(others) if rng.random() < 0.5 else name for name, others in SPELLINGS.items()}
    doubled = rng.choice([*SPELLINGS, *[None] * 10])
    wrappers = rng.sample(WRAPPERS, rng.randint(0, 2))

    def moved(path):
        *folders, file = path.split("/")
        folders = [names.get(name, name) for name in folders for _ in range(1 + (name == doubled))]
        return "/".join([*wrappers, *folders, file])

    return {moved(path): content for path, content in files.items()}, not MEANINGLESS.isdisjoint(names.values())


def read(folder, files):
    """The task's type, and each image's split and labels."""
    for path, content in files.items():
        (folder / "set" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "set" / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    (spec,) = load_recipe(raytrain.init(folder / "set", out=folder / "recipe.yaml", quiet=True)).tasks.values()
    dataset, splits, labels = spec.data.read(), {}, {}
    for split, table in (("train", dataset.train), ("val", dataset.val)):
        for row in table.to_pylist() if table else ():
            name = posixpath.basename(row.pop("image"))
            splits[name], labels[name] = split, row | {"mask": posixpath.basename(row.get("mask", ""))}
    return spec.type, splits, labels


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_renamed_or_nested_layout_is_misread(tmp_path, name):
    files, reads = dict(files_of(LAYOUTS[name])), 0
    kind, splits, labels = read(tmp_path / "as it is", files)
    assert splits == {f"{sample}.jpg": split for split, samples in SAMPLES.items() for sample in samples}
    for seed in range(SEEDS):
        moved, has_lost_a_name = changed(files, random.Random(f"{name} {seed}"))
        try:
            found_kind, found_splits, found_labels = read(tmp_path / str(seed), moved)
        except InputError as error:
            assert any(part in str(error) for path in moved for part in path.split("/") if part not in WRAPPERS[:3]), (
                error
            )
            assert not (tmp_path / f"{seed}/recipe.yaml").exists(), error
            continue
        reads += 1
        assert (found_kind, found_labels) == (kind, labels), list(moved)
        # Where no name says that a folder validates, its samples are as good as any.
        assert found_splits == splits or (has_lost_a_name and "val" not in found_splits.values()), list(moved)
    assert reads >= SEEDS // 3
