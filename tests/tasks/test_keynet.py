"""The small detector and orientation estimator of `keypoint_networks: keynet`."""

import math

import cv2
import numpy as np
import pytest
import torch
from helpers import batches, checkpoint, differing, recipe, rows, task, train, trainer_of
from PIL import Image
from torch.nn import functional

import raytrain
from raytrain.data.labels import keypoints
from raytrain.formats.textures import texture
from raytrain.tasks.local_features import keynet, patches

PLAIN_VIEWS = {"format": "textures", "photos": 4, "points": 20, "lighting": 0, "rotate": 180}


def keys_of(**keys):
    return task("local_features", keypoint_networks="keynet", **keys)


@pytest.mark.parametrize("rotation", [False, True])
@pytest.mark.parametrize("is_exact", [True, False])
def test_both_views_are_scored_at_the_same_places(rotation, is_exact, monkeypatch):
    if not is_exact:  # as for COLMAP's points, whose positions and angles are all that is known
        monkeypatch.setattr(patches, "_WARPED_PHOTOS", ())
    data = PLAIN_VIEWS | {"tilt": 1.7 if is_exact else 1}
    keys = keys_of(data=data, batch=32, subtask="kp", rotation=rotation, augment={"scale": [0.85, 1.18]})
    with trainer_of(recipe({"a": keys})) as trainer:
        batch, detector = next(batches(trainer, "a")), trainer.model.head("a").kp
    inner = slice(keynet.BORDER, -keynet.BORDER)
    detector.dense = lambda images: images[:, 0, inner, inner]  # so that the scores are the grey levels
    found = detector.in_both_views(batch["image"].unflatten(0, (32, 2)), batch["offset"], batch["zoom"], batch["warp"])
    assert 0.6 < found["in_both"].float().mean() < 0.95
    assert found["views"].diff(dim=1)[:, 0][found["in_both"]].abs().mean() < 2.5


def test_the_loss_wants_one_sharp_peak_at_the_same_place():
    peaks, in_both = torch.zeros(40, 40), torch.ones(1, 40, 40, dtype=torch.bool)
    peaks[3::8, 3::8] = 30 + 20 * torch.arange(25.0).view(5, 5)
    flat, same, apart = (torch.stack(views)[None] for views in ((0 * peaks,) * 2, (peaks,) * 2, (peaks, peaks.roll(3))))
    assert keynet.repeatability_loss(flat, in_both).item() == pytest.approx(2 * math.log(8 * 20 * 40) / 3)
    assert keynet.repeatability_loss(same, in_both) < 1e-3 < 20 < keynet.repeatability_loss(apart, in_both)
    assert [keynet.repeated_share(views, in_both).item() for views in (same, apart)] == [1, 0]
    assert keynet.repeatability_loss(apart, ~in_both) == 0


def test_the_orientation_turns_with_the_patch_before_any_training():
    torch.manual_seed(0)
    estimator, centres = keynet.PolarOrientation().double(), torch.zeros(4, 2).double()
    images = functional.interpolate(255 * torch.rand(4, 1, 8, 8), 64, mode="bilinear").double()
    cos, sin = estimator(images, centres).T
    turned = estimator(images.rot90(1, (3, 2)), centres)
    torch.testing.assert_close(turned, torch.stack([-sin, cos], 1), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    stages = [
        {"name": "kp", "steps": 30},
        {"name": "joint", "tasks.a": {"subtask": "joint", "finetune": "ori+desc", "batch": 32}},
    ]
    keys = recipe({"a": keys_of(subtask="kp", rotation=True)}, steps=20, optimizer={"lr": 0.01}, stages=stages)
    train(folder := tmp_path_factory.mktemp("keynet") / "run", keys)
    return folder


def test_the_detector_learns_alone_and_the_others_at_its_peaks(trained):
    first, *_, last = (row["train/a/loss"] for row in rows(trained / "kp"))
    assert last < 0.7 * first
    changed = differing(checkpoint(trained / "kp", 30), checkpoint(trained / "joint", 20))
    assert {name.split(".")[2] for name in changed} == {"ori", "desc"}


def test_a_turned_and_shrunk_photo_is_matched_with_as_many_points_as_sift_has(trained, tmp_path):
    first = keypoints.grey(texture([9], 288))
    change = np.vstack([cv2.getRotationMatrix2D((143.5, 143.5), 100, 0.5**0.5), [0, 0, 1]])
    second = cv2.warpPerspective(cv2.GaussianBlur(first, (0, 0), 0.6), change, first.shape, borderValue=128)
    (folder := tmp_path / "v_one").mkdir()
    for number, pixels in enumerate((first, second), 1):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    np.savetxt(folder / "H_1_2", change)
    keys = {"data": {"format": "hpatches", "root": tmp_path}, "equal_counts": True, "keypoints": 150}
    scores = raytrain.evaluate(trained, {f"tasks.a.{key}": value for key, value in keys.items()}, quiet=True)
    assert scores["val/a/keypoints"] == scores["val/a/sift_keypoints"] > 100
    assert scores["val/a/mma1"] > 0.5  # an error in the levels' coordinates would show at one pixel
    assert scores["val/a/homography1"] == 1


@pytest.mark.parametrize("size", [(1, 1), (32, 33), (40, 300)])
def test_an_image_without_corners_has_no_keypoints(trained, size):
    assert raytrain.load(trained)(Image.new("L", size))["a"]["descriptors"].shape == (0, 128)
