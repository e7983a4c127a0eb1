"""What a run leaves in MLflow, on its real stores."""

import logging
import os
import shutil
import socket
from pathlib import Path

import mlflow
import pytest
from helpers import recipe, rows, task, train

import raytrain
from drills import tracking_server
from raytrain.recipe.loading import load_recipe
from raytrain.tracking import mlflow_run, mlflow_store, mlflow_sync

TRACKED = recipe(name="mine", steps=2, tracking={"mlflow": True})


@pytest.fixture
def without_model(monkeypatch):
    """Logging it takes a second."""
    monkeypatch.setattr(mlflow_sync, "log_model", lambda *_: None)


def history(client, run_id, name):
    """Oldest first."""
    points = sorted(client.get_metric_history(run_id, name), key=lambda point: (point.step, point.timestamp))
    return [(point.step, point.value) for point in points]


def test_one_run_is_one_mlflow_run_with_each_step_once(tmp_path, mlflow_client):
    keys = recipe(name="mine", steps=8, tracking={"mlflow": True}, every={"log": 2, "checkpoint": 4})
    train(tmp_path / "run", keys)
    (tmp_path / "run/checkpoints/step-00000008/checkpoint.json").unlink()
    result = train(tmp_path / "run", keys, ["steps=10"])
    (run,) = mlflow_client.search_runs([mlflow_client.get_experiment_by_name("mine").experiment_id])
    assert (run.info.run_id, run.info.status) == (result.mlflow_run_id, "FINISHED")
    assert (run.data.params["tasks.shape.batch"], run.data.tags["steps"]) == ("8", "10")
    assert [step for step, _ in history(mlflow_client, run.info.run_id, "train/shape/loss")] == [2, 4, 6, 8, 10]
    assert run.data.metrics["val/shape/accuracy"] == result.metrics["val/shape/accuracy"]
    artifacts = Path(run.info.artifact_uri.removeprefix("file://"))
    for stored, source in {
        "recipe.yaml": "recipe.yaml",
        "previews/shape-00000010.png": "previews/shape-00000010.png",
        "checkpoints/final/weights.safetensors": result.weights,
        "checkpoints/best/weights.safetensors": result.best_weights,
    }.items():
        assert (artifacts / stored).read_bytes() == (tmp_path / "run" / source).read_bytes()


def test_a_failed_run_is_failed_in_mlflow(tmp_path, mlflow_client):
    (tmp_path / "raise-3").touch()
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", recipe({"a": task("probes:Probe", orders=str(tmp_path))}, tracking={"mlflow": True}))
    assert mlflow_client.get_run(raytrain.inspect(tmp_path / "run", quiet=True).mlflow_run_id).info.status == "FAILED"


def test_without_its_mlflow_server_a_run_finishes_and_later_catches_up(tmp_path, mlflow_client, monkeypatch, capsys):
    with socket.socket() as unused, monkeypatch.context() as patch:
        unused.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{unused.getsockname()[1]}")
        result = raytrain.train(recipe(tracking={"mlflow": True}), workers=0, out=tmp_path / "run")
    printed = capsys.readouterr().out
    assert (result.step, result.mlflow_run_id) == (6, None)
    assert "MLflow is not up to date" in printed
    assert "hunter2" not in printed
    run_id = raytrain.resume(tmp_path / "run", quiet=True).mlflow_run_id
    assert [step for step, _ in history(mlflow_client, run_id, "train/shape/loss")] == [2, 4, 6]


def test_steps_that_are_trained_again_get_their_new_values(tmp_path, mlflow_client, without_model):
    train(tmp_path / "run", TRACKED, {"steps": 8, "every.checkpoint": 4})
    before = rows(tmp_path / "run")
    (tmp_path / "run/checkpoints/step-00000008/checkpoint.json").unlink()
    run_id = raytrain.resume(tmp_path / "run", ["steps=20"], quiet=True).mlflow_run_id
    after = rows(tmp_path / "run")
    assert before[3]["train/shape/loss"] != after[3]["train/shape/loss"]
    assert history(mlflow_client, run_id, "train/shape/loss") == [
        (row["step"], row["train/shape/loss"]) for row in after
    ]


def test_a_copy_gets_a_run_of_its_own_and_a_moved_folder_keeps_its_run(tmp_path, mlflow_client, without_model):
    original = train(tmp_path / "run", TRACKED).mlflow_run_id
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    (tmp_path / "link").symlink_to(tmp_path / "run")
    copy = raytrain.resume(tmp_path / "copy", ["steps=4"], quiet=True).mlflow_run_id
    assert [len(history(mlflow_client, run_id, "train/shape/loss")) for run_id in (original, copy)] == [1, 2]
    assert raytrain.resume(tmp_path / "copy", quiet=True).mlflow_run_id == copy
    assert raytrain.resume(tmp_path / "link", quiet=True).mlflow_run_id == original
    (tmp_path / "run").rename(tmp_path / "moved")
    assert raytrain.resume(tmp_path / "moved", quiet=True).mlflow_run_id == original


