"""What `predict`, `eval`, `export`, `check` and `embed-detections` write, replace and leave alone."""

import contextlib
import json
import os
import resource
import shutil
from pathlib import Path

import onnx
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from helpers import image_folder, recipe, save_image, task, train
from typer.testing import CliRunner

import raytrain
from raytrain import InputError
from raytrain.cli.main import app

TASKS = {"pets": task("segmentation"), "cars": task("detection"), "people": task("embedding", galleries=1)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("outputs") / "run", recipe(TASKS, steps=1)).folder


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        save_image(Path(f"photos/{name}.png"), ord(name))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def predict(run, inputs="photos", out="out", **options):
    return raytrain.predict(run, inputs, out=out, overwrite=True, quiet=True, **options)


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and ".raytrain" not in file.parts)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_a_dataset_that_is_named_as_its_task_is_not_removed(run):
    predict(run, out=".", tasks=["cars"])
    image_folder(Path("pets"))
    before = contents(".")
    done = command("predict", run, "pets", "--out", ".", "--overwrite")
    assert (done.exit_code, contents(".")) == (2, before)
    assert "pets/cat/0.png" in done.stderr and "another --out" in done.stderr


@pytest.mark.parametrize("name", ["pets/a.png", "pets/notes.txt", "overlays/mine.jpg", "predictions.parquet"])
def test_a_file_that_was_edited_or_added_among_predictions_is_kept(run, name):
    predict(run)
    save_image(Path("out", name), format="PNG")
    before = contents("out")
    with pytest.raises(InputError, match=f"out/{name}"):
        predict(run)
    assert contents("out") == before


@pytest.mark.parametrize("inputs", [["fotos"], ["photos", "fotos"], ["photos/*.jpg"], ["broken.png"], ["out/pets"], []])
def test_earlier_predictions_outlast_a_mistake_in_the_inputs(run, inputs):
    Path("broken.png").write_text("no picture")
    predict(run)
    before = contents("out")
    with pytest.raises(InputError, match=r"earlier prediction"):
        predict(run, inputs)
    assert contents("out") == before


def test_inputs_under_out_are_predicted_and_its_predictions_are_not(run):
    for inputs in ("photos", ".", "**/*.png"):
        assert pq.read_table(predict(run, inputs, out=".", overlays=True).table)["input"].to_pylist() == [
            os.path.abspath(f"photos/{name}.png") for name in "ab"
        ]
    assert sorted(contents("pets")) == ["photos/a.png", "photos/b.png"]


def test_overwriting_a_copy_of_a_killed_predict_leaves_only_new_predictions(run, monkeypatch):
    def copy_as_a_kill_leaves_it(source, target):
        if str(target).endswith("pets/b.png"):
            shutil.copytree("out", "killed")
        return os.replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_as_a_kill_leaves_it)
        predict(run)
    assert [name for name in contents("killed/pets") if name.endswith(".partial")]
    save_image(Path("killed/mine.png"))
    predict(run, "photos/a.png", out="killed", tasks=["pets"])
    assert sorted(contents("killed")) == ["mine.png", "pets/a.png", "predictions.parquet"]
    (record,) = (file for file in Path("killed/.raytrain").rglob("*") if file.is_file())
    assert json.loads(record.read_text())["format"] == 1


def test_eval_check_and_embed_detections_replace_only_their_own_files(run):
    save_image(Path("seq/img1/000001.png"))
    Path("seq/det").mkdir()
    Path("seq/det/det.txt").write_text("1,-1,2,2,10,20,1")
    predict(run)
    for arguments, name in (
        (["eval", run, "--task", "pets"], "pets/preview.png"),
        (["embed-detections", run, "seq"], "seq.npy"),
    ):
        assert [command(*arguments, "--out", "out").exit_code for _ in range(2)] == [0, 0]
        assert predict(run).rows == 2 and Path("out", name).is_file()
        Path("out", name).rename("kept")
        Path("out", name).write_text("mine")
        refused = command(*arguments, "--out", "out")
        assert (refused.exit_code, name in refused.stderr, Path("out", name).read_text()) == (2, True, "mine")
        Path("kept").replace(Path("out", name))
        assert "is a file; --out takes a folder" in command(*arguments, "--out", "photos/a.png").stderr
        assert "cannot write to" in command(*arguments, "--out", "photos/a.png/below").stderr
    Path("run-shape.png").write_text("mine")
    for _ in range(2):
        raytrain.check(recipe({"shape": task("classification", size=16, batch=2)}), workers=0, out=".", quiet=True)
    assert (sorted(map(str, Path().glob("*.png"))), Path("run-shape.png").read_text()) == (
        ["run-shape-2.png", "run-shape.png"],
        "mine",
    )


