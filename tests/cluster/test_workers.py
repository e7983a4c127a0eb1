"""The promises, on real Ray Train workers fed by Ray Data."""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    checkpoint,
    differing,
    image_folder,
    job_of,
    largest_difference,
    recipe,
    rows,
    task,
    train,
    untimed_rows,
    weights,
)

import raytrain
from raytrain import InputError, registry
from raytrain.devices import CPU, inference_batch
from raytrain.plan.sharding import whole_batches

STEPS, GROUPS = 8, 4
WORKER_COUNTS = [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(4, marks=pytest.mark.slow)]
SPREAD = ("classification", "embedding", "segmentation")


def shared_recipe(notes):
    """Every task type, with batch norm and dropout. With no cache, Ray Data supplies every batch."""
    tasks = {kind: task(kind, batch=16, micro_batch=4) for kind in registry.TASK_TYPES}
    # Validation's batches are cut by pixels. At this size they hold 5 samples, so that every worker gets some.
    for kind in SPREAD:
        tasks[kind] |= {"size": 300, "crop": 48, "data": tasks[kind]["data"] | {"val_samples": 21}}
    tasks["probe"] = task("probes:Probe", batch=16, micro_batch=4, dropout=0.3, notes=str(notes))
    return recipe(
        tasks, steps=STEPS, optimizer={"type": "sgd", "lr": 0.01}, every={"log": 2, "checkpoint": 4}, cache_gb=0
    )


def samples_per_step(notes):
    passes = [[json.loads(line) for line in file.read_text().splitlines()] for file in notes.iterdir()]
    per_step = GROUPS // len(passes)
    return [
        sorted(pair for worker in passes for group in worker[per_step * step :][:per_step] for pair in group)
        for step in range(STEPS)
    ]


@pytest.fixture(scope="module")
def run_on(cluster, tmp_path_factory):
    """The shared recipe's result and samples on a number of workers. It is trained when a test first asks."""

    @functools.cache
    def run(workers):
        notes = tmp_path_factory.mktemp("notes")
        result = train(tmp_path_factory.mktemp("run"), shared_recipe(notes), workers=workers)
        return SimpleNamespace(result=result, samples=samples_per_step(notes))

    return run


@pytest.mark.parametrize("workers", WORKER_COUNTS)
def test_every_step_has_the_same_samples_and_augmentation(run_on, workers):
    assert run_on(workers).samples == run_on(0).samples
    assert [len(samples) for samples in run_on(workers).samples] == [16] * STEPS


@pytest.mark.parametrize("workers", WORKER_COUNTS)
def test_with_micro_batches_weights_are_bit_equal_on_any_number_of_workers(run_on, workers):
    alone, shared = run_on(0).result, run_on(workers).result
    assert not differing(weights(alone), weights(shared))
    assert largest_difference(checkpoint(alone.folder, 4), weights(alone)) > 1e-2
    for expected, found in zip(rows(alone.folder), rows(shared.folder), strict=True):
        losses = [name for name in expected if name.endswith("loss")]
        assert [found[name] for name in losses] == pytest.approx([expected[name] for name in losses], rel=1e-5)


@pytest.mark.slow
def test_four_workers_validate_uneven_and_empty_shares_exactly(run_on):
    metrics, batch = run_on(4).result.metrics, inference_batch(300 * 300, CPU)
    assert [len(whole_batches(21, batch, rank, 4)) for rank in range(4)] == [5, 5, 5, 6]
    assert [metrics[f"val/{name}/samples"] for name in (*SPREAD, "detection")] == [21, 21, 21, 5]
    assert metrics == pytest.approx(run_on(0).result.metrics, abs=1e-5)


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_workers(run_on):
    result = run_on(4).result
    expected = weights(result)
    Path(result.folder, result.weights).unlink()
    assert not differing(weights(raytrain.resume(result.folder, workers=0, quiet=True)), expected)


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    """Two workers and random selection. `early` is selected until step 4 only."""
    orders = tmp_path_factory.mktemp("orders")
    tasks = {
        "probe": task("probes:Probe", dropout=0.3, orders=str(orders)),
        "early": task("embedding"),
        "never": task("embedding"),
    }
    shares = {"probe": {3: 0, 4: 1}, "early": {3: 1, 4: 0}, "never": 0}
    every = {"log": 3, "checkpoint": 4, "validate": 12}
    keys = recipe(tasks, steps=24, selection={"policy": "random", "weights": shares}, every=every, keep_checkpoints=9)
    return keys, orders, train(tmp_path_factory.mktemp("run"), keys, workers=2)


@pytest.mark.slow
def test_an_idle_head_is_unchanged(unbroken):
    keys, _, result = unbroken
    first, early, last = job_of(keys).initial_weights, checkpoint(result.folder, 4), weights(result)
    assert not [name for name in differing(first, last) if ".never." in name]
    assert {"heads.early.centres", "heads.early.neck.running_mean"} <= differing(first, early)
    assert not [name for name in differing(early, last) if ".early." in name]


@pytest.mark.slow
def test_weights_are_bit_equal_after_a_worker_is_killed(unbroken, tmp_path):
    keys, orders, expected = unbroken
    (orders / "kill-11").touch()
    result = train(tmp_path, keys, workers=2)
    assert not list(orders.iterdir())
    assert not differing(weights(result), weights(expected))
    assert untimed_rows(tmp_path) == untimed_rows(expected.folder)


@pytest.mark.slow
def test_a_nan_on_one_worker_skips_the_step_on_all_and_a_bug_fails_once(cluster, tmp_path):
    (tmp_path / "raise-9").touch()
    keys = recipe(
        {"a": task("probes:Probe", nan_at=[2], orders=str(tmp_path))},
        steps=20,
        every={"log": 1, "checkpoint": 1},
        keep_checkpoints=9,
    )
    with pytest.raises(raytrain.TrainingError, match=r"(?s)probes\.py.*ZeroDivisionError: a bug in the user's task"):
        train(tmp_path / "run", keys, workers=2)
    assert [row["train/skipped"] for row in rows(tmp_path / "run")[:4]] == [0, 1, 1, 1]
    assert not differing(checkpoint(tmp_path / "run", 1), checkpoint(tmp_path / "run", 2))
    assert all(value.isfinite().all() for value in checkpoint(tmp_path / "run", 4).values())


@pytest.mark.slow
def test_an_image_that_ray_data_cannot_read_is_bad_input(cluster, tmp_path):
    keys = recipe({"a": task("classification", data=image_folder(tmp_path / "pets"))}, cache_gb=0)
    (tmp_path / "pets/cat/3.png").write_text("not an image")
    with pytest.raises(InputError, match=r"cat/3\.png: not an image"):
        train(tmp_path / "run", keys, workers=1)


def test_more_workers_than_the_cluster_holds(cluster, tmp_path):
    with pytest.raises(InputError, match=r"8 workers can never be scheduled: the cluster.* holds at most 5"):
        train(tmp_path, recipe(), workers=8)
