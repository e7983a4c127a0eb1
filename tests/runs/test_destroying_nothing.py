"""Training and resuming remove nothing that raytrain cannot make again, and continue nothing that has changed."""

import json
import os
import pty
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest
import yaml
from helpers import checkpoint, image_folder, job_of, recipe, save_image, task, train
from PIL import Image
from safetensors.torch import save

import raytrain
from drills.rig import wait_until
from raytrain import InputError


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.mark.parametrize(
    "pattern", ["*/training.safetensors", "step-00000006/training.safetensors", "*/checkpoint.json"]
)
def test_a_resume_that_would_remove_intact_weights_is_refused(tmp_path, pattern):
    train(tmp_path / "run", recipe(every={"checkpoint": 2}))
    for file in tmp_path.glob(f"run/checkpoints/{pattern}"):
        file.unlink()
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match=r"warm_start=\S+step-00000006/weights") as refusal:
        raytrain.resume(tmp_path / "run", ["steps=8"], quiet=True)
    assert contents(tmp_path / "run") == before
    assert job_of(recipe(), [str(refusal.value).rpartition(" ")[2]])


@pytest.mark.parametrize(
    ("mark", "text"), [("run.json", "{}"), ("run.json", '{"format": 1}'), ("run.json", "my notes"), ("ray.log", "")]
)
def test_anothers_file_does_not_make_a_folder_a_run(tmp_path, mark, text):
    (tmp_path / mark).write_text(text)
    (tmp_path / "report.html").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"would overwrite its .*" + mark):
        train(tmp_path, recipe())
    assert contents(tmp_path) == before


def test_a_users_files_in_a_run_folder_stay(tmp_path):
    train(tmp_path, recipe(keep_checkpoints=1))
    mine = [
        tmp_path / name for name in ("film.partial", "previews/holiday-99.png", "checkpoints/step-00000006/notes.txt")
    ]
    for file in mine:
        file.write_text("mine")
    raytrain.resume(tmp_path, ["steps=8"], quiet=True)
    assert [file.read_text() for file in mine] == ["mine"] * 3
    assert raytrain.inspect(tmp_path, quiet=True).checkpoints[-1] == 8


def test_results_inside_a_dataset_are_no_samples(tmp_path, mlflow_client):
    keys = recipe({"a": task("classification", data=image_folder(tmp_path))}, tracking={"mlflow": True})
    result = train(tmp_path / "run", keys)
    raytrain.predict(result.folder, tmp_path / "cat", out=tmp_path / "found", overlays=True, quiet=True)
    raytrain.check(keys, out=tmp_path / "check", quiet=True)
    assert {file.parts[len(tmp_path.parts)] for file in tmp_path.rglob("*.png")} >= {"run", "mlflow-artifacts", "check"}
    assert job_of(keys).tasks["a"].classes == ["cat", "dog"]
    assert train(tmp_path / "run", keys, ["steps=7", "tracking.mlflow=false"]).step == 7


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_closing_the_terminal_saves_the_run(tmp_path, workers):
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(recipe(steps=10**6, every={"log": 1, "checkpoint": 10**6})))
    terminal, child_end = pty.openpty()

    def as_from_a_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        os.login_tty(child_end)

    command = [sys.executable, "-m", "raytrain", "train", "given.yaml", f"--workers={workers}", "--out=run"]
    process = subprocess.Popen(command, cwd=tmp_path, preexec_fn=as_from_a_terminal)
    os.close(child_end)
    os.set_blocking(terminal, False)
    try:
        wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists() and (tmp_path / "run/metrics.jsonl").read_text())
        os.close(terminal)
        os.killpg(process.pid, signal.SIGHUP)  # as the shell passes it on
        assert process.wait(60) == 128 + signal.SIGHUP
    finally:
        process.kill()
    saved = raytrain.inspect(tmp_path / "run", quiet=True)
    assert saved.checkpoints == [saved.step]


@pytest.fixture
def outlines(tmp_path):
    for number in range(12):
        save_image(tmp_path / f"project/data/images/{number}.png", number)
        (tmp_path / "project/data/masks").mkdir(exist_ok=True)
        Image.fromarray(np.eye(24, 32, dtype=np.uint8)).save(tmp_path / f"project/data/masks/{number}.png")
    (tmp_path / "project/data/classes.txt").write_text("ground\nline\n")
    keys = recipe({"a": task("segmentation", data={"format": "mask_folder", "root": "data"})})
    (tmp_path / "project/given.yaml").write_text(yaml.safe_dump(keys))
    train(tmp_path / "project/runs/first", tmp_path / "project/given.yaml")
    return tmp_path / "project"


def test_edited_masks_and_renamed_classes_are_refused_but_touched_files_are_not(outlines):
    run, mask = outlines / "runs/first", outlines / "data/masks/3.png"
    os.utime(mask, (1, 1))
    assert raytrain.resume(run, ["steps=7"], quiet=True).step == 7
    (outlines / "data/classes.txt").write_text("line\nground\n")
    with pytest.raises(InputError, match="classes were renamed or reordered"):
        raytrain.resume(run, ["steps=8"], quiet=True)
    (outlines / "data/classes.txt").write_text("ground\nline\n")
    Image.fromarray(np.eye(24, 32, 1, dtype=np.uint8)).save(mask)
    with pytest.raises(InputError, match="masks or other label files were edited"):
        raytrain.resume(run, ["steps=8"], quiet=True)


def test_a_renamed_project_goes_on_by_either_command(outlines):
    moved = outlines.rename(outlines.with_name("renamed"))
    assert raytrain.evaluate(moved / "runs/first", quiet=True)["step"] == 6
    assert train(moved / "runs/first", moved / "given.yaml", ["steps=7"]).step == 7
    moved = moved.rename(outlines.with_name("again"))
    assert raytrain.resume(moved / "runs/first", ["steps=8"], quiet=True).step == 8


def test_a_checkpoint_that_lacks_optimiser_state_is_refused(tmp_path):
    train(tmp_path, recipe())
    folder, tensors = tmp_path / "checkpoints/step-00000006", checkpoint(tmp_path, 6, "training")
    del tensors["optimizer.encoder.bn1.bias.exp_avg.joint"]
    (folder / "training.safetensors").write_bytes(content := save(tensors))
    manifest = json.loads((folder / "checkpoint.json").read_text())
    del manifest["checksum"]
    manifest["files"]["training.safetensors"] = zlib.crc32(content)
    (folder / "checkpoint.json").write_text(
        json.dumps(manifest | {"checksum": zlib.crc32(json.dumps(manifest).encode())})
    )
    with pytest.raises(InputError, match=r"lacks optimizer\.encoder\.bn1\.bias\.exp_avg"):
        raytrain.resume(tmp_path, ["steps=8"], quiet=True)
