"""Detection: MultiNet's worked examples, plain versions of its loops, and the benchmarks' own figures."""

import json
import tarfile

import numpy as np
import pytest
import torch
from helpers import backpropagated, batches, finish, recipe, save_image, start, task, train, trainer_of

import raytrain
from raytrain import InputError
from raytrain.data.labels.objects import Role
from raytrain.encoders.base import Features, Maps
from raytrain.tasks.detection import anchor_free, fastbox, geometry
from raytrain.tasks.detection.matching import overlaps
from raytrain.tasks.detection.nms import merged, stitch
from raytrain.tasks.detection.spec import DetectionSpec
from raytrain.tasks.detection.task import Detection

CELLS = geometry.cells_of(torch.zeros(1, 1, 12, 39), 32)


def spec(**keys):
    return DetectionSpec.model_validate(task("detection", **{"size": [384, 1248], "head": "fastbox"} | keys))


def objects(*boxes, roles=None, classes=None):
    count = len(boxes)
    roles, classes = roles or [Role.COUNTED] * count, classes or [1] * count
    return {"boxes": torch.tensor([boxes]).float(), "roles": torch.tensor([roles]), "classes": torch.tensor([classes])}


def places(flags):
    return {tuple(each) for each in flags.view(12, 39).nonzero().tolist()}


def test_fastbox_targets_and_losses_of_the_worked_example():
    batch = objects((100, 100, 180, 150))
    labels, wanted, _ = fastbox.targets(spec().fastbox, CELLS[0], batch)
    assert places(labels) == {(row, column) for row in (3, 4) for column in (3, 4, 5)}
    assert wanted[0, 3 * 39 + 3].tolist() == [28, 13, 80, 50]
    zeros = {name: torch.zeros(1, 468, 4) for name in ("first", "refined")}
    zeros |= {f"{name}_logits": torch.zeros(1, 468, 2) for name in zeros} | {"cells": CELLS}
    terms = [each.item() for each in fastbox.losses(spec(), zeros, batch).values()]
    assert terms[:4] == pytest.approx([0.693147, 0.216239, 0.069315, 0.014308], abs=1e-6)


def test_a_dont_care_region_masks_its_cells():
    batch = objects((500, 170, 590, 190), roles=[Role.REGION], classes=[0])
    labels, _, cared = fastbox.targets(spec().fastbox, CELLS[0], batch)
    assert places(~cared) == {(5, column) for column in range(15, 19)}
    assert not labels.any()


def test_a_cell_takes_the_nearest_box_even_if_a_far_one_overlaps_it_first():
    batch = objects((0, 90, 600, 130), (100, 100, 130, 130), (60, 60, 150, 150), classes=[1, 2, 3])
    assert fastbox.targets(spec().fastbox, CELLS[0], batch)[0].view(12, 39)[3, 3] == 2


@pytest.mark.parametrize(("rule", "taught"), [("center", [0, 1]), ("iou", [1, 0]), ("cell", [1, 1])])
def test_rezoom_is_taught_what_its_rule_says(rule, taught):
    wanted = torch.tensor([[[0.0, 0, 100, 100]] * 2])
    first = torch.tensor([[[21.0, 0, 100, 100], [19, 0, 40, 40]]])
    found = fastbox._is_inside(spec(fastbox={"rezoom_positive": rule}).fastbox, first, wanted)
    assert (torch.ones(1, 2) * found)[0].tolist() == taught


def test_fastbox_has_its_published_shape_and_samples_where_its_boxes_are():
    head = fastbox.Head(spec(), Features((512, 512), (8, 32)), 1)
    assert [tuple(each.shape) for each in head.parameters()] == [(500, 512), (6, 500), (128, 2804), (6, 128)]
    rows, columns = torch.meshgrid(torch.arange(48.0), torch.arange(156.0), indexing="ij")
    centres = torch.tensor([[[400.0, 100], [1240, 0]]], requires_grad=True)
    found = head.sample(torch.stack([columns, rows])[None], centres, torch.tensor([[[80.0, 40]] * 2])).view(2, 9, 2)
    expected = [[(400 + 80 * a) / 8, (100 + 40 * b) / 8] for a in (-0.25, 0, 0.25) for b in (-0.25, 0, 0.25)]
    torch.testing.assert_close(found[0], torch.tensor(expected))
    assert (found[1, :, 0].max(), found[1, :, 1].min()) == (155, 0)
    assert torch.autograd.grad(found[0].sum(), centres)[0][0, 0].tolist() == pytest.approx([9 / 8] * 2)
    plain = fastbox.Head(spec(fastbox={"rezoom": False}), Features((8,), (32,)), 3)
    outputs = plain(Maps([torch.zeros(1, 8, 12, 39)], (384, 1248)))
    assert len(fastbox.losses(spec(fastbox={"rezoom": False}), outputs, objects((1, 1, 50, 50)))) == 3


