"""Labels that would be trained or scored as something else, and limits that would cap a score."""

import numpy as np
import pytest
import torch
import yaml
from helpers import batches, image_folder, job_of, recalled, recipe, save_image, task, trainer_of
from PIL import Image

from raytrain import InputError
from raytrain.recipe.changes import refuse_changes
from raytrain.recipe.loading import load_recipe
from raytrain.splits.datasets import fill_caches
from raytrain.tasks.detection.task import Detection
from raytrain.tasks.lanes.points import tusimple_lanes


def data_of(kind, data, **keys):
    return job_of(recipe({"a": task(kind, data=data, **keys)})).data["a"]


def half_mask(value=255, size=(24, 32)):
    mask = np.zeros(size, np.uint8)
    mask[:, size[1] // 2 :] = value
    return mask


def mask_folder(root, masks, **keys):
    (root / "masks").mkdir(exist_ok=True)
    for index, mask in enumerate(masks):
        save_image(root / f"images/{index:02}.png")
        Image.fromarray(mask).save(root / f"masks/{index:02}.png")
    return {"format": "mask_folder", "root": root, **keys}


@pytest.mark.parametrize("classes", [None, 2, ["sky", "bird"], {"sky": 0, "bird": 1}, 3])
@pytest.mark.parametrize("slip", ["one pixel", "one mask"])
def test_a_1_among_black_and_white_masks_does_not_hide_the_foreground(tmp_path, classes, slip):
    masks = [half_mask() for _ in range(18)]
    masks[5] = half_mask(1) if slip == "one mask" else masks[5]
    masks[5][0, 0] = 1
    with pytest.raises(InputError, match=r"masks/05\.png: the mask holds 1, .* set ignore: 255"):
        data_of("segmentation", mask_folder(tmp_path, masks, classes=classes))
    stated = data_of("segmentation", mask_folder(tmp_path, masks, classes=classes, ignore=255))
    assert 255 in stated.train.read(np.arange(4))["mask"]


def test_soft_edges_do_not_hide_the_foreground(tmp_path):
    mask = half_mask()
    mask[:8] = np.arange(256).reshape(8, 32)
    data = data_of("segmentation", mask_folder(tmp_path, [mask] * 3), size=[24, 32])
    assert np.array_equal(data.train.read(np.arange(1))["mask"][0], mask >= 128)


@pytest.mark.parametrize("classes", [3, {"sky": 0, "bird": 1}])
def test_black_and_white_masks_need_a_class_for_255(tmp_path, classes):
    with pytest.raises(InputError, match="hold only 0 and 255, and 255 is none of the classes"):
        data_of("segmentation", mask_folder(tmp_path, [half_mask()] * 3, classes=classes))


def test_a_mask_of_other_proportions_is_refused_unless_it_is_meant(tmp_path):
    masks = [half_mask(1, size) for size in ((12, 16), (49, 65), (24, 24))]
    with pytest.raises(InputError, match=r"02\.png is 24 wide and 24 high, but upright its image is 32 and 24"):
        data_of("segmentation", mask_folder(tmp_path, masks))
    stretched = data_of("segmentation", mask_folder(tmp_path, masks, stretch_masks=True))
    assert stretched.train.read(np.arange(2))["mask"].mean() == pytest.approx(0.5, abs=0.02)


def kitti_road(root):
    (root / "training/gt_image_2").mkdir(parents=True)
    for index in range(3):
        save_image(root / f"training/image_2/um_{index}.png")
        colours = np.dstack([np.full((24, 32), 255, np.uint8), half_mask(0), half_mask()])
        Image.fromarray(colours).save(root / f"training/gt_image_2/um_road_{index}.png")
    return {"format": "kitti_road", "root": root}


def test_an_image_that_was_cropped_after_its_mask_was_cached_is_refused(tmp_path):
    data = kitti_road(tmp_path)
    fill_caches({"a": data_of("segmentation", data)})
    save_image(tmp_path / "training/image_2/um_1.png", size=(12, 32))
    with pytest.raises(InputError, match=r"um_road_1\.png is 32 wide and 24 high"):
        fill_caches({"a": data_of("segmentation", data)})


def test_a_colour_that_no_mask_has_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"road: no mask .* \[255, 0, 225\]; give one of .*\[255, 0, 255\]"):
        data_of("segmentation", kitti_road(tmp_path) | {"road": [255, 0, 225]})


def test_a_positive_label_that_no_sample_has_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"positive: no sample .* 'dgo'; did you mean 'dog'"):
        data_of("classification", image_folder(tmp_path, ("cat", "dog", "fox"), 2), positive=["cat", "dgo"])


