"""Run folders, the command line and MLflow, without Ray."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import pytest
import yaml
from helpers import differing, finish, image_folder, recipe, rows, save_image, start, task, train, untimed_rows, weights
from typer.testing import CliRunner

import raytrain
from raytrain import InputError
from raytrain.cli.main import app
from raytrain.folders.lock import locked
from raytrain.folders.metrics_file import MetricsTail, MetricsWriter
from raytrain.storage import StoragePath


def recipe_file(folder, keys):
    (folder / "given.yaml").write_text(yaml.safe_dump(keys))
    return folder / "given.yaml"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_run_folder_keeps_its_contract(tmp_path):
    done = command("train", recipe_file(tmp_path, recipe()), "steps=5", "--workers", 0, "--out", tmp_path / "run")
    run = tmp_path / "run"
    assert done.exit_code == 0
    assert re.search(r"step \d/5  loss shape \d.*samples/s .*waiting for data .* left", done.stdout)
    assert re.search(r"(?s)shape +accuracy +0\.\d+.*raytrain inspect", done.stdout)
    assert "\x1b" not in done.stdout
    logged, result = rows(run), json.loads((run / "result.json").read_text())
    assert [row["step"] for row in logged] == [2, 4, 5]
    assert 0 < logged[0]["seconds"] < logged[-1]["seconds"]
    assert (result["step"], result["mlflow_run_id"]) == (5, None)
    assert result["metrics"] == {name: value for name, value in logged[-1].items() if name.startswith("val/")}
    assert (run / result["weights"]).is_file()
    resolved = yaml.safe_load((run / "recipe.yaml").read_text())
    assert (resolved["steps"], resolved["every"]["validate"], resolved["optimizer"]["weight_decay"]) == (5, 200, 0.05)
    assert "data:image/png" in (run / "report.html").read_text()
    shown = command("inspect", run).stdout
    assert "finished, step 5 of 5" in shown
    assert "5 (best)" in shown


def test_check_reads_the_data_and_trains_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = command("check", recipe_file(tmp_path, recipe()))
    assert re.search(r"shape +classification +30 +21 +3 +48x48 +8", done.stdout)
    written = [file.name for file in tmp_path.rglob("*.*") if ".raytrain" not in file.parts]
    assert sorted(written) == ["given-shape.png", "given.yaml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "demo", "step=3"], "did you mean 'steps'"),
        (["train", "dmeo"], "did you mean 'demo'"),
        (["train", "demo", "--workers", 4096], "4096 workers can never be scheduled"),
        (["resume", "nowhere"], "not a run folder"),
        (["inspect", "."], "not a run folder"),
    ],
)
def test_bad_input_has_status_2_and_no_traceback(tmp_path, arguments, message):
    status, output, errors = finish(start(*arguments, cwd=tmp_path))
    assert (status, output) == (2, "")
    assert message in errors
    assert "Traceback" not in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reid", "tasks.people.data.root=nowhere"], "nowhere is not a folder"),
        (["demo", "--workers", 3], "3 workers cannot share a batch of 32"),
    ],
)
def test_bad_input_that_shows_after_the_recipe_is_read_has_status_2_too(tmp_path, monkeypatch, arguments, message):
    """In this process, since another would spend seconds on importing torch."""
    monkeypatch.chdir(tmp_path)
    done = command("train", *arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def imported_packages(import_profile):
    return {line.split("|")[-1].strip().split(".")[0] for line in import_profile.splitlines()}


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"torch", "ray", "mlflow", "numpy", "pyarrow", "yaml"}),
        (["train", "demo", "step=3"], {"torch", "ray", "mlflow"}),
    ],
)
def test_what_is_not_needed_is_not_imported(tmp_path, arguments, unwanted):
    _, _, errors = finish(start(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}))
    imported = imported_packages(errors)
    assert "raytrain" in imported
    assert not imported & unwanted
    assert not list(tmp_path.glob("runs/*/result.json"))


def test_a_run_in_a_terminal_gets_a_live_display_and_imports_neither_ray_nor_mlflow(tmp_path):
    reading, writing = pty.openpty()
    arguments = [sys.executable, "-m", "raytrain", "train", recipe_file(tmp_path, recipe()), "--workers", "0"]
    variables = os.environ | {"TERM": "xterm", "PYTHONPROFILEIMPORTTIME": "1"}
    with (tmp_path / "imports.txt").open("w") as errors:
        process = subprocess.Popen(arguments, cwd=tmp_path, stdout=writing, stderr=errors, env=variables)
    os.close(writing)
    shown = b""
    with open(reading, "rb", buffering=0) as terminal:
        while b"resume" not in shown:
            shown += terminal.read(4096)
    assert process.wait() == 0
    assert "━" in shown.decode()
    assert b"waiting for data" in shown
    assert list(tmp_path.glob("runs/*/result.json"))
    imported = imported_packages((tmp_path / "imports.txt").read_text())
    assert imported & {"raytrain", "ray", "mlflow"} == {"raytrain"}


def test_a_kill_and_an_interrupt_both_resume_exactly(tmp_path):
    keys = recipe({"a": task("probes:Probe", orders=str(tmp_path))}, steps=20, every={"log": 3, "checkpoint": 4})
    unbroken = train(tmp_path / "unbroken", keys)
    arguments = ("train", recipe_file(tmp_path, keys), "--workers", 0, "--out", tmp_path / "run")
    (tmp_path / "kill-7").touch()
    assert finish(start(*arguments))[0] == -signal.SIGKILL
    (tmp_path / "interrupt-10").touch()
    interrupted = command(*arguments)
    assert interrupted.exit_code == 130
    stopped_at = raytrain.inspect(tmp_path / "run", quiet=True).checkpoints[-1]
    assert stopped_at in (10, 14)  # the kill may have cut the checkpoint of step 4 short
    assert f"Stopped and saved at step {stopped_at}" in interrupted.stdout
    assert not differing(weights(raytrain.resume(tmp_path / "run", quiet=True)), weights(unbroken))
    assert untimed_rows(tmp_path / "run") == untimed_rows(tmp_path / "unbroken")


def test_the_same_out_continues_grows_and_refuses_another_recipe(tmp_path):
    first = train(tmp_path, recipe())
    assert train(tmp_path, recipe()) == first
    with pytest.raises(InputError, match=r"optimizer\.lr was .* and is now 0\.5"):
        train(tmp_path, recipe(), ["optimizer.lr=0.5"])
    assert raytrain.resume(tmp_path, ["steps=9", "every.log=1"], quiet=True).step == 9
    assert [row["step"] for row in rows(tmp_path)] == [2, 4, 6, 7, 8, 9]


def test_a_moved_run_resumes(tmp_path):
    train(tmp_path / "old", recipe())
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert weights(raytrain.resume(tmp_path / "new", ["steps=7"], quiet=True))
    assert not (tmp_path / "old").exists()


def test_changed_samples_are_refused_on_resume(tmp_path):
    keys = recipe({"a": task("classification", data=image_folder(tmp_path / "pets"))})
    train(tmp_path / "run", keys)
    save_image(tmp_path / "pets/cat/new.png")
    with pytest.raises(InputError, match=r"tasks\.a\.data: samples were added"):
        train(tmp_path / "run", keys, ["steps=9"])


def test_an_unreadable_image_stops_a_run_without_a_cache(tmp_path):
    keys = recipe({"a": task("classification", data=image_folder(tmp_path / "pets"))}, cache_gb=0)
    (tmp_path / "pets/cat/3.png").write_text("not an image")
    with pytest.raises(InputError, match=r"cat/3\.png: not an image"):
        train(tmp_path / "run", keys)


def test_a_users_files_are_never_overwritten(tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite its recipe\.yaml"):
        train(tmp_path, recipe())
    assert (tmp_path / "recipe.yaml").read_text() == "mine"


def test_one_writer_per_folder(tmp_path):
    with locked(StoragePath.parse(tmp_path)), pytest.raises(InputError, match="another process is writing"):
        train(tmp_path, recipe())


@pytest.mark.parametrize("name", ["weights.safetensors", "training.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, capsys, name):
    unbroken = weights(train(tmp_path, recipe(every={"checkpoint": 2})))
    file = tmp_path / "checkpoints/step-00000006" / name
    content = bytearray(file.read_bytes())
    content[-8] ^= 1
    file.write_bytes(content)
    assert not differing(weights(raytrain.resume(tmp_path)), unbroken)
    assert re.search(rf"(?s){name} is damaged.*from step 4", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-00000006/checkpoint.json"])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, name):
    train(tmp_path, recipe())
    (tmp_path / name).write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="upgrade raytrain"):
        raytrain.resume(tmp_path)
    assert (tmp_path / "checkpoints/step-00000006/weights.safetensors").exists()


def test_a_follower_sees_each_step_once_across_a_rewind(tmp_path):
    file = StoragePath.parse(tmp_path / "metrics.jsonl")
    tail, writer = MetricsTail(file), MetricsWriter(file, 0)
    for step in (1, 2, 3):
        writer.append({"step": step})
    with open(file.path, "a") as torn:
        torn.write('{"step": 4')
    assert [row["step"] for row in tail.new_rows()] == [1, 2, 3]
    writer = MetricsWriter(file, 1)
    for step in (2, 3, 4):
        writer.append({"step": step, "seconds": 1.5})
    assert [row["step"] for row in tail.new_rows()] == [4]
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3, 4]


def test_users_text_stays_text(tmp_path, capsys):
    raytrain.train(recipe(name="[red]<script>x"), workers=0, out=tmp_path)
    raytrain.inspect(tmp_path)
    assert "[red]<script>x" in capsys.readouterr().out
    assert "<script>" not in (tmp_path / "report.html").read_text()