def plain_stitch(boxes, scores, tau):
    passes = [(0.8, 1), (0.7, 0.9), (0.6, 0.8), (0.5, 0.7), (0.4, 0.6), (0.3, 0.5), (0.2, 0.4), (0.1, 0.3)]
    ious, kept = overlaps(boxes, boxes)[0], {}
    shapes = [np.array([(a + c) / 2, (b + d) / 2, c - a, d - b]) for a, b, c, d in boxes]
    for low, high in [*passes, (0.05, 0.2), (0.02, 0.1), (0.005, 0.4), (0.001, 0.01)]:
        for index in (each for each in range(len(boxes)) if scores[each] > low):
            rivals = [each for each in kept if ious[index, each] > tau]
            rival = min(rivals, key=lambda each: np.abs(shapes[each] - shapes[index]).sum(), default=None)
            if rival is None:
                kept[index] = scores[index]
            elif scores[rival] < scores[index] <= high and ious[index, rival] > 0.7:
                del kept[rival]
                kept[index] = scores[rival]
    return kept


def test_stitching_matches_a_plain_loop():
    chance, replaced = np.random.default_rng(0), 0
    for _ in range(20):
        corners = chance.integers(0, 6, (80, 2)) * 40 + chance.integers(0, 14, (80, 2))
        boxes = np.hstack([corners, corners + chance.integers(50, 70, (80, 2))]).astype(np.float32)
        scores = (chance.random(80) ** 2).astype(np.float32)
        kept, reported = stitch(boxes, scores, np.zeros(80, int), 0.35)
        assert dict(zip(kept, reported, strict=True)) == plain_stitch(boxes, scores, 0.35)
        replaced += (reported != scores[kept]).sum()
    assert replaced > 5


@pytest.mark.parametrize("merge", ["nms", "stitch"])
def test_merging_keeps_classes_apart_and_drops_boxes_of_negative_size(merge):
    boxes = np.array([[1, 1, 4, 4], [1, 1, 4, 4.1], [6, 6, 5, 8]], np.float32) / 8
    scores = np.array([[0.9, 0], [0.5, 0.6], [0.99, 0]], np.float32)
    found = merged(spec(size=[80, 80], merge=merge), boxes, scores, (160, 320))
    assert (found.classes.tolist(), found.boxes[0].tolist()) == ([1, 2], [40, 20, 160, 80])
    assert len(merged(spec(merge=merge), boxes, 0 * scores, (160, 320)).boxes) == 0