def test_a_renamed_project_keeps_its_run_and_its_artifacts(tmp_path, mlflow_template, without_model):
    (tmp_path / "old").mkdir()
    shutil.copy(mlflow_template, tmp_path / "old")
    run_id = train(tmp_path / "old/run", TRACKED).mlflow_run_id
    (tmp_path / "old").rename(tmp_path / "new")
    mlflow.tracking._tracking_service.utils._artifact_repos_cache.clear()  # as in a new process
    assert raytrain.resume(tmp_path / "new/run", ["steps=4"], quiet=True).mlflow_run_id == run_id
    assert list(tmp_path.glob("new/mlflow-artifacts/**/previews/shape-00000004.png"))
    assert not (tmp_path / "old").exists()


def test_a_run_catches_up_after_its_store_or_its_record_was_deleted(tmp_path, mlflow_client, without_model):
    first = train(tmp_path / "run", TRACKED).mlflow_run_id
    mlflow_client.delete_run(first)
    assert raytrain.resume(tmp_path / "run", quiet=True).mlflow_run_id != first
    (tmp_path / "mlflow.db").unlink()
    run_id = raytrain.resume(tmp_path / "run", quiet=True).mlflow_run_id
    shutil.copy(tmp_path / "mlflow.db", tmp_path / "new.db")
    assert len(history(mlflow_store.connect(f"sqlite:///{tmp_path}/new.db"), run_id, "train/shape/loss")) == 1


def test_mlflows_own_variables_choose_the_experiment_and_the_run(tmp_path, mlflow_client, monkeypatch, without_model):
    experiment_id = mlflow_client.create_experiment("theirs", (tmp_path / "artifacts").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
    assert mlflow_client.get_run(train(tmp_path / "a", TRACKED).mlflow_run_id).info.experiment_id == experiment_id
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    monkeypatch.setenv("MLFLOW_RUN_ID", given := mlflow_client.create_run(experiment_id).info.run_id)
    assert train(tmp_path / "b", TRACKED).mlflow_run_id == given
    second = mlflow_client.get_run(train(tmp_path / "c", TRACKED).mlflow_run_id)
    assert second.data.tags["mlflow.parentRunId"] == given
    assert mlflow_client.get_experiment_by_name("mine") is None


def test_a_deleted_experiment_stays_deleted(tmp_path, mlflow_client, capsys, without_model):
    mlflow_client.delete_experiment(deleted := mlflow_client.create_experiment("mine"))
    run = mlflow_client.get_run(raytrain.train(TRACKED, workers=0, out=tmp_path / "a").mlflow_run_id)
    assert mlflow_client.get_experiment(run.info.experiment_id).name == "mine-2"
    assert raytrain.train(TRACKED, ["tracking.experiment=mine"], workers=0, out=tmp_path / "b").mlflow_run_id is None
    assert "'mine' was deleted; restore it" in capsys.readouterr().out
    assert mlflow_client.get_experiment(deleted).lifecycle_stage == "deleted"


@pytest.mark.parametrize(("given", "name"), [(None, "/Shared/mine"), ("/Users/me/cars", "/Users/me/cars")])
def test_on_databricks_an_experiment_is_a_path(mlflow_client, monkeypatch, given, name):
    monkeypatch.setattr(mlflow_store, "connect", lambda uri: mlflow_client)
    store = mlflow_store.Store("databricks", load_recipe(TRACKED, {"tracking.experiment": given}), print)
    run = mlflow_client.get_run(store.run("key", "run", None).id)
    assert mlflow_client.get_experiment(run.info.experiment_id).name == name


def test_a_notebook_keeps_its_settings(tmp_path, mlflow_client, monkeypatch, without_model):
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT", raising=False)

    def settings():
        return {k: v for k, v in os.environ.items() if k.startswith("MLFLOW")}, logging.getLogger("mlflow").level

    before = settings()
    train(tmp_path / "run", TRACKED)
    assert settings() == before


@pytest.mark.slow
def test_a_server_may_take_longer_over_an_upload_than_over_a_request(tmp_path, mlflow_client, monkeypatch):
    monkeypatch.setattr(mlflow_run, "REQUEST_SECONDS", "3")
    monkeypatch.setitem(mlflow_store._SETTINGS, mlflow_run.TIMEOUT_VARIABLE, "3")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    (tmp_path / "delay").write_text("3.5")
    server = tracking_server.start(tmp_path, port)
    try:
        run = mlflow_client.get_run(train(tmp_path / "run", TRACKED).mlflow_run_id)
    finally:
        server.kill()
    assert (run.info.status, len(run.outputs.model_outputs)) == ("FINISHED", 1)
