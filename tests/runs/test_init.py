"""`init` goes by evidence: it accounts for every file, and a refusal says which key leads on."""

import re
import shlex
from fractions import Fraction

import numpy as np
import pytest
import yaml
from helpers import image_folder, job_of, recipe, save_image, task
from PIL import Image
from typer.testing import CliRunner

import raytrain
from raytrain import InputError
from raytrain.cli.main import app
from raytrain.data.media import video
from raytrain.recipe.loading import load_recipe
from raytrain.serving.inputs import find_inputs
from raytrain.serving.outputs import OutputFolder
from raytrain.storage import StoragePath

PETS = "cat/1.jpg cat/2.jpg dog/3.jpg dog/4.jpg"
# What lies in a folder, and the cause that `init` gives for stopping.
STOPS = {
    f"{PETS} cat/1.lbl dog/3.lbl": r"label files that image_folder does not read: cat/1\.lbl, dog/3\.lbl",
    f"{PETS} imagelabels.mat": r"label files .* imagelabels\.mat",
    f"{PETS} cat/5.dng": r"does not open.*cat/5\.dng",
    f"{PETS} fox/5.psd": r"does not open.*fox/5\.psd",
    f"{PETS} cat/picture": "without their suffix: cat/picture",
    f"{PETS} test/5.jpg": "test would be classes, but are named like splits",
    "Images/cat/1.jpg Images/cat/3.jpg Images/dog/2.jpg Annotation/cat/1": "label files .* Annotation/cat/1",
    "train/cat/1.jpg train/dog/2.jpg train/dog/4.jpg valid/3.jpg": "valid has no folder of images for any label",
    "JPEGImages/1.jpg JPEGImages/2.jpg Extras/3.jpg Extras/4.jpg": "JPEGImages would be classes",
    "scans/1.jpg scans/2.jpg drawn/1.png drawn/2.png": "drawn would be a class, but looks like the masks of scans",
}
STOPS_ONLY_INIT = {
    "a/cat/1.jpg a/dog/2.jpg b/cat/3.jpg b/dog/4.jpg": "a and b both hold cat, dog, as splits would",
    "train/cat/1.jpg train/dog/2.jpg later/cat/3.jpg later/dog/4.jpg": "later/cat/3.jpg.* If they are for validation",
    f"{PETS} cat/empty.gif": r"cat/empty\.gif: not an image",
}


def lay_out(root, paths):
    """JPEG files are photos, and PNG files masks."""
    for seed, name in enumerate(paths.split()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".jpg", "picture")):
            save_image(root / name, seed, format="JPEG")
        elif name.endswith(".png"):
            Image.fromarray(np.eye(24, 32, seed, np.uint8)).save(root / name)
        else:
            (root / name).write_text("")
    return root


def written(folder, *overrides, **options):
    out = folder.parent / "recipe.yaml"
    out.unlink(missing_ok=True)
    return yaml.safe_load(open(raytrain.init(folder, overrides, out=out, **options)))


@pytest.mark.parametrize("paths", STOPS | STOPS_ONLY_INIT)
def test_a_refusal_names_what_was_seen_and_a_key_that_leads_on(tmp_path, paths):
    root = lay_out(tmp_path / "data", paths)
    with pytest.raises(InputError, match=(STOPS | STOPS_ONLY_INIT)[paths]) as refusal:
        written(root)
    assert not (tmp_path / "recipe.yaml").exists()
    *_, key = shlex.split(re.search("as arguments, such as (.*)", str(refusal.value))[1])
    assert key.removeprefix("data.").partition("=")[0] in written(root, key)["tasks"]["data"]["data"]


@pytest.mark.parametrize("paths", STOPS)
def test_a_recipe_written_by_hand_is_stopped_too(tmp_path, paths):
    data = {"format": "image_folder", "root": lay_out(tmp_path, paths)}
    with pytest.raises(InputError, match=STOPS[paths]):
        job_of(recipe({"a": task("classification", data=data)}))