@pytest.mark.parametrize("kind", ["onnx", "pt2", "safetensors"])
def test_export_replaces_no_file_but_an_export(run, kind):
    others = {
        "onnx": onnx.ModelProto(producer_name="mine").SerializeToString(),
        "safetensors": safetensors.torch.save({"weight": torch.zeros(1)}, {"format": "pt"}),
    }
    torch.save(torch.zeros(1), "zipped")
    for content in (b"notes", others.get(kind, Path("zipped").read_bytes())):
        Path(f"model.{kind}").write_bytes(content)
        with pytest.raises(InputError, match=rf"model\.{kind} exists, and is no {kind} export"):
            raytrain.export(run, out=f"model.{kind}", tasks=["people"])
        assert Path(f"model.{kind}").read_bytes() == content


def test_an_export_replaces_an_earlier_one_but_not_its_own_source(run):
    Path("model.safetensors").touch()
    for tasks in (["people"], ["pets", "cars"]):
        raytrain.export(run, out="model.safetensors", tasks=tasks, quiet=True)
    with pytest.raises(InputError, match="is the model that is being exported"):
        raytrain.export("model.safetensors", out="model.safetensors", tasks=["pets"])
    assert list(raytrain.load("model.safetensors").classes) == ["pets", "cars"]


@pytest.mark.parametrize(
    ("arguments", "override"),
    [
        (["export", "--out", "model.onnx"], "precision=float16"),
        (["export", "--out", "model.safetensors"], "precision=float16"),
        (["export", "--out", "model.pt2"], "tasks.cars.min_score=0.5"),
        (["export", "--out", "model.pt2"], "tasks.people.rerank=true"),
        (["predict", "photos", "--out", "out", "--set"], "tasks.cars.batch=2"),
        (["predict", "photos", "--out", "out", "--set"], "tasks.pets.data.samples=9"),
        (["predict", "photos", "--out", "out", "--task", "pets", "--set"], "tasks.cars.min_score=0.5"),
        (["eval"], "ema=0.9"),
        (["eval"], "cluster.gpus_per_worker=0"),
        (["eval", "--last", "1"], "tasks.pets.augment.flip=1"),
        (["eval", "--watch"], "validation.metric=val/pets/loss"),
    ],
)
def test_an_override_without_effect_is_refused(run, arguments, override):
    before = contents(".")
    done = command(arguments[0], run, *arguments[1:], override)
    assert (done.exit_code, contents(".")) == (2, before)
    assert f"{override.partition('=')[0]} would have no effect, because" in done.stderr


def test_overrides_with_an_effect_have_it(run):
    with pytest.raises(InputError, match="steps would have no effect"):
        raytrain.load(run, {"steps": 9})
    overrides = ["tasks.cars.max_boxes=2", "tasks.pets=null"]
    raytrain.export(run, overrides, out="model.safetensors", quiet=True)
    for model in (raytrain.load(run, [*overrides, "precision=bfloat16"]), raytrain.load("model.safetensors")):
        found = model("photos/a.png")
        assert (list(found), len(found["cars"]["boxes"])) == (["cars", "people"], 2)
    scores = raytrain.evaluate(run, ["tasks.pets=null", "tasks.cars=null", "tasks.people.rerank=true"], quiet=True)
    assert scores["val/people/map"] == raytrain.evaluate(run, tasks=["people"], quiet=True)["val/people/map"]
    assert "val/people/rerank_map" in scores


def test_a_file_name_in_latin_1_is_named_and_the_rest_is_predicted(run):
    odd = os.fsdecode(b"photos/caf\xe9.png")
    shutil.copy("photos/a.png", odd)
    for inputs in (["photos"], ["photos/*.png"], [odd, "photos/a.png", "photos/b.png"]):
        done = command("predict", run, *inputs, "--out", "out", "--overwrite")
        assert (done.exit_code, sorted(contents("out/pets"))) == (2, ["a.png", "b.png"])
        assert r"photos/caf\xe9.png: its name is not UTF-8; rename it" in done.stderr
    for arguments in (["predict", run, "photos", "--out", odd], ["eval", odd], ["export", run, "--out", f"{odd}.pt2"]):
        done = command(*arguments)
        assert done.exit_code == 2 and "not UTF-8" in done.stderr


@contextlib.contextmanager
def no_room_beyond(size):
    """Writes then fail as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [10, 600, 2000])
def test_a_full_disk_is_named_and_predict_can_be_run_again(run, size):
    with pytest.raises(InputError, match=r"cannot write to .*out: File too large"), no_room_beyond(size):
        predict(run)
    assert predict(run).rows == 2
