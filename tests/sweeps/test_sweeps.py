"""Sweeps on real Ray Tune."""

import json
import os
import signal

import pytest
import ray
import yaml
from helpers import checkpoint, differing, finish, recipe, rows, start, task, train, weights

import raytrain
from drills.rig import wait_until
from raytrain import InputError
from raytrain.plan.schedules import value_at


def tune(out, **keys):
    return raytrain.tune(keys, out=out, quiet=True)


def is_clean():
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    alive = [actor["ActorClassName"] for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]
    ours = [name for name in alive if "Train" in name or "Trial" in name or "Synchronization" in name]
    return not groups and not ours and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def test_asha_stops_the_worse_survives_failures_and_tells_mlflow_the_truth(cluster, tmp_path, mlflow_client):
    base = recipe({"a": task("segmentation")}, name="mine", steps=32, every={"validate": 8}, tracking={"mlflow": True})
    space = {"optimizer.lr": {"grid": [1e-2, 1e-6, 1e30, 1e-7]}}
    keys = {"recipe": base, "space": space, "metric": "train/a/loss", "scheduler": "asha", "concurrency": 1}
    result = tune(tmp_path / "sweep", **keys, overrides={"optimizer.max_skipped": 3})
    outcomes = [(trial.status, trial.steps) for trial in result.trials]
    assert outcomes == [("finished", 32), ("stopped", 8), ("failed", 0), ("stopped", 8)]
    assert "not finite" in result.trials[2].error
    assert rows(tmp_path / "sweep" / result.trials[1].folder)[-1]["step"] == 8
    wait_until(is_clean, 20)

    stored = json.loads((tmp_path / "sweep/result.json").read_text())
    assert (stored["best"]["config"], stored["best"]["score"]) == ({"optimizer.lr": 0.01}, result.trials[0].score)
    assert all({"config", "score", "steps", "status"} <= trial.keys() for trial in stored["trials"])
    assert "optimizer.lr" in (tmp_path / "sweep/report.html").read_text()
    assert raytrain.check(tmp_path / "sweep/best.yaml", quiet=True).recipe.optimizer.lr == 0.01

    runs = mlflow_client.search_runs([mlflow_client.get_experiment_by_name("mine").experiment_id])
    children = {
        run.info.run_name: run for run in runs if run.data.tags.get("mlflow.parentRunId") == result.mlflow_run_id
    }
    assert [children[f"trial {n}"].info.status for n in range(4)] == ["FINISHED", "KILLED", "FAILED", "KILLED"]
    assert (len(runs), mlflow_client.get_run(result.mlflow_run_id).info.status) == (5, "FINISHED")
    assert children["trial 0"].data.metrics["val/a/miou"] == result.best.metrics["val/a/miou"]


@pytest.mark.slow
def test_the_trial_that_reaches_a_target_soonest_is_the_best(cluster, tmp_path):
    base = recipe({"a": task("segmentation")}, steps=40, every={"validate": 4})
    base["validation"] = {"metric": "val/a/miou", "target": 0.25}
    result = tune(tmp_path, recipe=base, space={"optimizer.lr": {"grid": [1e-9, 2e-2]}}, metric="seconds_to_target")
    assert (result.trials[0].error, result.best.id) == ("it did not reach validation.target", 1)
    assert result.best.score == rows(tmp_path / result.best.folder)[-1]["seconds"]


@pytest.mark.slow
def test_asha_leaves_no_worker_of_a_stopped_trial_behind(cluster, tmp_path):
    base = recipe({"a": task("probes:Probe", pause=0.02)}, steps=60, every={"validate": 20})
    space = {"optimizer.lr": {"grid": [1e-2, 1e-9]}}
    result = tune(tmp_path, recipe=base, space=space, metric="train/a/loss", scheduler="asha", workers=2, concurrency=1)
    assert [(trial.status, trial.steps) for trial in result.trials] == [("finished", 60), ("stopped", 20)]
    assert raytrain.inspect(tmp_path / "trials/001", quiet=True).step < 60
    wait_until(is_clean, 20)


