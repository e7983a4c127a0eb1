"""Segmentation's default losses, and its scores at the labels' own resolution."""

import numpy as np
import pytest
import torch
from helpers import job_of, recipe, task, train
from PIL import Image
from torch.nn import functional

import raytrain
from raytrain.recipe.loading import load_recipe
from raytrain.tasks.segmentation import resampling
from raytrain.tasks.segmentation.task import Segmentation


@pytest.mark.parametrize("size", [(12, 16), (11, 15)])
def test_losses_at_half_resolution_are_those_of_every_pixel(size):
    torch.manual_seed(0)
    keys = task("segmentation", class_weights=[1, 2, 3, 4], dice=0.5, tversky=2, tversky_miss=0.8)
    segmentation, logits = Segmentation(load_recipe(recipe({"a": keys})).tasks["a"]), torch.randn(3, 4, 6, 8)
    masks = torch.tensor([0, 1, 3, 255], dtype=torch.uint8)[torch.randint(4, (3, *size))]
    masks[2] = 255
    terms = segmentation.losses({"logits": logits}, {"mask": masks})
    full = functional.interpolate(logits, scale_factor=2)[..., : size[0], : size[1]]
    plain = functional.cross_entropy(full, masks.long(), torch.arange(1.0, 5), ignore_index=255, reduction="none")
    torch.testing.assert_close(terms["cross_entropy"], plain.sum((1, 2)))
    assert terms["accuracy"].tolist() == (full.argmax(1) == masks).sum((1, 2)).tolist()
    for name, weight, miss in (("dice", 0.5, 0.5), ("tversky", 2, 0.8)):
        indices = []
        for label in (0, 1, 3):
            probability, is_true = full[0].softmax(0)[label][masks[0] != 255], masks[0][masks[0] != 255] == label
            found, missed, false = (
                probability[is_true].sum(),
                (1 - probability[is_true]).sum(),
                probability[~is_true].sum(),
            )
            indices.append(found / (found + miss * missed + (1 - miss) * false))
        assert terms[name][0].item() == pytest.approx(weight * (1 - np.mean(indices)), rel=5e-3)
        assert terms[name][2] == 0


def write_stripes(root, sizes):
    """Each mask has a line of one pixel, which is lost at the model's size."""
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        for index, (height, width) in enumerate(sizes):
            mask = np.zeros((height, width), np.uint8)
            mask[:, width // 2 :], mask[0] = 1, 2
            image = (mask[..., None] * 90 + rng.integers(0, 60, (height, width, 3))).astype(np.uint8)
            for folder, pixels in (("images", image), ("masks", mask)):
                (root / folder / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / folder / split / f"{index}.png")
    (root / "classes.txt").write_text("left\nright\nline\n")
    return {"format": "mask_folder", "root": str(root)}


def test_a_class_with_few_pixels_weighs_more(tmp_path):
    keys = task("segmentation", data=write_stripes(tmp_path, [(48, 48)] * 8))
    weights = np.array(job_of(recipe({"a": keys})).tasks["a"].balanced_weights)
    shares = np.array([47 / 96, 47 / 96, 1 / 48])
    assert weights[2] / weights[0] == pytest.approx(((shares[0] + 0.01) / (shares[2] + 0.01)) ** 0.5, rel=0.01)
    assert weights @ shares == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
def test_validation_scores_the_masks_that_predict_gives(tmp_path, monkeypatch, fit):
    monkeypatch.setattr(resampling, "_VALUES_PER_STRIP", 9000)
    sizes = [(200, 130), (150, 260), (170, 170), (240, 160)]
    keys = recipe({"a": task("segmentation", data=write_stripes(tmp_path / "data", sizes), fit=fit, batch=4)}, steps=8)
    metrics, model = train(tmp_path / "run", keys).metrics, raytrain.load(tmp_path / "run")
    truth = np.concatenate([np.ravel(Image.open(tmp_path / f"data/masks/val/{index}.png")) for index in range(4)])
    found = np.concatenate(
        [model(tmp_path / f"data/images/val/{index}.png")["a"]["mask"].ravel() for index in range(4)]
    )
    ious = [
        np.sum((truth == label) & (found == label)) / np.sum((truth == label) | (found == label)) for label in range(3)
    ]
    assert 0.05 < max(ious) < 1
    assert [metrics[f"val/a/iou/{name}"] for name in ("left", "right", "line")] == pytest.approx(ious, abs=1e-3)
    assert metrics["val/a/miou"] == pytest.approx(np.mean(ious), abs=1e-3)