@pytest.mark.parametrize(
    ("paths", "root", "classes"),
    [
        (f"{PETS} README.txt LICENSE cat/Thumbs.db cat/1.dng cat/1.xmp split.py pets.zip", "data", "cat, dog"),
        ("zip/zip/cat/1.jpg zip/zip/dog/2.jpg zip/README.md", "data/zip/zip", "cat, dog"),
        ("seg_train/seg_train/a/1.jpg seg_train/seg_train/b/2.jpg seg_test/seg_test/a/3.jpg", "data", "a, b"),
        ("training_set/a/1.jpg training_set/b/2.jpg ValidationSet/a/3.jpg", "data", "a, b"),
        ("valid/1.jpg invalid/1.jpg", "data", "invalid, valid"),
        (
            "train/1.jpg train_station/1.jpg mask/1.jpg cat_images/1.jpg",
            "data",
            "cat_images, mask, train, train_station",
        ),
    ],
)
def test_class_folders_are_found_among_other_things(tmp_path, capsys, paths, root, classes):
    assert written(lay_out(tmp_path / "data", paths))["tasks"]["data"]["data"] == {
        "format": "image_folder",
        "root": root,
    }
    printed = capsys.readouterr().out
    assert f"classes are {classes}." in printed and "not used" not in printed.replace("test split is not used", "")


def test_labels_of_another_kind_are_named_but_stop_no_recipe(tmp_path, capsys):
    root = lay_out(tmp_path, "images/1.jpg images/2.jpg masks/1.png masks/2.png boxes/1.lbl")
    keys = recipe({"a": task("segmentation", data={"format": "mask_folder", "root": root})})
    job_of(keys)
    assert re.search(r"Label files that are not read.*boxes/1\.lbl", capsys.readouterr().out)
    job_of(keys, ["tasks.a.data.exclude=boxes"])
    assert "boxes" not in capsys.readouterr().out


def test_phone_photos_are_samples_and_inputs(tmp_path):
    data = image_folder(tmp_path / "pets", each=2)
    save_image(tmp_path / "pets/cat/a.HEIC", 7, format="HEIF")
    save_image(tmp_path / "pets/cat/b.mpo", 8, format="MPO")
    (tmp_path / "pets/cat/a.MOV").touch()
    assert written(tmp_path / "pets")["tasks"]["pets"]["type"] == "classification"
    assert sum(job_of(recipe({"a": task("classification", data=data)})).data["a"].sample_counts) == 6
    lay_out(tmp_path / "pets", "cat/a.dng cat/c.dng")
    found = find_inputs([tmp_path / "pets/cat"], OutputFolder(StoragePath.parse(tmp_path / "out"), "predict"), False)
    assert {"a.HEIC", "b.mpo"} < {given.file.name for given in found.inputs}
    assert [fault.partition(":")[0] for fault in found.faults] == [str(tmp_path / "pets/cat/c.dng")]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("age", lambda n: 18 + n * 7 % 25, {"type": "attributes"}),
        ("label", lambda n: n / 8, {"type": "attributes"}),
        ("count", lambda n: n, {"type": "attributes", "columns": {"count": "number"}}),
        ("tags", lambda n: ["haze", "haze road", "road"][n % 3], {"type": "attributes", "tag_separator": " "}),
        ("a,b", lambda n: f"{n % 2},{n % 3 % 2}", {"type": "attributes"}),
        ("a,url", lambda n: f"{n % 2},x{n}", {"type": "attributes", "columns": {"url": "ignore"}}),
        ("a,b", lambda n: f"{n % 2},{1 - n % 2}", {"type": "classification"}),
        ("label", lambda n: n % 25, {"type": "classification"}),
        ("grade", lambda n: f"{n % 5}.0", {"type": "classification"}),
        ("label,url", lambda n: f"{n % 2},x{n}", {"type": "classification"}),
    ],
)
def test_a_columns_cells_tell_classes_from_numbers_and_tags(tmp_path, header, cells, expected):
    root = lay_out(tmp_path / "data", " ".join(f"{number}.jpg" for number in range(50)))
    (root / "labels.csv").write_text("\n".join([f"id,{header}", *(f"{n},{cells(n)}" for n in range(50))]))
    (keys,) = written(root)["tasks"].values()
    assert {key: keys[key] for key in ("type", "columns", "tag_separator") if key in keys} == expected