@pytest.mark.parametrize(("workers", "steps"), [(1, 12), pytest.param(2, 8, marks=pytest.mark.slow)])
def test_a_pbt_clone_continues_from_its_donor_with_mutated_values(cluster, tmp_path, workers, steps):
    mining = {"schedule": "smooth", "step": 100}
    tasks = {"a": task("classification", micro_batch=4, mining=mining), "b": task("segmentation", micro_batch=4)}
    schedule = {"decay": "constant", "warmup": 0}
    base = recipe(tasks, steps=steps, every={"validate": 4, "log": 1}, selection="random", schedule=schedule)
    space = {
        "optimizer.lr": {"loguniform": [1e-4, 1e-2]},
        "selection.weights.a": {"uniform": [0.5, 3]},
        "tasks.a.mining.base": {"uniform": [1, 3]},
    }
    keys = {"space": space, "metric": "val/b/loss", "scheduler": "pbt", "trials": 2, "workers": workers}
    result = tune(tmp_path / "sweep", recipe=base, **keys)
    assert [(trial.status, trial.steps) for trial in result.trials] == [("finished", steps)] * 2

    last = steps - 4
    clone, donor = sorted(result.trials, key=lambda trial: trial.history[-1][0] != last)
    folders = [tmp_path / "sweep" / trial.folder for trial in (clone, donor)]
    for name in ("weights", "training"):
        assert not differing(*(checkpoint(folder, last, name) for folder in folders))
    assert clone.history[:-1] == donor.history
    assert clone.config["optimizer.lr"] != donor.config["optimizer.lr"]
    rates = [row["train/lr"] for row in rows(folders[0])]
    assert rates[last - 1 : last + 1] == [donor.config["optimizer.lr"], clone.config["optimizer.lr"]]

    # One unbroken run of the clone's schedules ends in its weights, so step and data position were cloned too.
    replayed = train(tmp_path / "replay", folders[0] / "recipe.yaml")
    assert not differing(weights(replayed), checkpoint(folders[0], steps))
    learned = raytrain.check(tmp_path / "sweep/best.yaml", quiet=True).recipe.selection.weights["a"]
    assert [value_at(learned, step) for step, _ in result.best.history] == [
        config["selection.weights.a"] for _, config in result.best.history
    ]


@pytest.mark.slow
def test_a_killed_sweep_continues_without_repeating_finished_trials(tmp_path):
    base = recipe({"a": task("probes:Probe", pause=0.03)}, steps=30, every={"checkpoint": 5})
    keys = {
        "recipe": base,
        "space": {"optimizer.lr": {"loguniform": [1e-4, 1e-2]}},
        "trials": 5,
        "search": "optuna",
        "concurrency": 1,
    }
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(keys))
    out = tmp_path / "out"
    process = start("tune", tmp_path / "sweep.yaml", "--out", out)
    wait_until((out / "trials/002/checkpoints/step-00000010/checkpoint.json").exists)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    done_before = [(out / f"trials/00{n}/metrics.jsonl").stat().st_mtime_ns for n in (0, 1)]
    begun = rows(out / "trials/002")[0]

    process = start("tune", tmp_path / "sweep.yaml", "--out", out)
    wait_until((out / "trials/003/checkpoints/step-00000005/checkpoint.json").exists)
    process.send_signal(signal.SIGTERM)
    assert finish(process)[0] == 143
    statuses = [trial["status"] for trial in json.loads((out / "result.json").read_text())["trials"]]
    assert statuses == ["finished"] * 3 + ["interrupted"]

    result = raytrain.tune(tmp_path / "sweep.yaml", out=out, quiet=True)
    assert [(trial.status, trial.steps) for trial in result.trials] == [("finished", 30)] * 5
    assert [(out / f"trials/00{n}/metrics.jsonl").stat().st_mtime_ns for n in (0, 1)] == done_before
    assert rows(out / "trials/002")[0] == begun
    assert raytrain.tune(tmp_path / "sweep.yaml", out=out, quiet=True) == result
    with pytest.raises(InputError, match="another sweep: seed was 0 and is now 1"):
        raytrain.tune(tmp_path / "sweep.yaml", ["seed=1"], out=out)
