"""One run delivers one model, and chooses it by more than noise, in the direction that its metric declares."""

import json
import re

import mlflow
import numpy as np
import pytest
import torch
from helpers import job_of, recipe, rows, save_image, task, train, trainer_of

import raytrain
from raytrain import InputError, registry
from raytrain.checkpoint.train_state import TrainState
from raytrain.evaluation.metrics import noise_of
from raytrain.recipe.schema import Validation


def delivered(validations, counts):
    tasks = job_of(recipe({name: task("classification") for name in counts})).tasks
    state = TrainState()
    for state.step, scores in enumerate(validations, 1):
        metrics = {f"val/{name}/accuracy": score for name, score in zip(counts, scores, strict=True)}
        metrics |= {f"val/{name}/samples": count for name, count in counts.items()} | {"val/score": np.mean(scores)}
        state.record(metrics, Validation(mode="max"), noise_of("val/score", metrics, tasks))
    return state.best_step


def test_an_earlier_checkpoint_wins_only_by_more_than_noise():
    assert delivered([(1, 0.02), (6 / 7, 0.05), (6 / 7, 0.1)], {"small": 7, "large": 200}) == 3
    assert delivered([(0.8,), (0.9,), (0.87,)], {"a": 100}) == 3
    assert delivered([(0.8,), (0.9,), (0.87,)], {"a": 10_000}) == 2
    assert delivered([(0.9,), (0.5,), (0.88,)], {"a": 100}) == 3


def test_two_equally_good_models_are_rarely_told_apart():
    tasks, chance, count = job_of(recipe()).tasks, np.random.default_rng(0), 50
    difficulty, wins = chance.random(count), 0
    for _ in range(1000):
        first, second = ((difficulty + 0.3 * chance.random(count) < 0.9).mean() for _ in range(2))
        metrics = {"val/shape/accuracy": first, "val/shape/samples": count}
        wins += first - second > noise_of("val/score", metrics, tasks)
    assert wins < 25


def test_every_part_of_a_run_means_the_delivered_model(tmp_path, mlflow_client, monkeypatch, capsys):
    keys = recipe({"a": task("probes:Fading")}, every={"validate": 2}, keep_checkpoints=1, tracking={"mlflow": True})
    result = raytrain.train(keys, workers=0, out=tmp_path / "run")
    assert (result.step, result.best_step, result.best_metrics["val/a/accuracy"]) == (6, 2, 0.9)
    assert re.search(r"Weights: +\S+step-00000002/weights", capsys.readouterr().out)
    report = (tmp_path / "run/report.html").read_text()
    assert re.search(r"(?s)delivered model, of step 2.{,300}0\.9000", report)
    assert set(re.findall(r"samples, at step (\d+)", report)) == {"2"}

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_client.tracking_uri)
    pixels = save_image(tmp_path / "a.png", size=(48, 48))
    logged = mlflow.pyfunc.load_model(f"runs:/{result.mlflow_run_id}/model").predict(pixels[None])["probabilities"][0]
    best, last = (
        raytrain.load(source)(pixels)["a"]["probabilities"]
        for source in (result.folder, f"{result.folder}/{result.weights}")
    )
    assert logged == pytest.approx(best, abs=1e-5)
    assert logged != pytest.approx(last, abs=1e-5)
    assert json.loads((tmp_path / "run/result.json").read_text())["best_metrics"] == result.best_metrics


@pytest.mark.parametrize("kind", registry.TASK_TYPES)
def test_every_metric_declares_its_direction(kind):
    built = job_of(recipe({"a": task(kind)})).tasks["a"]
    assert built.directions.keys() >= set(built.metric_names)
    assert built.directions[built.metric_names[0]]


@pytest.mark.parametrize(
    ("kind", "metric", "mode"),
    [("lanes", "false_positives", "min"), ("lanes", "f1", "max"), ("segmentation", "false_negative_rate", "min")],
)
def test_the_deciding_metric_goes_the_way_that_it_declares(kind, metric, mode):
    assert job_of(recipe({"a": task(kind)}), {"validation.metric": f"val/a/{metric}"}).recipe.validation.mode == mode


def test_a_metric_without_a_direction_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"set validation\.mode"):
        job_of(recipe({"a": task("embedding")}), {"validation.metric": "val/a/threshold"})
    with pytest.raises(InputError, match=r'directions = \{"rmse": "min"\}'):
        job_of(recipe({"a": task("probes:Undirected")}))
    train(tmp_path, recipe({"a": task("probes:Directed")}))
    assert rows(tmp_path)[-1]["val/score"] == -rows(tmp_path)[-1]["val/a/rmse"] < 0


@pytest.mark.parametrize(
    ("shared", "task_keys", "decay"), [({}, {}, 1e-4), ({"weight_decay": 0}, {}, 0), ({}, {"weight_decay": 0.3}, 0.3)]
)
def test_a_tasks_own_rule_has_its_own_weight_decay(shared, task_keys, decay):
    keys = recipe(
        {"a": task("classification", optimizer={"type": "sgd", **task_keys})}, optimizer=shared, selection="cycle"
    )
    with trainer_of(keys) as trainer:
        trainer.step(0)
        used = trainer.step.optimizer.groups["a"]._optimizers["joint"]
    assert isinstance(used, torch.optim.SGD)
    assert max(group["weight_decay"] for group in used.param_groups) == decay