def test_a_table_beside_class_folders_does_not_hide_them(tmp_path):
    root = lay_out(tmp_path / "data", PETS)
    (root / "more.csv").write_text(
        "\n".join(["file,weight", *(f"{path},{at}.5" for at, path in enumerate(PETS.split()))])
    )
    assert [keys["type"] for keys in written(root)["tasks"].values()] == ["attributes", "classification"]
    (root / "more.csv").write_text("file,part\ncat/1.jpg,train\ndog/3.jpg,test")
    with pytest.raises(InputError, match="train, test, which are names of splits"):
        written(root)
    assert written(root, "exclude=more.csv")["tasks"]["data"]["data"]["format"] == "image_folder"


@pytest.fixture
def street(tmp_path):
    root = lay_out(tmp_path / "street", " ".join(f"images/{n}.jpg masks/{n}.png" for n in range(4)))
    (root / "tags.csv").write_text("image,wet,angle\n" + "\n".join(f"{n}.jpg,{n % 2},0.{n}5" for n in range(4)))
    return root


def test_each_kind_of_label_is_a_task_that_can_be_left_out(street, capsys):
    tasks = written(street)["tasks"]
    assert [(keys["type"], keys["input"]) for keys in tasks.values()] == [
        ("segmentation", "camera"),
        ("attributes", "camera"),
    ]
    (key,) = re.findall(r"tasks\.\w+=null", capsys.readouterr().out)
    assert list(written(street, key)["tasks"]) == ["street"]
    (street / "tags.csv").write_text("image,wet,angle\n0.jpg,1,0.5\n1.jpg,0")
    with pytest.raises(InputError, match=r"(?s)tags\.csv, line 3.*add tasks.street_\w+=null"):
        written(street)


def test_an_image_without_its_mask_is_left_out_and_named(street, capsys):
    (street / "masks/3.png").unlink()
    assert written(street, type="segmentation")["tasks"]["street"]["data"]["skip_unlabelled"] is True
    assert "without a label, left out: 1 (images/3.jpg)" in capsys.readouterr().out


def test_beside_other_labels_an_image_without_a_yolo_file_is_not_called_background(street, capsys):
    (street / "labels").mkdir()
    for number in range(3):
        (street / f"labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2")
    written(street)
    printed = capsys.readouterr().out
    assert "detection. 3 samples" in printed and "background" not in printed
    written(street, type="detection")
    assert "detection. 4 samples" in capsys.readouterr().out


def test_keys_on_the_command_line_reach_their_places(street, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = "epochs=3 encoder.pretrained=false batch=2 val_fraction=0.5 data.classes=[no,01] columns.wet=category"
    keys += " tasks.street.weight=2 warm_start=runs/old"
    done = CliRunner().invoke(app, ["init", "street", *keys.split(), "--out", "recipes/r.yaml"])
    assert done.exit_code == 0, done.output
    found = load_recipe(tmp_path / "recipes/r.yaml")
    masks, tags = found.tasks.values()
    assert (found.epochs, found.steps, found.encoder.pretrained, found.inputs["camera"].batch) == (3, None, False, 2)
    assert (masks.weight, masks.data.classes, tags.columns) == (2, ["no", "01"], {"wet": "category"})
    assert (masks.data.val_fraction, tags.data.val_fraction) == (0.5, 0.5)
    assert found.warm_start.source == str(tmp_path / "runs/old")
    mistakes = {
        "data.vall=x": "did you mean 'val'",
        "tasks.stret.weight=2": "no task 'stret'",
        "clip_boxes=true": "none of",
    }
    for key, error in (mistakes | {"steps=many": "steps: input should be"}).items():
        with pytest.raises(InputError, match=error):
            written(street, key)


def test_init_and_check_count_videos_and_photos_alike(tmp_path, capsys):
    for number in range(6):
        blobs = save_image(tmp_path / f"photos/{number}.png", number, (30, 30))
        Image.fromarray(blobs).resize((240, 240)).save(tmp_path / f"photos/{number}.png")
        with video.writing(StoragePath.parse(tmp_path / f"clips/{number % 2}/{number}.mp4"), Fraction(10)) as append:
            for frame in range(40):
                append(Image.new("L", (32, 32), 10 * number + frame))
    for folder in ("photos", "clips"):
        (keys,) = written(tmp_path / folder)["tasks"].values()
        assert " 6 samples," in capsys.readouterr().out
        data = keys["data"] | {"root": tmp_path / folder} | ({"points": 8} if folder == "photos" else {})
        assert sum(job_of(recipe({"a": task(keys["type"], data=data, batch=2)})).data["a"].sample_counts) == 6
