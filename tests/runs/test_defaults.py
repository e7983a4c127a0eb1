"""What a recipe gets for the keys that it leaves open."""

import json

import pytest
import yaml
from helpers import DATA, ENCODER, differing, image_folder, save_image, train, weights

import raytrain
from raytrain import registry
from raytrain.recipe.fields import flatten
from raytrain.recipe.loading import load_recipe
from raytrain.runs.defaults import with_defaults
from raytrain.splits.datasets import read_all

PRETRAINED = "resnet18.a1_in1k"


def chosen(tasks, overrides=(), **keys):
    recipe = load_recipe({"encoder": PRETRAINED, "tasks": tasks, **keys}, overrides)
    return with_defaults(recipe, read_all(recipe, {}))


def bare(*kinds):
    return {kind: {"type": kind, "data": DATA[kind]} for kind in kinds}


def boxes(root, frames, share):
    """Each image has one box, of this share of its sides."""
    images, annotations = [], []
    for index, (height, width) in enumerate(frames * 4):
        save_image(root / f"train/{index}.jpg", index, (height, width))
        images.append({"id": index, "file_name": f"{index}.jpg", "height": height, "width": width})
        annotations.append(
            {"id": index, "image_id": index, "category_id": 1, "bbox": [0, 0, share * width, share * height]}
        )
    labels = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "thing"}]}
    (root / "train/_annotations.coco.json").write_text(json.dumps(labels))
    return {"a": {"type": "detection", "data": {"format": "coco", "root": str(root)}}}


@pytest.mark.parametrize("kind", registry.TASK_TYPES)
def test_a_type_and_its_data_are_a_whole_recipe(kind):
    recipe = chosen(bare(kind))
    assert recipe.steps >= 300 and not recipe.open_keys
    assert {key for key, value in flatten(recipe.as_dict()).items() if value == "auto"} <= {
        "precision",
        f"tasks.{kind}.augment.flip",
    }


@pytest.mark.parametrize(
    ("frames", "share", "size", "fit", "mosaic"),
    [
        ([(480, 640), (474, 640)], 0.6, (192, 256), "stretch", 0),
        ([(480, 640)], 0.02, (352, 464), "stretch", 0.5),
        ([(120, 160)], 0.02, (128, 160), "stretch", 0.5),
        ([(480, 640), (640, 480)], 0.6, (224, 224), "letterbox", 0),
    ],
)
def test_a_detector_gets_the_pixels_that_its_objects_need(tmp_path, frames, share, size, fit, mosaic):
    spec = chosen(boxes(tmp_path, frames, share)).tasks["a"]
    assert (spec.size, spec.fit, spec.augment.mosaic) == (size, fit, mosaic)


def test_what_a_recipe_says_stays(tmp_path):
    tasks = boxes(tmp_path, [(480, 640), (640, 480)], 0.05)
    given = [
        "tasks.a.size=96",
        "tasks.a.fit=stretch",
        "tasks.a.batch=3",
        "tasks.a.augment=false",
        "epochs=2",
        "optimizer.lr=0.1",
    ]
    recipe = chosen(tasks, given)
    spec = recipe.tasks["a"]
    assert (spec.size, spec.fit, spec.batch, spec.augment.mixes) == ((96, 96), "stretch", 3, False)
    assert (recipe.steps, recipe.optimizer.clip, recipe.optimizer.multipliers) == (None, None, {})
    assert chosen(tasks, ["tasks.a.crop=300"]).tasks["a"].size == (320, 320)
    assert chosen(tasks, ["tasks.a.augment.cutmix=0.75"]).tasks["a"].augment.mosaic == 0.25
    assert chosen(bare("segmentation"), ["tasks.segmentation.micro_batch=16"]).tasks["segmentation"].batch == 16


def test_open_keys_stay_open_through_overrides():
    once = load_recipe({"tasks": bare("detection", "lanes")})
    again = load_recipe(once, ["tasks.lanes.augment.flip=0", "tasks.detection.batch=2"])
    assert once.open_keys - again.open_keys == {"tasks.lanes.augment", "tasks.detection.batch"}


def test_a_pretrained_encoder_is_frozen_for_few_videos_unless_the_recipe_presumes_otherwise():
    recipe = chosen(bare("video"))
    assert recipe.freeze == ["encoder"] and recipe.tasks["video"].augment.flip == 0
    for override in ("freeze=[]", "optimizer.lr=1e-4", "tasks.video.augment.flip=0.5", "encoder.pretrained=false"):
        assert chosen(bare("video"), [override]).freeze == []
    assert chosen(bare("video", "classification")).freeze == []


def test_losses_are_balanced_unless_the_recipe_weighs_them():
    tasks = bare("segmentation", "classification")
    recipe = chosen(tasks)
    assert (recipe.balance.method, [spec.weight for spec in recipe.tasks.values()]) == ("relative", [1, 0.2])
    for override in (
        "tasks.segmentation.weight=16",
        "optimizer=sgd",
        "optimizer.penalties.encoder=1e-4",
        "balance=equal",
    ):
        recipe = chosen(tasks, [override])
        assert (recipe.balance.method, recipe.tasks["classification"].weight) == ("equal", 1)


def test_init_writes_what_a_bare_recipe_gets(tmp_path):
    tasks = boxes(tmp_path / "a", [(240, 320), (320, 240)], 0.1)
    written = load_recipe(raytrain.init(tmp_path / "a", out=tmp_path / "recipe.yaml", quiet=True))
    assert not {"steps", "tasks.a.size", "tasks.a.batch"} & written.open_keys
    assert with_defaults(written, read_all(written, {})).as_dict() == chosen(tasks, name="recipe").as_dict()


def test_a_run_stores_its_choices_and_the_same_command_continues_with_them(tmp_path):
    tasks = {"a": {"type": "classification", "data": image_folder(tmp_path / "data")}}
    keys = {"encoder": ENCODER, "tasks": tasks, "tracking": {"mlflow": False}, "steps": 4, "every": {"checkpoint": 2}}
    unbroken = weights(train(tmp_path / "run", keys))
    stored = yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["tasks"]["a"]
    assert (stored["size"], stored["batch"]) == ([32, 32], 8)
    (tmp_path / "run/checkpoints/step-00000004/checkpoint.json").unlink()
    assert not differing(weights(train(tmp_path / "run", keys)), unbroken)
