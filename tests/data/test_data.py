import io
import os

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import save_image
from PIL import Image
from torchvision.transforms.v2 import functional as reference

from raytrain.data import samples
from raytrain.data.augment import DRAWS, Augmenter, Normalizer
from raytrain.data.batch import select
from raytrain.data.decoders import IGNORE, ImageDecoder
from raytrain.data.fields import Field
from raytrain.data.prefetcher import Prefetcher, read_here
from raytrain.data.split import Split
from raytrain.plan.samplers import samples_of
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.task_spec import TaskSpec
from raytrain.storage import StoragePath

EVERYTHING = Augment(
    flip=0.5, scale=(0.7, 1.4), shift=0.1, rotate=30, brightness=0.2, contrast=0.3, saturation=0.3, hue=0.1, erase=0.5
)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def split_of(folder, share=1.0, budget=1 << 30, size=(24, 32)):
    paths = sorted(map(str, folder.glob("*.png")))
    table = pa.table({"image": paths, "label": range(len(paths))})
    return Split(StoragePath.parse(folder), table, {"image": ImageDecoder(size)}, share, budget)


@pytest.fixture
def pixels(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_CACHE", str(tmp_path / "cache"))
    return np.stack([save_image(tmp_path / f"{index}.png", index) for index in range(10)])


@pytest.fixture
def loads(monkeypatch):
    paths, load = [], samples.load
    monkeypatch.setattr(samples, "load", lambda root, path: paths.append(os.path.basename(path)) or load(root, path))
    return paths


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_every_colour_mode_decodes_to_the_same_grey(mode):
    image = (
        Image.new("I;16", (8, 8), 102 * 257) if mode == "I;16" else Image.new("RGB", (8, 8), (102,) * 3).convert(mode)
    )
    assert np.all(ImageDecoder((4, 6))(encoded(image, "TIFF" if mode == "CMYK" else "PNG")) == 102)


def test_exif_rotation_is_applied():
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    decoded = ImageDecoder((16, 8))(encoded(Image.fromarray(np.rot90(upright)), "JPEG", exif=exif, quality=100))
    assert np.abs(decoded.astype(int) - upright[::4, ::4]).max() < 5


def test_a_huge_image_is_refused_before_it_is_decoded():
    with pytest.raises(ValueError, match="more than 80,000,000 pixels"):
        ImageDecoder((4, 4))(b"P5 9000 9000 255 ")


@pytest.mark.parametrize(("share", "decoded_again"), [(0, 10), (0.5, 5), (1, 0)])
def test_pixels_are_the_same_whatever_the_cache_holds(tmp_path, pixels, loads, share, decoded_again):
    rows = np.array([3, 9, 3, 0, 1, 2, 4, 5, 6, 7, 8])
    assert np.array_equal(split_of(tmp_path, share).read(rows)["image"], pixels[rows])
    loads.clear()
    assert np.array_equal(split_of(tmp_path, share).read(rows)["image"], pixels[rows])
    assert len(loads) == decoded_again


def test_a_changed_file_invalidates_its_entry_and_no_other(tmp_path, pixels, loads):
    split_of(tmp_path).scan(10)
    pixels[4] = save_image(tmp_path / "4.png", 99)
    loads.clear()
    assert np.array_equal(split_of(tmp_path).read(np.arange(10))["image"], pixels)
    assert loads == ["4.png"]


def test_old_cache_files_make_room_within_the_budget(tmp_path, pixels):
    for height in (20, 21, 22):
        split_of(tmp_path, budget=45_000, size=(height, 32)).scan(10)
    sizes = sorted(file.stat().st_size for file in (tmp_path / "cache").glob("*.pixels"))
    assert sizes == [10 * (height * 32 * 3 + 8) for height in (21, 22)]


def test_an_unusable_cache_folder_only_costs_speed(tmp_path, pixels):
    (tmp_path / "cache").write_text("a file is in the way")
    assert np.array_equal(split_of(tmp_path).read(np.arange(10))["image"], pixels)


@pytest.mark.parametrize("share", [0, 1])
def test_a_feed_serves_its_positions_in_order_past_what_was_expected(tmp_path, pixels, share):
    feed = Prefetcher(
        split_of(tmp_path, share), read_here, range(1, 999, 3), lambda at: samples_of(at % 10), 2, expected=40
    )
    taken = [feed.take(count) for count in (1, 2, 30, 5, 70, 2)]
    feed.close()
    rows = np.arange(1, 999, 3)[:110] % 10
    assert np.array_equal(np.concatenate([each["label"] for each in taken]), rows)
    assert np.array_equal(np.concatenate([each["image"] for each in taken]), pixels[rows])


def test_a_fingerprint_follows_the_values_and_not_the_chunks():
    table = pa.table({"image": [f"{n}.png" for n in range(21)], "flag": [n % 3 == 0 for n in range(21)]})
    assert samples.fingerprint(table) == samples.fingerprint(pa.concat_tables([table[:5], table[5:]]))
    assert samples.fingerprint(table[1:]) != samples.fingerprint(table[:-1])


def augmenter(spec, crop=None, **geometry):
    keys = TaskSpec.model_construct(augment=spec, crop=crop)
    fields = {name: Field((8, 8), np.dtype(np.uint8), kind) for name, kind in geometry.items()}
    return Augmenter(keys, fields, Normalizer([0] * 3, [1 / 255] * 3, None), torch.device("cpu"))


def random_batch(count=16):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(90, 160, (count, 40, 60, 3), dtype=torch.uint8, generator=generator)
    return {"image": images, "draws": torch.rand(count, DRAWS, generator=generator)}


def test_a_samples_augmentation_does_not_depend_on_its_batch():
    batch = random_batch()
    whole = augmenter(EVERYTHING)(batch)["image"]
    for workers in (2, 16):
        assert torch.equal(augmenter(EVERYTHING)(select(batch, slice(1, None, workers)))["image"], whole[1::workers])


@pytest.mark.parametrize(
    ("spec", "crop"),
    [
        (Augment(flip=0.5), None),
        (Augment(flip=0.5, scale=(0.7, 1.4), shift=0.1, rotate=30), None),
        (Augment(flip=0.5, upside_down=0.5, trim=8, scale=(0.8, 1.2), scale_sigma=0.2, scale_chance=0.5), (36, 56)),
    ],
)
def test_images_masks_points_and_boxes_move_together(spec, crop):
    batch = random_batch()
    batch["mask"] = torch.zeros(16, 40, 60, dtype=torch.uint8)
    batch["mask"][:, 14:22, 20:30] = 1
    batch["image"] = 255 * batch["mask"][..., None].expand(-1, -1, -1, 3)
    batch |= {"centre": torch.tensor([[25.0, 18]] * 16), "box": torch.tensor([[20.0, 14, 30, 22]] * 16)}
    moved = augmenter(spec, crop, mask="mask", centre="points", box="boxes")(batch)
    assert 0 < (moved["centre"][:, 0] > 30).sum() < 16
    for image, mask, centre, box in zip(moved["image"], moved["mask"], moved["centre"], moved["box"], strict=True):
        places = (mask == 1).nonzero().flip(1) + 0.5
        assert ((image[0] > 127) != (mask == 1)).sum() <= 12
        assert places.mean(0).tolist() == pytest.approx(centre.tolist(), abs=0.6)
        assert [*places.amin(0).tolist(), *places.amax(0).tolist()] == pytest.approx(box.tolist(), abs=1.6)


def test_what_moves_in_from_outside_is_ignored():
    batch = random_batch() | {"mask": torch.ones(16, 40, 60, dtype=torch.uint8)}
    masks = augmenter(Augment(scale=(0.5, 0.5)), mask="mask")(batch)["mask"]
    assert (masks[:, 10:30, 15:45] == 1).all()
    assert (masks == IGNORE).sum() == 16 * (40 * 60 - 20 * 30)


@pytest.mark.parametrize(("name", "draw"), [("contrast", 1), ("saturation", 2)])
def test_colour_changes_match_torchvision(name, draw):
    batch = random_batch(4)
    changed = augmenter(Augment(**{name: 0.4}))(batch)["image"]
    for image, draws, result in zip(batch["image"], batch["draws"], changed, strict=True):
        factor = 1 + 0.4 * (2 * draws[draw].item() - 1)
        expected = 255 * getattr(reference, f"adjust_{name}")(image.permute(2, 0, 1) / 255, factor)
        torch.testing.assert_close(result, expected, atol=0.05, rtol=0)


def test_hue_keeps_luma_and_erasing_keeps_to_its_area():
    batch = random_batch(64)
    plain, turned = (augmenter(spec)(batch)["image"] for spec in (Augment(), Augment(hue=0.3)))
    torch.testing.assert_close(reference.rgb_to_grayscale(turned), reference.rgb_to_grayscale(plain), atol=0.05, rtol=0)
    assert (turned - plain).abs().mean() > 5
    erased = (augmenter(Augment(erase=0.5))(batch)["image"] == 0).float().mean((1, 2, 3))
    assert 20 < (erased > 0).sum() < 44
    assert 0.01 < erased[erased > 0].min() < erased.max() < 0.36


def corners_after(spec, crop=None, resolution=1.0, box=(0, 0, 60, 40)):
    batch = random_batch(400) | {"box": torch.tensor([[box]] * 400, dtype=torch.float32)}
    moved = augmenter(spec, crop, box="boxes")(batch, resolution)
    return moved["box"][:, 0], moved["image"].shape[2:]


def test_trimming_cuts_whole_rows_and_columns_from_one_corner():
    boxes, _ = corners_after(Augment(trim=5, trim_chance=0.8))
    cut = 60 - 60 * 60 / (boxes[:, 2] - boxes[:, 0])
    assert set(cut.round(decimals=2).tolist()) == {0, 1, 2, 3, 4, 5}
    assert (cut < 0.1).float().mean() == pytest.approx(0.2, abs=0.06)
    keeps_top_left, keeps_bottom_right = boxes[:, :2].abs() < 1e-3, (boxes[:, 2:] - torch.tensor([60, 40])).abs() < 1e-3
    assert (keeps_top_left.all(1) | keeps_bottom_right.all(1)).all()


def test_a_normal_zoom_has_its_chance_spread_and_limits():
    boxes, _ = corners_after(Augment(scale=(0.4, 1.2), scale_sigma=0.15, scale_chance=0.4))
    zooms = (boxes[:, 2] - boxes[:, 0]) / 60
    assert ((zooms - 1).abs() > 1e-5).float().mean() == pytest.approx(0.4, abs=0.07)
    assert zooms.max() == pytest.approx(1.2)
    assert (1 - zooms[zooms < 0.9999]).square().mean().sqrt() == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize(("width", "least"), [(40, 20), (22, 20), (10, 10)])
def test_a_zoom_spares_narrow_boxes(width, least):
    boxes, _ = corners_after(Augment(scale=(0.3, 1.1), narrowest_box=20), box=(5, 5, 5 + width, 30))
    assert (boxes[:, 2] - boxes[:, 0]).min() == pytest.approx(least, abs=1e-3)


def test_a_patch_lies_anywhere_and_resolution_shrinks_the_targets_too():
    boxes, size = corners_after(Augment(), crop=(38, 56))
    assert size == (38, 56)
    assert set(map(tuple, (-boxes[:, :2]).tolist())) == {(left, top) for left in range(5) for top in range(3)}
    boxes, size = corners_after(Augment(), resolution=0.5)
    assert (size, boxes[0].tolist()) == ((21, 32), pytest.approx([0, 0, 32, 21]))


def test_lists_of_targets_are_padded_with_zeros(tmp_path, pixels):
    pairs = pa.array([[[1, 2], [3, 4]], [], [[5, 6]]], pa.list_(pa.list_(pa.float64(), 2)))
    table = pa.table({"image": ["0.png", "1.png", "2.png"], "pairs": pairs})
    split = Split(StoragePath.parse(tmp_path), table, {"image": ImageDecoder((4, 4))}, 0, 0)
    assert split.targets(np.array([2, 1]))["pairs"].tolist() == [[[5, 6], [0, 0]], [[0, 0], [0, 0]]]
