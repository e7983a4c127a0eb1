"""The shared rules for splits, for the image that a label file names, and for the mask of an image."""

import pytest

from raytrain import InputError
from raytrain.formats.base import FolderFormat
from raytrain.formats.finding.folder_names import split_of
from raytrain.formats.finding.images import ImageFinder
from raytrain.storage import StoragePath

ROOT = StoragePath("/nowhere/data")


def paths(*names):
    return [(ROOT / name).path for name in names]


def layout(root=ROOT, **keys):
    return FolderFormat(format="any", root=str(root), **keys)


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", ["Train", "training_set", "train2017", "train_images", "TrainDataset", "trainset", "seg_train"]),
        ("val", ["valid", "VAL", "validation-data", "val 2"]),
        ("test", ["test_set", "Testing"]),
        (None, ["train_station", "bullet_train", "trainval", "valley", "contest", "train_val", "images"]),
    ],
)
def test_names_of_splits(split, names):
    assert [split_of(name) for name in names] == [split] * len(names)


def test_a_name_of_its_own_is_a_split_beside_its_twin(tmp_path):
    for name in ("cars_train", "cars_val", "freight_train", "train_masks"):
        (tmp_path / name).mkdir()
    assert [path.name for path in layout(tmp_path).splits(StoragePath.parse(tmp_path))] == ["cars_train", "cars_val"]


def test_two_folders_for_one_split_are_both_named(tmp_path):
    root = StoragePath.parse(tmp_path)
    for name in ("train", "val", "valid"):
        (tmp_path / name).mkdir()
    with pytest.raises(InputError, match=r"/val and .*/valid could each be the val split"):
        layout(tmp_path).splits(root)
    assert layout(tmp_path, val="valid").splits(root)[1].name == "valid"
    files = paths("x/train/a.jpg", "x/val/b.jpg", "x/valid/c.jpg", "x/test/d.jpg")
    with pytest.raises(InputError, match=r"/val and .*/valid could each be the val split"):
        layout().splits_by_folder(ROOT, files)
    assert layout(val="test").splits_by_folder(ROOT, files) == (files[:1], files[3:])


def test_validation_files_without_labels_are_no_reason_to_hold_out():
    files = paths("train/a.jpg", "valid/b.jpg")
    with pytest.raises(InputError, match=r"valid/b\.jpg.*val: none"):
        layout().refuse_unused_validation(ROOT, files, files[:1])
    layout(val="none").refuse_unused_validation(ROOT, files, files[:1])


IMAGES = ("images/train/a.jpg", "images/val/a.jpg", "masks/val/a.png", "cat/1.jpg", "dog/2.jpg", "x/b.jpg", "y/b.jpg")


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("images/train/a.jpg", "images/train/a.jpg"),
        ("C:\\Users\\me\\train\\A.JPG", "images/train/a.jpg"),
        ("a.jpg", "images/val/a.jpg"),
        ("a", "images/val/a.jpg"),
        ("/content/drive/1.png", "cat/1.jpg"),
        ("/data/local-files/?d=cat%2F1.jpg", "cat/1.jpg"),
        ("cat/2.jpg", None),
        ("", None),
    ],
)
def test_the_image_that_a_label_file_names(name, found):
    assert ImageFinder(ROOT, paths(*IMAGES)).named(name, ROOT / "annotations/val.json") == (found and paths(found)[0])


def test_doubtful_names_are_refused():
    finder, file = ImageFinder(ROOT, paths(*IMAGES)), ROOT / "labels.csv"
    with pytest.raises(InputError, match=r"'b\.jpg' could be .*x/b\.jpg or .*y/b\.jpg"):
        finder.named("b.jpg", file)
    with pytest.raises(InputError, match=r"p/1\.jpg and q/1\.jpg could both be"):
        finder.all_named(["p/1.jpg", "q/1.jpg"], file)
    with pytest.raises(InputError, match=r"nowhere in .*: gone\.jpg"):
        finder.all_named(["1.jpg", "gone.jpg"], file)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}/1.jpg", "masks/{}/1.png"),
        ("{}_images/1.jpg", "{}_masks/1_mask.gif"),
        ("{}/1.jpg", "{}/1_mask.png"),
        ("{}/img/image_1.jpg", "{}/GT/mask_1.png"),
        ("{}/1.jpg", "{}_labels/1_L.png"),
        ("{}/1_sat.jpg", "{}/1_mask.png"),
        ("{}/images/1.jpg", "{}/labels/1.jpg.png"),
    ],
)
def test_the_mask_of_an_image(image, mask):
    images, masks = (paths(*map(pattern.format, ("train", "val"))) for pattern in (image, mask))
    assert ImageFinder(ROOT, images).paired(masks) == (dict(zip(images, masks, strict=True)), [])
    assert ImageFinder(ROOT, images[:1]).paired(masks[1:]) == ({}, masks[1:])


def test_two_masks_for_one_image_are_both_named():
    with pytest.raises(InputError, match=r"1\.png and .*1_mask\.png could each be the label"):
        ImageFinder(ROOT, paths("images/1.jpg")).paired(paths("masks/1.png", "masks/1_mask.png"))
