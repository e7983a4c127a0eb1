"""The GPU's own path. What can be shown without one runs everywhere."""

import cpu_graphs
import pytest
import torch
from helpers import differing, recipe, rows, save_image, shared_recipe, task, train, trainer_of, weights

import raytrain
from raytrain import registry
from raytrain.devices import CPU
from raytrain.engine import gpu_cache
from raytrain.engine.cuda_graphs import CudaGraphRunner
from raytrain.optim.balance_methods import METHODS

CUDA = torch.device("cuda", 0)
DEVICES = [CPU, pytest.param(CUDA, marks=pytest.mark.cuda)]
EVERY_TYPE = {kind: task(kind) for kind in registry.TASK_TYPES}
STEPS = 12
SGD = {"type": "sgd", "lr": 0.002}
CASES = {kind: recipe({"a": each}, optimizer=SGD) for kind, each in EVERY_TYPE.items()}
CASES |= {
    name: recipe({"a": each}, optimizer=SGD)
    for name, each in {
        "fastbox": task("detection", head="fastbox"),
        "class weights": task("segmentation", head="fcn8s", class_weights=[1, 2, 1, 1]),
        "dropout in groups": task("classification", micro_batch=4, dropout=0.5, weight={0: 1, STEPS: 3}),
        "gathered groups": task("embedding", micro_batch=4),
        "mining": task("classification", mining={"schedule": "step", "base": 2, "step": 100}),
        "skipping": task("classification", mining={"skip_easy": 0.5}),
    }.items()
}
PARTLY = {"segmentation": 30, "detection": 12, "attributes": 20}
RARE = {"weights": {"detection": 0.1}}
CASES["shared input"] = shared_recipe(PARTLY, optimizer=SGD, selection=RARE, balance="gradnorm", ema=0.9)
PAIR = {"a": task("classification", dropout=0.3), "b": task("segmentation")}
CASES |= {
    f"balance {name}": recipe(PAIR, optimizer=SGD, balance=name) for name in METHODS if METHODS[name].is_graph_safe
}
CASES |= {kind: recipe(optimizer={"type": kind, "lr": 1e-4, "clip": 1, "eps": 1e-3}) for kind in ("adamw", "rmsprop")}
CASES["turns"] = recipe(PAIR, optimizer=SGD, selection="round_robin", ema=0.9)
CASES |= {kind: recipe(optimizer=SGD, precision=kind) for kind in ("bfloat16", "float16")}


def trained(keys, overrides, device, emulates_graphs=False):
    with trainer_of(keys, {"steps": STEPS, **overrides}, device) as trainer:
        if emulates_graphs:
            trainer.step.graphs = CudaGraphRunner(trainer.step.rng, trainer.dist)
        for step in range(STEPS):
            if step == STEPS // 2:  # by now the steps are replayed
                first = {name: each.clone() for name, each in trainer.model.state_dict().items()}
            trainer.step(step)
            if step == STEPS // 2:
                trainer.step.meters.pop_means()
                trainer.evaluator(trainer.dist)
        return trainer, first


def error_of_the_change(first, expected, found, model):
    """1 for steps that update nothing. Only parameters count: batch-norm statistics move far more than they do."""
    names = list(model.trainable_parameters(model.parts))
    change, error = (torch.cat([(each[n] - expected[n]).flatten() for n in names]).norm() for each in (first, found))
    return (error / change).item()


def test_the_comparison_of_replayed_steps_notices_a_graph_that_updates_nothing(monkeypatch):
    cpu_graphs.install(monkeypatch.setattr)
    launched, first = trained(CASES["classification"], {}, CPU)
    errors = []
    for replay in (cpu_graphs.Graph.replay, lambda graph: None):
        monkeypatch.setattr(cpu_graphs.Graph, "replay", replay)
        replayed, _ = trained(CASES["classification"], {}, CPU, emulates_graphs=True)
        errors.append(
            error_of_the_change(first, launched.model.state_dict(), replayed.model.state_dict(), launched.model)
        )
    assert errors[0] == 0
    assert errors[1] > 0.9


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_equal_launched_ones(case):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        (launched, first), (replayed, _) = (trained(CASES[case], {"gpu.graphs": on}, CUDA) for on in (False, True))
    assert replayed.step.graphs.captures
    expected, found = launched.model.state_dict(), replayed.model.state_dict()
    assert error_of_the_change(first, expected, found, launched.model) < 0.05
    assert replayed.meters.pop_means() == pytest.approx(launched.meters.pop_means(), rel=0.02, abs=0.02)