def test_every_box_has_cells_on_its_own_level_however_thin():
    cells = torch.cat([geometry.cells_of(torch.zeros(1, 1, 256 // s, 256 // s), s)[0] for s in (32, 16, 8)])
    batch = objects((9, 9, 10, 11), (100, 20, 140, 60), (10, 100, 90, 190), (60, 60, 250, 250), (0, 0, 0, 0))
    batch["roles"][0, -1] = Role.NONE
    chosen, positive, _ = anchor_free.targets(cells, batch)
    strides = [set(cells[positive[0] & (chosen[0] == index), 2].tolist()) for index in range(5)]
    assert strides == [{8}, {8}, {16}, {32}, set()]


def test_a_box_that_augmentation_mostly_removes_is_ignored():
    batch = objects((-5, 0, 15, 10), (-18, 0, 2, 10), (50, 0, 60, 10)) | {"image": torch.zeros(1, 3, 40, 40)}
    found = Detection(spec()).augmented(batch)
    assert found["roles"].tolist() == [[Role.COUNTED, Role.REGION, Role.NONE]]
    assert found["boxes"][0, 0].tolist() == [0, 0, 15, 10]


@pytest.mark.parametrize("head", ["pyramid", "fastbox"])
def test_a_batch_without_objects_has_a_finite_loss(head):
    with trainer_of(recipe({"a": task("detection", head=head)})) as trainer:
        batch = next(batches(trainer, "a"))
        empty = {name: torch.zeros_like(batch[name]) for name in ("boxes", "roles", "classes")}
        loss = backpropagated(trainer, batch | empty)
        assert loss.terms["box"] == 0 < loss.total() < 10
        assert all(each.grad.isfinite().all() for each in trainer.model.trainable_parameters(["encoder"]).values())


def test_fastbox_learns_several_classes(tmp_path):
    keys = task("detection", head="fastbox", size=[64, 64], batch=16, augment=False, tap="layer3", train_eval=1)
    keys["fastbox"] = {"width": 32, "input_scale": 1}
    train(tmp_path, recipe({"a": keys}, steps=120, optimizer={"lr": 0.02}))
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["train_eval/a/ap50"] > 0.3


@pytest.fixture(scope="module")
def oracle(real_data, tmp_path_factory):
    with tarfile.open(real_data / "oracles/kitti_object/val_gt_val_pred.tar.gz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("oracle"), filter="data")
    return folder / "val_gt", folder / "val_pred"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("current", [86.7714, 76.6823, 60.4959, 83.7629, 76.0398, 59.6827, 86.9416, 77.1607, 61.3644]),
        ("kittibox", [88.7548, 78.4328, 62.2347, 83.8235, 76.4054, 59.7454, 88.8766, 78.8685, 63.0608]),
    ],
)
def test_kitti_figures_match_the_benchmarks_program(oracle, rules, expected):
    status, output, _ = finish(start("score", "kitti_object", *oracle, f"rules={rules}", "--json"))
    names = [f"ap{points}_{level}" for points in (40, 11, 41) for level in ("easy", "moderate", "hard")]
    assert status == 0
    assert [100 * json.loads(output)[name] for name in names] == pytest.approx(expected, abs=2e-4)


CAR = "Car 0 0 0 10 10 60 60 0 0 0 0 0 0 0"


def test_missing_predictions_are_never_scored_in_silence(tmp_path, capsys):
    for name, line in {"truth/1": CAR, "truth/2": CAR, "found/1": f"{CAR} 0.9", "other/9": f"{CAR} 0.9"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(line)
    truth, found = tmp_path / "truth", tmp_path / "found"
    with pytest.raises(InputError, match="no predictions for 1 of 2 images: 2"):
        raytrain.score("kitti_object", truth, found)
    with pytest.raises(InputError, match="other matches no image"):
        raytrain.score("kitti_object", truth, tmp_path / "other", ["missing=empty"])
    with pytest.raises(InputError, match=r"1\.txt, line 1: expected 16 fields"):
        raytrain.score("kitti_object", truth, truth)
    scores = [raytrain.score("kitti_object", truth, found, [f"missing={each}"])["ap50"] for each in ("skip", "empty")]
    assert scores == pytest.approx([1, 51 / 101])
    assert "1 of 2 images have no predictions" in capsys.readouterr().err


def test_road_folders_are_scored_from_the_camera_and_from_above(tmp_path):
    from PIL import Image

    mask = np.full((100, 200, 3), (255, 0, 0), np.uint8)
    mask[:50, :20], mask[60:] = (0, 0, 255), (255, 0, 255)
    guess = np.zeros((100, 200), np.uint8)
    guess[70:] = guess[:50, :20] = 200
    for name, pixels in {
        "gt_image_2/um_road_000000": mask,
        "gt_image_2/um_lane_000000": mask,
        "found/um_road_000000": guess,
    }.items():
        save_image(tmp_path / f"{name}.png")
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    scores = raytrain.score("kitti_road", tmp_path / "gt_image_2", tmp_path / "found")
    assert [scores[name] for name in ("max_f", "precision", "recall", "images")] == pytest.approx([6 / 7, 1, 0.75, 1])
    # A camera 2 m above the road, with a focal length of 100: the row of a point z metres ahead is 50 + 200 / z - 1.
    (tmp_path / "calib").mkdir()
    (tmp_path / "calib/um_000000.txt").write_text(
        "P2: 100 0 100 0 0 100 50 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_cam_to_road: 1 0 0 0 0 1 0 -2 0 0 1 0\n"
    )
    above = raytrain.score("kitti_road", tmp_path, tmp_path / "found", ["view=birds_eye"])
    found, road = (sum(min(2 * z, 20) for z in np.arange(6.025, 200 / rows, 0.05)) for rows in (21, 11))
    everything = sum(min(2 * z, 20) for z in np.arange(6.025, 46, 0.05))
    assert above["average_precision"] == pytest.approx((3 + 8 * road / everything) / 11, abs=0.002)
    assert 0.2 < found / road < 0.3  # so the recalls 0, 0.1 and 0.2 are reached with a precision of 1
