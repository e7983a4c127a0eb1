"""Transparent and 16-bit images, as training and `predict` see them."""

import io

import cv2
import numpy as np
import pytest
from helpers import job_of, recipe, task, train
from PIL import ExifTags, Image

import raytrain
from raytrain import InputError
from raytrain.data.decoders import ImageDecoder
from raytrain.serving.predictor import Predictor
from raytrain.tasks.base import Task


def decoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return ImageDecoder(image.size[::-1])(buffer.getvalue())


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "expected"), [(0, [0, 255]), (255, [255, 0])])
def test_ink_on_a_transparent_ground_shows(mode, ink, expected):
    image = Image.fromarray(np.array([[[ink] * 3 + [255], [ink] * 3 + [0]]], np.uint8))
    assert decoded(image.convert(mode))[0, :, 0].tolist() == expected


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_lone_image_of_12_bits_is_not_black(suffix, channels):
    values = np.array([[[4095, 2048, 0, 65535], [1024, 0, 0, 65535]]], np.uint16)[..., :channels]
    pixels = ImageDecoder((1, 2))(cv2.imencode(suffix, values)[1].tobytes())
    assert pixels[0].tolist() == ([[255] * 3, [64] * 3] if channels == 1 else [[0, 128, 255], [0, 0, 64]])


def test_16_bits_are_turned_upright():
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 3
    assert decoded(Image.fromarray(np.array([[4095, 0]], np.uint16)), exif=tags)[0, :, 0].tolist() == [0, 255]


def sensor_folder(root, **levels):
    for label, level in levels.items():
        (root / label).mkdir(parents=True)
        for index in range(12):
            Image.fromarray(np.full((8, 8), level, np.uint16)).save(root / label / f"{index}.png")
    return {"format": "image_folder", "root": str(root)}


def levels_of(data):
    prepared = job_of(recipe({"a": task("classification", data=data)})).data["a"]
    splits = prepared.train, prepared.val
    return {level for split in splits for level in np.unique(split.read(np.arange(len(split)))["image"]).tolist()}


@pytest.mark.parametrize(
    ("dim", "bright", "expected"), [(200, 4000, {12, 250}), (100, 250, {100, 250}), (4000, 60000, {15, 234})]
)
def test_a_datasets_16_bit_images_share_one_range(tmp_path, dim, bright, expected):
    assert levels_of(sensor_folder(tmp_path, dim=dim, bright=bright)) == expected


def test_a_stray_image_or_a_stuck_pixel_does_not_darken_the_rest(tmp_path):
    data = sensor_folder(tmp_path, dim=200, bright=4000)
    Image.fromarray(np.full((8, 8), 65535, np.uint16)).save(tmp_path / "bright/0.png")
    stuck = np.full((480, 480), 4000, np.uint16)
    stuck[0, 0] = 65535
    for index in range(1, 6):
        Image.fromarray(stuck).save(tmp_path / f"bright/{index}.png")
    assert levels_of(data) == {12, 250, 255}


def test_tasks_whose_ranges_differ_widely_are_refused(tmp_path):
    tasks = {
        name: task("classification", data=sensor_folder(tmp_path / name, dim=10, bright=level))
        for name, level in (("a", 4000), ("b", 60000))
    }
    with pytest.raises(InputError, match=r"/a use 12 bits and those in .*/b 16"):
        job_of(recipe(tasks))


def test_from_torch_keeps_16_bits(tmp_path):
    pairs = [(Image.fromarray(np.full((8, 8), level, np.uint16)), str(level)) for level in (200, 4000) * 3]
    assert levels_of(raytrain.from_torch(pairs, out=tmp_path / "stored")) == {12, 250}


def test_predict_and_resume_see_images_as_the_run_did(tmp_path, monkeypatch):
    keys = recipe({"a": task("classification", data=sensor_folder(tmp_path / "data", dim=200, bright=4000))}, steps=1)
    train(tmp_path / "run", keys)
    seen, outputs = [], Predictor.outputs
    monkeypatch.setattr(Predictor, "outputs", lambda self, given: seen.extend(given.values()) or outputs(self, given))

    def level_in_predict(source):
        raytrain.load(source)([tmp_path / "data/dim/0.png", Image.open(tmp_path / "data/dim/0.png")])
        return np.unique(seen.pop()).tolist()

    assert level_in_predict(tmp_path / "run") == [12]
    # A checkpoint without a rendering was trained on the high bytes, and stays with them.
    with monkeypatch.context() as older:
        older.setattr(Task, "state_dict", lambda self: {"classes": self.classes})
        train(run := tmp_path / "older", keys)
    assert level_in_predict(run) == [0]
    train(run, keys, ["steps=2"])
    assert level_in_predict(run / "checkpoints/step-00000002") == [0]
