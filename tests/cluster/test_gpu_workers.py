"""Ray Train and Ray Data on a GPU. Two workers share one, so that any machine with a GPU can run these."""

import pytest
from helpers import checkpoint, differing, recipe, rows, task, train, weights

import raytrain

pytestmark = pytest.mark.cuda
SHARED = {"cluster.gpus_per_worker": 0.5}


def keys(tasks, **more):
    """Without a cache on disk or on the device, Ray Data supplies every batch."""
    common = {"optimizer": {"type": "sgd", "lr": 0.002}, "cache_gb": 0, "gpu": {"cache_gb": 0}, "keep_checkpoints": 9}
    return recipe(tasks, steps=16, every={"log": 2, "checkpoint": 4, "validate": 8}, **common, **more)


def assert_alike(expected, found):
    """GPUs agree only up to the order of sums, so the error is set against how far the kernels moved."""
    early, last, others = checkpoint(expected.folder, 4), weights(expected), weights(found)
    kernels = [name for name in last if last[name].ndim > 1]
    change, error = (sum((saved[name] - last[name]).square().sum() for name in kernels) for saved in (early, others))
    assert error.sqrt() < 0.2 * change.sqrt()


def test_two_workers_replay_graphs_and_train_as_one_does(cluster, tmp_path):
    mining = {"schedule": "step", "base": 2, "step": 100}
    tasks = {kind: task(kind, micro_batch=4) for kind in ("segmentation", "embedding")}
    both = keys(tasks | {"mined": task("classification", micro_batch=4, dropout=0.3, mining=mining)})
    alone = train(tmp_path / "alone", both, {"gpu.graphs": False})
    shared = train(tmp_path / "shared", both, SHARED, workers=2)
    assert_alike(alone, shared)
    assert rows(shared.folder)[-1]["train/skipped"] == 0


def test_a_killed_worker_is_replaced_and_the_run_resumes_on_one(cluster, tmp_path):
    probed = keys({"a": task("probes:Probe", micro_batch=4, orders=str(tmp_path))})
    unbroken = train(tmp_path / "unbroken", probed)
    (tmp_path / "kill-7").touch()
    result = train(tmp_path / "run", probed, SHARED, workers=2)
    assert not (tmp_path / "kill-7").exists()
    assert_alike(unbroken, result)
    before = weights(result)
    assert differing(before, weights(raytrain.resume(result.folder, ["steps=20"], workers=1, quiet=True)))


def test_two_trials_share_the_gpu(cluster, tmp_path):
    base = keys({"a": task("classification")}, cluster={"gpus_per_worker": SHARED["cluster.gpus_per_worker"]})
    sweep = {"recipe": base, "space": {"optimizer.lr": {"grid": [0.02, 1e-7]}}, "metric": "train/a/loss"}
    result = raytrain.tune(sweep, out=tmp_path, quiet=True)
    assert [trial.status for trial in result.trials] == ["finished"] * 2
    assert result.best.config == {"optimizer.lr": 0.02}