@pytest.mark.cuda
def test_a_users_task_and_a_step_that_waits_are_not_replayed():
    assert not trained(recipe({"a": task("probes:Probe")}), {}, CUDA)[0].step.graphs.captures
    with trainer_of(recipe(), device=CUDA) as trainer:
        trainer.model.encoder.register_forward_pre_hook(lambda _, given: given[0].sum().item() and None)
        for step in range(5):
            trainer.step(step)
        assert not trainer.step.graphs.captures


@pytest.mark.parametrize("device", DEVICES)
def test_pixels_kept_on_the_device_make_the_same_batches(device, monkeypatch):
    batches = []
    for room in (0, 1 << 30):
        monkeypatch.setattr(gpu_cache, "budget", lambda *_, room=room: room)
        with trainer_of(recipe(EVERY_TYPE, steps=50), device=device) as trainer:
            step = trainer.step
            assert [bool(each.cached_columns) for each in step.transforms.values()] == [room > 0] * len(EVERY_TYPE)
            made = {name: step.transforms[name](step.miners[name].next_batch(0), 0) for name in EVERY_TYPE}
            batches.append({f"{name}.{key}": each for name, batch in made.items() for key, each in batch.items()})
    assert not differing(*batches)


@pytest.mark.parametrize("encoder", ["resnet18", "deepsort"])
def test_the_encoder_compiles_without_a_break(encoder):
    with trainer_of(recipe(encoder=encoder)) as trainer:
        trainer.model.compile_encoder(backend="eager", fullgraph=True)
        trainer.step(0)
        assert trainer.step.meters.pop_means()["train/skipped"] == 0


@pytest.mark.cuda
def test_a_compiled_run_learns_resumes_predicts_and_exports(tmp_path):
    keys = recipe({"a": task("classification", batch=32, data={"format": "shapes"})}, precision="auto")
    first = train(tmp_path, keys, {"steps": 150, "gpu.compile": True, "optimizer.lr": 0.01})
    assert rows(tmp_path)[-1]["train/a/loss"] < 0.8 * rows(tmp_path)[0]["train/a/loss"]
    assert raytrain.evaluate(tmp_path, quiet=True)["val/a/accuracy"] == pytest.approx(
        first.metrics["val/a/accuracy"], abs=0.02
    )
    later = raytrain.resume(tmp_path, {"steps": 160, "gpu.compile": False, "profile": True}, workers=0, quiet=True)
    assert differing(weights(first), weights(later))
    assert rows(tmp_path)[-1]["speed/ms/backward/a"] > 0
    assert raytrain.load(tmp_path)(torch.zeros(9, 9, 3, dtype=torch.uint8).numpy())["a"]["label"]
    raytrain.export(tmp_path, out=tmp_path / "model.pt2", quiet=True)


@pytest.mark.cuda
def test_every_task_type_is_checked_trained_scored_and_used_on_the_gpu(tmp_path):
    keys = recipe(EVERY_TYPE, steps=8, precision="auto", ema=0.5, every={"validate": 4})
    assert raytrain.check(keys, out=tmp_path / "check", quiet=True).estimate.device == "cuda"
    run = train(tmp_path / "run", keys)
    scores = raytrain.evaluate(run.folder, out=tmp_path / "scores", quiet=True)
    (logged,) = (row for row in rows(run.folder) if row["step"] == run.best_step)
    assert scores["val/score"] == pytest.approx(logged["val/score"], abs=0.03)

    pixels = save_image(tmp_path / "photos/a.png", size=(60, 70))
    assert raytrain.predict(run.folder, tmp_path / "photos", out=tmp_path / "found", overlays=True).rows == 1
    here, there = (raytrain.load(run.folder, device=each)(pixels) for each in (CUDA, CPU))
    assert here.keys() == there.keys()
    assert here["embedding"]["features"] @ there["embedding"]["features"] > 0.99