@pytest.mark.parametrize("keys", [{"classes": ["Car", "Truk"]}, {"also": {"Truk": "Car"}}])
def test_a_kitti_type_that_no_file_has_is_refused(tmp_path, keys):
    for name in "01":
        save_image(tmp_path / f"images/{name}.png")
        (tmp_path / "labels").mkdir(exist_ok=True)
        lines = [f"{kind} 0 0 0 2 2 20 20 1 1 1 0 0 0 0" for kind in ("Car", "Truck")]
        (tmp_path / f"labels/{name}.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"no label file .* 'Truk'; did you mean 'Truck'"):
        data_of("detection", {"format": "kitti_object", "root": tmp_path, **keys})


def test_a_mot_class_that_no_track_has_is_refused(tmp_path):
    (tmp_path / "gt").mkdir()
    for frame in (1, 2):
        save_image(tmp_path / f"img1/{frame}.png")
    lines = [f"{frame},{track},2,2,9,9,1,1,1" for frame in (1, 2) for track in range(8)]
    (tmp_path / "gt/gt.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"no gt\.txt .* the class 77; choose from: 1"):
        data_of("embedding", {"format": "mot", "root": tmp_path, "every": 1, "classes": [1, 77]})


@pytest.mark.parametrize(
    ("labels", "keys", "is_mirrored"),
    [
        (("left", "right"), {}, False),
        (("TurnLeft", "other"), {}, False),
        (("lefthand", "righthand"), {}, False),
        (("l_eye", "r_eye"), {}, False),
        (("left", "right"), {"positive": "left"}, False),
        (("left", "right"), {"augment": {"hue": 0.1}}, False),
        (("left", "right"), {"augment": {"flip": 0.5}}, True),
        (("upright", "leftover"), {}, True),
    ],
)
def test_classes_named_for_a_side_are_not_mirrored_by_default(tmp_path, labels, keys, is_mirrored):
    given = recipe({"a": task("classification", data=image_folder(tmp_path, labels, 3), **keys)})
    stored = yaml.safe_load(job_of(given).recipe.as_yaml())
    refuse_changes(load_recipe(stored), job_of(given).recipe, "the run")
    with trainer_of(stored) as trainer:
        assert next(batches(trainer, "a"))["mirrored"].any() == is_mirrored


def test_masks_and_boxes_named_for_a_side_are_not_mirrored_by_default(tmp_path):
    masks = mask_folder(tmp_path, [half_mask(1)] * 3, classes=["rest", "left lung"])
    for index in range(3):
        (tmp_path / f"images/{index:02}.txt").write_text("0 0.5 0.5 0.5 0.5")
    boxes = {"format": "yolo", "root": tmp_path, "classes": ["right_arrow"]}
    with trainer_of(recipe({"a": task("segmentation", data=masks), "b": task("detection", data=boxes)})) as trainer:
        assert not any(next(batches(trainer, name))["mirrored"].any() for name in "ab")


GRID = (np.indices((16, 16)).reshape(2, -1).T + 0.5) / 16
GRID_BOXES = np.hstack([GRID - 0.025, GRID + 0.025]).astype(np.float32)


def crowded(root, objects=256):
    for name in "01":
        save_image(root / f"images/{name}.png", size=(48, 48))
        (root / f"images/{name}.txt").write_text("\n".join(f"0 {x} {y} 0.05 0.05" for x, y in GRID[:objects]))
    return {"format": "yolo", "root": root}


@pytest.mark.parametrize(("keys", "ap"), [({}, 1), ({"max_boxes": 100}, 0.396)])
def test_256_objects_can_all_be_found(tmp_path, monkeypatch, keys, ap):
    data = data_of("detection", crowded(tmp_path), **keys)
    batch = {name: torch.as_tensor(values) for name, values in data.val.targets(np.arange(1)).items()}
    # Nine cells see each object, and none is sure of it.
    boxes, scores = np.repeat(48 * GRID_BOXES, 9, 0), np.linspace(0.2, 0.1, 9 * 256, dtype=np.float32)
    outputs = {"boxes": torch.tensor(boxes)[None], "scores": torch.tensor(scores)[None, :, None]}
    monkeypatch.setattr(Detection, "losses", lambda *_: {"none": torch.zeros(1)})
    assert data.task.metrics(data.task.tally(outputs, batch))["ap50"] == pytest.approx(ap, abs=0.001)
    trained = recalled(Detection, data.task.spec, data.task.state_dict())
    found = trained.Reporter(trained).prediction({"boxes": boxes / 48, "scores": scores[:, None]}, (48, 48))
    assert len(found["boxes"]) == keys.get("max_boxes", 256)


def test_a_new_image_may_be_fuller_than_any_in_the_data(tmp_path):
    trained = data_of("detection", crowded(tmp_path, 2)).task
    outputs = {"boxes": GRID_BOXES, "scores": np.full((256, 1), 0.8, np.float32)}
    assert len(trained.Reporter(trained).prediction(outputs, (48, 48))["boxes"]) == 256


def test_lanes_beyond_the_usual_count_are_not_dropped(tmp_path):
    for name in "01":
        save_image(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.lines.txt").write_text("\n".join(f"{5 * lane} 23 {10 + 2 * lane} 2" for lane in range(6)))
    with pytest.raises(InputError, match=r"0\.png has 6 lanes, but a model finds only 4 by default; set slots"):
        data_of("lanes", {"format": "culane", "root": tmp_path})
    spec = data_of("lanes", {"format": "culane", "root": tmp_path, "slots": 8}).task.spec
    assert len(tusimple_lanes(spec, np.full((8, 4, 4), 255), np.ones(8), (4, 4), np.arange(4))) == 8
