"""Predictions name classes and images as the dataset does."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
from helpers import recipe, save_image, task, train
from PIL import Image
from pycocotools.coco import COCO

import raytrain

RED, GREEN, BLUE = [200, 0, 0], [0, 200, 0], [0, 0, 200]


def without_class_values(export):
    """As the first release stored it."""
    with safetensors.safe_open(export, "pt") as file:
        metadata = file.metadata()
    about = json.loads(metadata["raytrain"])
    for memory in about["tasks"].values():
        memory.pop("class_values", None)
    weights = safetensors.torch.load(export.read_bytes())
    export.write_bytes(safetensors.torch.save(weights, metadata | {"raytrain": json.dumps(about)}))
    return export


def striped_masks(root, table):
    """Stripes of a colour for each class. `table` has the classes' values in the masks."""
    for index in range(8):
        stripes = np.tile((np.arange(32) // 8 + index) % len(table), (32, 1))
        for folder, pixels in (("images", np.array([RED, GREEN, BLUE], np.uint8)), ("masks", table)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[stripes]).save(root / f"{folder}/{index}.png")
    return {"format": "mask_folder", "root": str(root), "val_fraction": 0.4}


def test_masks_are_predicted_in_the_values_that_they_were_labelled_in(tmp_path):
    tables = {
        "from_one": np.array([1, 2, 3], np.uint8),
        "binary": np.array([0, 255], np.uint8),
        "wide": np.array([700, 0, 40], np.uint16),
        "colours": np.array([BLUE, RED, GREEN], np.uint8),
    }
    tasks = {}
    for name, table in tables.items():
        data = striped_masks(tmp_path / name, table)
        if name in ("wide", "colours"):
            data["classes"] = dict(zip(("sky", "road", "car"), table.tolist(), strict=True))
        tasks[name] = task("segmentation", data=data, size=32, batch=4, augment=False)
    run = train(tmp_path / "run", recipe(tasks, steps=12, optimizer={"lr": 0.03})).folder
    raytrain.export(run, out=tmp_path / "model.safetensors", quiet=True)
    image = tmp_path / "from_one/images/0.png"
    for model in (run, without_class_values(tmp_path / "model.safetensors")):
        raytrain.predict(model, image, out=tmp_path / "out", overlays=True, overwrite=True, quiet=True)
        predictor = raytrain.load(model)
        outputs, found = (
            predictor.outputs({predictor.canvases[0]: np.asarray(Image.open(image))[None]}),
            predictor(image),
        )
        for name, table in tables.items():
            indices = outputs[name]["probabilities"][0].argmax(0)
            assert len(np.unique(indices)) == len(table)
            predicted = Image.open(tmp_path / f"out/{name}/0.png")
            assert np.array_equal(predicted.convert("RGB") if name == "colours" else predicted, table[indices])
            assert np.array_equal(found[name]["mask"], indices if name == "colours" else table[indices])


def write_coco(root):
    """The files' numbers are not their ids, and they repeat within a split and across splits."""
    (root / "annotations").mkdir(parents=True)
    for split, first_id in (("train", 1), ("val", 3)):
        names = ["left_1.png", "right_1.png", "night/left_1.png", "plain.png"]
        images = [{"id": number, "file_name": name} for number, name in enumerate(names, first_id)]
        for image in images:
            save_image(root / split / image["file_name"], image["id"])
        for kind, label in (
            ("instances", {"category_id": 7, "bbox": [2, 2, 20, 15], "area": 300, "iscrowd": 0}),
            ("captions", {"caption": "a dog"}),
        ):
            annotations = [{"id": image["id"], "image_id": image["id"], **label} for image in images]
            content = {"images": images, "annotations": annotations, "categories": [{"id": 7, "name": "dog"}]}
            (root / f"annotations/{kind}_{split}.json").write_text(json.dumps(content))


def coco_run(root, out):
    tasks = {
        "instances": task("detection", data={"format": "coco", "root": str(root)}, batch=2, max_boxes=3),
        "captions": task("captioning", data={"format": "coco_captions", "root": str(root)}, batch=2),
    }
    return train(out, recipe(tasks, steps=1)).folder


def assert_pycocotools_takes(model, root, split, out):
    raytrain.predict(model, root / split, out=out, quiet=True)
    for kind in ("instances", "captions"):
        truth = COCO()
        truth.dataset = json.loads((root / f"annotations/{kind}_{split}.json").read_text())
        if kind == "captions":  # pycocotools would look for each caption's category
            del truth.dataset["categories"]
        truth.createIndex()
        found = truth.loadRes(str(out / kind / "results.json")).anns.values()
        assert {record["image_id"] for record in found} == set(truth.imgs)
        for record in found if kind == "instances" else ():
            assert Path(record["file_name"]) == root / split / truth.imgs[record["image_id"]]["file_name"]


def test_coco_results_have_the_ids_of_the_annotations(tmp_path):
    def predicted_ids(inputs):
        raytrain.predict(run, inputs, out=tmp_path / "out", overwrite=True, quiet=True)
        return [record["image_id"] for record in json.loads((tmp_path / "out/captions/results.json").read_text())]

    write_coco(tmp_path / "coco")
    run = coco_run(tmp_path / "coco", tmp_path / "run")
    assert_pycocotools_takes(run, tmp_path / "coco", "val", tmp_path / "of_run")
    both_splits = predicted_ids(tmp_path / "coco")
    assert both_splits == [1, "train/night/left_1", "train/plain", 2, "val/left_1", 5, 6, "val/right_1"]

    raytrain.export(run, out=tmp_path / "model.safetensors", quiet=True)
    shutil.move(tmp_path / "coco", tmp_path / "moved")
    assert_pycocotools_takes(tmp_path / "model.safetensors", tmp_path / "moved", "train", tmp_path / "of_export")
    for name in ("000000000042.jpg", "a_1.png", "b_1.png"):
        save_image(tmp_path / "unlisted" / name)
    assert predicted_ids(tmp_path / "unlisted") == [42, "a_1", "b_1"]


def test_pycocotools_takes_the_results_for_real_coco(real_data, tmp_path):
    root = real_data / "coco_tiny"
    assert_pycocotools_takes(coco_run(root, tmp_path / "run"), root, "val2017", tmp_path / "out")
