"""Layouts of public datasets that differ from the usual ones in a name or a folder."""

import json

import numpy as np
import pytest
import yaml
from helpers import recipe, save_image, task
from PIL import Image

import raytrain
from raytrain import InputError
from raytrain.recipe.loading import load_recipe
from raytrain.splits.datasets import prepare_data, read_all

PHOTO, MASK, LINE = "photo", "mask", "0 0.5 0.5 0.2 0.2"
VOC = "<annotation><object><name>train</name><bndbox>{}</bndbox></object></annotation>"


def each(name, content=PHOTO, numbers=range(6)):
    return {name.format(n=number, c=("cat", "dog")[number % 2]): content for number in numbers}


def lines(line):
    return "\n".join(each(line))


def voc(*corners):
    names = ("xmin", "ymin", "xmax", "ymax")
    return VOC.format("".join(f"<{name}>{value}</{name}>" for name, value in zip(names, corners, strict=True)))


def lay_out(root, files):
    for seed, (name, content) in enumerate(files.items()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content == PHOTO:
            save_image(root / name, seed, (32, 32))
        elif content == MASK:
            Image.fromarray(np.tri(32, dtype=np.uint8)).save(root / name)
        else:
            (root / name).write_text(content)
    return root


UPLOADS = [
    {"data": {"image": f"/data/upload/1/0a1b2c3d-my_{n}.jpg"}, "annotations": [{"result": [result]}]}
    for n in range(6)
    for result in [{"type": "choices", "from_name": "kind", "value": {"choices": [("cat", "dog")[n % 2]]}}]
]
# The files, and the format, the counts of the two splits and a column's first value.
READ = {
    "classes in names": (each("train/{c}.{n}.jpg") | each("test1/{n}.jpg"), ("image_names", 6, 0, "label", "cat")),
    "cameras' names": (each("IMG_{n}.jpg") | each("DSC_{n}.jpg"), ("photos",)),
    "splits in classes": (
        each("{c}/train/{n}.jpg") | each("{c}/val/{n}.jpg", numbers=[8, 9]),
        ("image_folder", 6, 2, "label", "cat"),
    ),
    "label first": (each("{n}.jpg") | {"train.txt": lines("{c},{n}.jpg")}, ("image_list", 6, 0, "label", "cat")),
    "uploads": (each("my {n}.jpg") | {"a.json": json.dumps(UPLOADS)}, ("label_studio", 6, 0, "label", "cat")),
    "labels of uploads": (
        each("images/{n}.jpg") | each("labels/0a1b2c3d-{n}.txt", LINE),
        ("yolo", 6, 0, "labels", ["0"]),
    ),
    "masks of the same name": (
        each("{c}_{n}.jpg") | each("{c}_{n}.png", MASK),
        ("mask_folder", 6, 0, "mask", "cat_0.png"),
    ),
    "masks with any mark": (each("{n}.png") | each("{n}_L.png", MASK), ("mask_folder", 6, 0, "mask", "0_L.png")),
    "a folder per sample": (
        each("case{n}/image.png") | each("case{n}/mask.png", MASK),
        ("mask_folder", 6, 0, "mask", "case0/mask.png"),
    ),
    "the lists of the class train": (
        each("JPEGImages/a{n}.jpg", numbers=range(3))
        | each("Annotations/a{n}.xml", voc(2, 2, 20, 20), range(3))
        | {f"ImageSets/Main/{name}.txt": "a0\na1" for name in ("train", "train_train", "train_val")}
        | {"ImageSets/Main/val.txt": "a2"},
        ("voc", 2, 1, "labels", ["train"]),
    ),
}
REFUSED = {
    "in pixels, not fractions": each("{n}.jpg") | each("{n}.xml", voc(0.1, 0.1, 0.6, 0.6)),
    "look like pixels": each("images/{n}.jpg") | each("labels/{n}.txt", "0 10 10 20 20"),
    "'x' is of boxes": each("{n}.jpg") | {"train.csv": "image,x,y,w,h,label\n" + lines("{n}.jpg,1,1,9,9,{c}")},
    "data.masks=matte": each("frames/{n}.jpg") | each("matte/{n}_matte.png", MASK),
    "data.val=none": each("train/{n}.jpg") | each("train/{n}_mask.png", MASK) | each("valid/a{n}.jpg"),
}


@pytest.mark.parametrize("case", READ)
def test_init_reads(tmp_path, case):
    files, (format, *expected) = READ[case]
    file = raytrain.init(lay_out(tmp_path / "d", files), out=tmp_path / "recipe.yaml", quiet=True)
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_text())["tasks"]["d"]["data"]["format"] == format
    if expected:
        dataset, column = read_all(load_recipe(file), {})["d"], expected[2]
        assert [len(dataset.train), len(dataset.val or ()), column, dataset.train[column][0].as_py()] == expected


@pytest.mark.parametrize("cause", REFUSED)
def test_init_refuses(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        raytrain.init(lay_out(tmp_path / "d", REFUSED[cause]), out=tmp_path / "recipe.yaml", quiet=True)


def test_a_folder_that_is_named_as_masks_is_no_class(tmp_path):
    root = lay_out(tmp_path / "d", REFUSED["data.masks=matte"])
    file = raytrain.init(root, ["data.masks=matte"], out=tmp_path / "recipe.yaml", quiet=True)
    assert read_all(load_recipe(file), {})["d"].train["mask"][0].as_py() == "matte/0_matte.png"


def test_a_pattern_takes_the_class_from_a_name(tmp_path):
    data = {"format": "image_names", "root": lay_out(tmp_path, each("{n}_{c}_2017.jpg"))}
    with pytest.raises(InputError, match=r"no class in the name of 0_cat_2017\.jpg"):
        read_all(load_recipe(recipe({"a": task("classification", data=data)})), {})
    keys = recipe({"a": task("classification", data=data | {"label_pattern": "_(.+)_"})})
    assert read_all(load_recipe(keys), {})["a"].train["label"].to_pylist() == ["cat", "dog"] * 3


def test_a_yolo_folder_that_shares_its_input_with_another_has_no_background(tmp_path, capsys):
    boxes = lay_out(tmp_path / "boxes", each("images/{n}.jpg") | each("labels/{n}.txt", LINE, range(5)))
    raytrain.init([boxes, lay_out(tmp_path / "pets", each("{c}/{n}.jpg"))], out=tmp_path / "recipe.yaml")
    printed = capsys.readouterr().out
    assert "detection. 5 samples" in printed and "background" not in printed


def test_pictures_that_a_list_leaves_out_are_named(tmp_path):
    files = each("photos/{n}.jpg", numbers=range(7)) | {"train.txt": lines("photos/{n}.jpg {c}"), "photos/a.dng": ""}
    data, said = {"format": "image_list", "root": lay_out(tmp_path, files), "val_fraction": 0.3}, []
    prepare_data(load_recipe(recipe({"a": task("classification", data=data)})), said.append)
    assert f"Pictures that no list names, in {tmp_path}: 2 (photos/6.jpg, photos/a.dng)" in said
