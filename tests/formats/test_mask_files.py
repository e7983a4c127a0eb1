"""Where masks lie, and what their values mean."""

import io

import numpy as np
import pytest
from formats.drawn_files import blocks, images, mask, read, write
from PIL import Image, ImageFilter

from raytrain import InputError
from raytrain.data.samples import picture_size
from raytrain.storage import StoragePath

OBJECT = (10, 10, 35, 30)


def with_masks(root, picture, suffix="png"):
    files = {f"images/{name}.jpg": None for name in "abc"}
    return write(root, files | {f"masks/{name}.{suffix}": picture for name in "abc"})


def blurred(values):
    return Image.fromarray(values).filter(ImageFilter.GaussianBlur(1))


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}/a.jpg", "{}/a_mask.png"),
        ("set/images/{}/a.jpg", "set/annotations/{}/a.png"),
        ("{}_images/a.jpg", "{}_masks/a.gif"),
        ("segmentation/{}/input/a.jpg", "segmentation/{}/Ground Truth/a_segmentation.png"),
        ("images/{}.jpg", "masks/{0}/{0}.png"),
    ],
)
def test_splits_and_pairs_wherever_they_lie(tmp_path, image, label):
    for index, split in enumerate(("training", "valid", "test"), 1):
        write(tmp_path, {image.format(split): None, label.format(split): blocks((index, *OBJECT))})
    dataset = read("mask_folder", tmp_path, skip_unlabelled=True)
    assert images(dataset) == [[image.format("training")], [image.format("valid")]]
    assert (dataset.masks.classes, dataset.val["mask"].to_pylist()) == (("0", "1", "2"), [label.format("valid")])


def test_lists_divide_a_single_training_folder(tmp_path):
    with_masks(tmp_path / "train_data", blocks((1, *OBJECT)))
    dataset = read("mask_folder", write(tmp_path, {"train.txt": "c\na", "val.txt": "images/b.jpg masks/b.png"}))
    assert images(dataset) == [[f"train_data/images/{name}.jpg" for name in side] for side in ("ca", "b")]


def test_two_folders_of_masks_are_both_named_until_one_is_chosen(tmp_path):
    with_masks(tmp_path, blocks((1, *OBJECT)))
    write(tmp_path, {f"gt/{name}.png": blocks((2, *OBJECT)) for name in "abc"})
    with pytest.raises(InputError, match=r"gt/a\.png and .*masks/a\.png could each be"):
        read("mask_folder", tmp_path)
    assert read("mask_folder", tmp_path, images="images", masks="gt").masks.classes == ("0", "2")


def test_a_validation_folder_without_masks_is_refused(tmp_path):
    write(tmp_path, {"train/images/a.jpg": None, "train/masks/a.png": blocks((1, *OBJECT)), "val/b.jpg": None})
    with pytest.raises(InputError, match=r"validation files .* val/b\.jpg"):
        read("mask_folder", tmp_path)


@pytest.mark.parametrize("keys", [{}, {"classes": ["sky", "bird"]}, {"classes": {"sky": 0, "bird": 255}}])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_soft_edges_and_jpeg_give_two_classes(tmp_path, suffix, keys):
    sharp = blocks((255, *OBJECT))
    picture = blurred(sharp) if suffix == "png" else Image.fromarray(sharp).convert("RGB")
    dataset = read("mask_folder", with_masks(tmp_path, picture, suffix), **keys)
    assert len(dataset.masks.classes) == 2
    assert (mask(dataset) != sharp // 255).sum() <= 4  # the corners


@pytest.mark.parametrize(
    ("picture", "suffix"),
    [
        (blurred(blocks((255, *OBJECT), (128, 50, 10, 70, 30))), "png"),
        (blurred(blocks((255, *OBJECT), (2, 50, 10, 70, 30))), "png"),
        (blocks((255, *OBJECT), (128, 50, 10, 70, 30)), "jpg"),
        (blocks((255, *OBJECT), *((value, 40, value // 10, 80, value // 10 + 2) for value in (60, 120, 180))), "png"),
    ],
)
def test_a_grey_class_is_never_taken_for_a_soft_edge(tmp_path, picture, suffix):
    with pytest.raises(InputError, match=r"masks/[abc]\.\w+: the mask holds"):
        read("mask_folder", with_masks(tmp_path, picture, suffix))


def test_palette_indices_may_have_gaps_and_colours_need_no_list(tmp_path):
    picture = Image.fromarray(blocks((15, *OBJECT), (6, 0, 0, 1, 1), (255, 70, 0, 80, 9)))
    picture.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    assert read("mask_folder", with_masks(tmp_path, picture)).masks.classes == ("0", "6", "15")
    with_masks(tmp_path, blocks(((255, 0, 16), *OBJECT), background=(0, 0, 0)))
    assert read("mask_folder", tmp_path).masks.classes == ("#000000", "#ff0010")


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("_classes.csv", "Pixel Value, Class\r\n0, sky\r\n9, big bird\r\n", 9),
        ("class_dict.csv", "name;r;g;b\nsky;0;0;0\nbig bird;9;0;0", (9, 0, 0)),
        ("label_colors.txt", "0 0 0 sky\n9 0 0 big bird", 1),
    ],
)
def test_lists_of_classes(tmp_path, name, text, value):
    picture = blocks((value, *OBJECT), background=np.zeros_like(value))
    dataset = read("mask_folder", write(with_masks(tmp_path, picture), {name: text}))
    assert (dataset.masks.classes, mask(dataset).tolist()) == (("sky", "big bird"), blocks((1, *OBJECT)).tolist())


def test_cityscapes_label_ids_become_the_scored_classes(tmp_path):
    for split in ("train", "val", "test"):
        masks = f"gtFine/{split}/ulm/ulm_0_19_gtFine"
        files = {f"leftImg8bit/{split}/ulm/ulm_0_19_leftImg8bit.png": None, f"{masks}_color.png": None}
        write(tmp_path, files | {f"{masks}_labelIds.png": blocks((26, *OBJECT), (1, 0, 0, 5, 5), background=7)})
    dataset = read("cityscapes", tmp_path)
    assert (len(dataset.masks.classes), dataset.masks.classes[13], len(dataset.val)) == (19, "car", 1)
    assert np.array_equal(mask(dataset), blocks((13, *OBJECT), (255, 0, 0, 5, 5)))


@pytest.mark.parametrize("options", [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {"format": "PNG"}])
@pytest.mark.parametrize(("orientation", "size"), [(None, (40, 80)), (1, (40, 80)), (6, (80, 40))])
def test_the_size_in_a_header_is_that_of_the_upright_picture(options, orientation, size):
    exif = Image.Exif()
    exif[0x0112 if orientation else 0x0131] = orientation or "a program"
    Image.new("RGB", (80, 40)).save(content := io.BytesIO(), exif=exif, **options)
    assert picture_size(StoragePath("/"), content.getvalue()) == size
    assert picture_size(StoragePath("/"), content.getvalue()[:30]) is None
