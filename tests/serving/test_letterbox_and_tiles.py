"""Boxes and masks find their way back from a padded canvas, and from tiles."""

import json

import numpy as np
import pytest
import torch
from helpers import job_of, recipe, task, train
from PIL import Image
from safetensors import safe_open
from scipy import ndimage

import raytrain
from raytrain import InputError
from raytrain.data.canvas import PADDING, Canvas
from raytrain.data.tiles import tiles_of
from raytrain.serving.network import EncoderPass

SIDE = 64


def scene(frame, boxes):
    pixels = np.zeros((*frame, 3), np.uint8)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right, 0] = 255
    return pixels


def write_scenes(root):
    """A red box in each of several shapes of image, labelled as a box and as a mask."""
    for split in ("train", "val"):
        for index, (height, width) in enumerate([(90, 300), (300, 100), (128, 128), (500, 330)]):
            pixels = scene((height, width), [(width // 5, height // 2, width * 3 // 5, height * 9 // 10)])
            pixels[..., 2] = 9 * (split == "val")
            for folder in ("images", "masks", "labels"):
                (root / folder / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / f"images/{split}/{index}.jpg", quality=98)
            Image.fromarray(pixels[..., 0] // 255).save(root / f"masks/{split}/{index}.png")
            (root / f"labels/{split}/{index}.txt").write_text("0 0.4 0.7 0.4 0.4\n")
    kinds = {"boxes": ("detection", "yolo"), "mask": ("segmentation", "mask_folder")}
    tasks = {
        name: {"type": kind, "input": "camera", "width": 8, "data": {"format": format, "root": str(root)}}
        for name, (kind, format) in kinds.items()
    }
    return recipe(tasks, inputs={"camera": {"size": SIDE, "batch": 4}}, steps=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return train(folder / "run", write_scenes(folder / "data")).folder


@pytest.fixture
def finder_of_red(monkeypatch):
    """In place of the network: it sees exactly the red blobs of three pixels or more."""

    def forward(self, images):
        is_red = (images[..., 0] > 127) & (images[..., 1] < 60)
        boxes, scores, masks = (
            torch.zeros(len(images), 50, 4),
            torch.zeros(len(images), 50, 1),
            torch.zeros(is_red.shape),
        )
        for index, red in enumerate(is_red.numpy()):
            for number, (rows, columns) in enumerate(ndimage.find_objects(ndimage.label(red)[0])):
                if min(rows.stop - rows.start, columns.stop - columns.start) >= 3:
                    boxes[index, number] = torch.tensor([columns.start, rows.start, columns.stop, rows.stop]) / SIDE
                    scores[index, number], masks[index, rows, columns] = 0.9, 1
        return {
            "boxes": {"boxes": boxes, "scores": scores},
            "mask": {"probabilities": torch.stack([1 - masks, masks], 1)},
        }

    monkeypatch.setattr(EncoderPass, "forward", forward)


def test_images_of_different_shapes_keep_them_and_their_labels_follow(tmp_path):
    job = job_of(write_scenes(tmp_path))
    assert job.recipe.inputs["camera"].fit == "letterbox"
    block = job.inputs["camera"].train.read(np.arange(4))
    assert [Image.fromarray(mask != 255).getbbox() for mask in block["mask::mask"]] == [
        *((0, 22, 64, 41), (21, 0, 42, 64), (0, 0, 64, 64), (11, 0, 53, 64))
    ]
    for image, mask, (box,) in zip(block["image"], block["mask::mask"], block["boxes::boxes"], strict=True):
        assert (image[mask == 255] == PADDING).all()
        for pixels in (image[..., 0] > 127, mask == 1):
            assert Image.fromarray(pixels).getbbox() == pytest.approx(box.tolist(), abs=0.9)


def test_boxes_come_back_from_the_canvas():
    rng = np.random.default_rng(0)
    for frame in map(tuple, rng.integers(1, 3000, (50, 2)).tolist()):
        canvas, boxes = Canvas((96, 160), "letterbox"), rng.random((5, 4)) * np.tile(frame[::-1], 2)
        assert canvas.boxes_to(frame, canvas.boxes_from(frame, boxes)) == pytest.approx(boxes, abs=1e-3)


@pytest.mark.parametrize("frame", [(100, 256), (256, 70)])
def test_predictions_are_in_the_images_own_pixels(run, finder_of_red, frame):
    pixels = scene(frame, [(20, 40, 60, 88)])
    found = raytrain.load(run)(pixels)
    assert found["boxes"]["boxes"].tolist() == [pytest.approx([20, 40, 60, 88], abs=2.1)]
    assert Image.fromarray(found["mask"]["mask"]).getbbox() == pytest.approx((20, 40, 60, 88), abs=2.1)


def test_an_export_says_how_its_images_are_fitted(run, tmp_path):
    raytrain.export(run, out=tmp_path / "model.safetensors", quiet=True)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fit"]) == {"images": "letterbox"}


def test_tiles_find_each_small_object_once_and_a_large_one_whole(run, finder_of_red, tmp_path):
    rng = np.random.default_rng(0)
    corners = np.array([(x, y) for x in range(10, 300, 37) for y in range(10, 380, 41)]) + rng.integers(0, 20, (80, 2))
    truth = np.vstack([np.hstack([corners, corners + 8]), [[350, 50, 590, 330]]])
    pixels = scene((420, 640), truth.tolist())
    assert len(raytrain.load(run)(pixels)["boxes"]["boxes"]) == 1
    found = raytrain.load(run, tile=SIDE)(pixels)
    gaps = np.abs(found["boxes"]["boxes"][:, None] - truth).max(2)
    assert len(gaps) == len(truth) and (gaps.min(0)[:-1] <= 2).all() and gaps.min(0)[-1] <= 10
    assert np.array_equal(found["mask"]["mask"], pixels[..., 0] // 255)
    Image.fromarray(pixels).save(tmp_path / "large.png")
    raytrain.predict(run, tmp_path / "large.png", out=tmp_path / "found", tile=SIDE, quiet=True)
    assert len((tmp_path / "found/boxes/large.txt").read_text().splitlines()) == len(truth)


def test_the_cores_of_the_tiles_cover_each_pixel_once():
    for height, width, side in np.random.default_rng(0).integers((1, 1, 32), 400, (100, 3)).tolist():
        covered = np.zeros((height, width), int)
        for tile in tiles_of((height, width), (48, 64), side, pyramid=False):
            covered[tile.window][tile.core] += 1
        assert (covered == 1).all()


def test_what_cannot_be_letterboxed_or_tiled_is_refused(run, tmp_path):
    with pytest.raises(InputError, match="the type lanes cannot be letterboxed"):
        job_of(recipe({"a": task("lanes", fit="letterbox")}))
    with pytest.raises(InputError, match="at least 32, not 0"):
        raytrain.load(run, tile=0)
    with pytest.raises(InputError, match="this model has neither"):
        raytrain.load(train(tmp_path, recipe(steps=1)).folder, tile=64)
