"""The engine in this process, against plain PyTorch and against itself."""

import statistics
from pathlib import Path

import pytest
import timm
import torch
from helpers import (
    ENCODER,
    PLAIN_LOSS,
    backpropagated,
    batches,
    checkpoint,
    differing,
    job_of,
    plain_copy,
    recipe,
    rows,
    task,
    train,
    trainable,
    trainer_of,
    untimed_rows,
    weights,
)
from safetensors.torch import save_file
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import raytrain
from raytrain import InputError, TrainingError, registry
from raytrain.checkpoint.train_state import TrainState
from raytrain.devices import CPU
from raytrain.optim.balance_methods import METHODS
from raytrain.recipe.schema import Validation
from raytrain.tasks.embedding.losses import hardest_distances, soft_margin

EVERY_TYPE = pytest.mark.parametrize("kind", registry.TASK_TYPES)
ALL_TASKS = {kind: task(kind) for kind in registry.TASK_TYPES}
CONSTANT = {"decay": "constant", "warmup": 0}


def copied(tensors):
    return {name: value.clone() for name, value in tensors.items()}


@pytest.mark.parametrize(
    ("name", "rule", "options"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("adam", torch.optim.Adam, {"eps": 1e-3}),
        ("adamw", torch.optim.AdamW, {"eps": 1e-3}),
        ("rmsprop", torch.optim.RMSprop, {"eps": 1e-3, "alpha": 0.9}),
    ],
)
def test_steps_match_a_plain_pytorch_loop(name, rule, options):
    optimizer = {"type": name, "lr": 1e-3, "weight_decay": 0.1, "clip": 0.5, "multipliers": {"heads": 3}, **options}
    keys = recipe({"a": task("classification", weight=2, batch=16)}, optimizer=optimizer, schedule=CONSTANT)
    with trainer_of(keys) as trainer:
        plain = plain_copy(trainer, "a")
        groups = [
            {"params": [each], "lr": rate, "weight_decay": 0.1 * (each.ndim > 1)}
            for part, rate in zip(plain, (1e-3, 3e-3), strict=True)
            for each in part.parameters()
        ]
        update = rule(groups, **options)
        for step, batch in zip(range(3), batches(trainer, "a"), strict=False):
            trainer.step(step)
            update.zero_grad()
            (
                2 * functional.cross_entropy(plain(batch["image"])["logits"], batch["label"], label_smoothing=0.1)
            ).backward()
            assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
            update.step()
        expected = plain[0].state_dict(prefix="encoder.") | plain[1].state_dict(prefix="heads.a.")
        for key, value in trainer.model.state_dict().items():
            torch.testing.assert_close(value, expected[key], atol=2e-5, rtol=1e-4, msg=key)


@pytest.mark.parametrize("kind", ["segmentation", "embedding"])
def test_micro_batches_give_the_gradient_of_the_global_loss(kind):
    settings = task(kind, batch=16, micro_batch=4, augment={"scale": [0.4, 1]}, **PLAIN_LOSS.get(kind, {}))
    keys = recipe({"a": settings}, optimizer="sgd")
    with trainer_of(keys) as trainer:
        plain, batch = plain_copy(trainer, "a"), next(batches(trainer, "a"))
        trainer.step(0)
        order = torch.arange(16).view(4, 4).T
        passes = [plain(batch["image"][group]) for group in order]
        outputs = {key: torch.cat([each[key] for each in passes]) for key in passes[0]}
        if kind == "segmentation":
            loss = functional.cross_entropy(outputs["logits"], batch["mask"][order.flatten()].long(), ignore_index=255)
        else:
            labels = batch["label"][order.flatten()]
            loss = functional.cross_entropy(
                outputs["logits"], labels, label_smoothing=trainer.job.recipe.tasks["a"].label_smoothing
            )
            loss = loss + soft_margin(*hardest_distances(outputs["features"], labels)).mean()
        loss.backward()
        assert trainer.step.meters.pop_means()["train/a/loss"] == pytest.approx(loss.item(), rel=1e-5)
        found = [parameter.grad for parameter in trainable(trainer.model)]
        torch.testing.assert_close(found, [each.grad for each in plain.parameters()], atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "rmsprop"])
def test_an_idle_head_and_a_frozen_part_are_untouched(optimizer):
    keys = recipe(ALL_TASKS, selection="round_robin", optimizer=optimizer, freeze=["encoder.layer1"], ema=0.9)
    keys["steps"] = 2 * len(ALL_TASKS) + 1
    with trainer_of(keys) as trainer:

        def everything():
            with trainer.step.ema.applied():
                averaged = {f"{name}.averaged": value.clone() for name, value in trainer.model.state_dict().items()}
            return copied(trainer.model.state_dict() | trainer.step.optimizer.state_dict()) | averaged

        for step in range(2 * len(ALL_TASKS)):
            before = everything()
            (trained,) = trainer.step(step)
            changed = differing(before, everything())
            owners = {name.split(".")[1] for name in changed if not name.startswith("encoder.")}
            assert owners == {trained}
            assert not [name for name in changed if ".layer1." in name]
            uses_encoder = trainer.job.tasks[trained].input.uses_encoder
            assert (f"statistics.{trained}.layer2.0.bn1.running_mean" in changed) == uses_encoder
            if step >= len(ALL_TASKS):  # by default a task's first step only measures its loss
                assert ("encoder.layer2.0.downsample.1.weight" in changed) == uses_encoder


def test_tasks_can_share_their_statistics(tmp_path):
    tasks = {
        "a": task("classification", statistics="day"),
        "b": task("segmentation", statistics="day"),
        "c": task("embedding"),
    }
    saved = weights(train(tmp_path, recipe(tasks, steps=1)))
    assert {name.split(".")[1] for name in saved if name.startswith("statistics.")} == {"day", "c"}


def test_the_average_is_what_is_delivered(tmp_path):
    keys = recipe(ema=0.2, steps=3, every={"checkpoint": 1})
    expected = job_of(keys).initial_weights
    result = train(tmp_path, keys)
    for step, decay in ((1, 1 / 10), (2, 2 / 11), (3, 0.2)):
        live = checkpoint(tmp_path, step, "training")
        expected = {name: decay * value + (1 - decay) * live[f"live.{name}"] for name, value in expected.items()}
    torch.testing.assert_close(weights(result), expected)


class HostReads(TorchDispatchMode):
    """Records the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.__name__.split(".")[0] in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount"):
            self.found.append(operation.__name__)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("optimizer", "balance"), list(zip(["adamw", "sgd", "rmsprop"] * 3, METHODS, strict=False)))
def test_a_step_never_reads_a_tensor_on_the_host(optimizer, balance):
    tasks = ALL_TASKS | {"fastbox": task("detection", head="fastbox"), "soft": task("segmentation", loss="soft_f1")}
    keys = recipe(
        tasks, optimizer={"type": optimizer, "clip": 1, "penalties": {"encoder": 1}}, ema=0.9, balance=balance
    )
    with (
        trainer_of(
            keys,
            [
                "tasks.embedding.micro_batch=4",
                "tasks.embedding.mining={schedule: step, base: 3, step: 1}",
                "tasks.segmentation.mining.skip_easy=0.5",
            ],
        ) as trainer,
        HostReads() as reads,
    ):
        trainer.step(0)
        assert reads.found == []
        torch.ones(()).item()
    assert len(reads.found) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_cuda_steps_do_not_synchronise_and_match_the_cpu(precision):
    losses = []
    for device in (CPU, torch.device("cuda", 0)):
        with trainer_of(
            recipe(ALL_TASKS, precision="float32" if device == CPU else precision), device=device
        ) as trainer:
            trainer.step(0)
            losses.append(trainer.step.meters.pop_means())
            torch.cuda.set_sync_debug_mode("error")
            try:
                trainer.step(1)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert 0 < trainer.evaluator(trainer.dist).metrics["val/score"] <= 1
    for name in ALL_TASKS if precision != "float16" else ():  # float16 may skip its first steps to find its scale
        assert losses[1][f"train/{name}/loss"] == pytest.approx(losses[0][f"train/{name}/loss"], rel=0.1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32(precision):
    figures = []
    for each in ("float32", precision):
        with trainer_of(recipe({"a": task("segmentation")}, precision=each)) as trainer:
            trainer.step.optimizer.loss_scale.clamp_(max=128)
            trainer.step(0)
            figures.append(trainer.step.meters.pop_means())
    assert figures[0] != figures[1]
    assert figures[1] == pytest.approx(figures[0], rel=0.1)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "rmsprop"])
def test_a_non_finite_step_changes_nothing_and_is_counted(optimizer):
    with trainer_of(recipe({"a": task("probes:Probe", nan_at=[1, 3])}, optimizer=optimizer)) as trainer:
        for step in range(4):
            before = copied(trainer.model.state_dict() | trainer.step.optimizer.state_dict())
            trainer.step(step)
            after = trainer.model.state_dict() | trainer.step.optimizer.state_dict()
            assert bool(differing(before, after)) == (step in (1, 3))
        assert all(value.isfinite().all() for value in after.values())
        assert trainer.step.meters.pop_means()["train/skipped"] == 2


@pytest.mark.parametrize("steps", [4, 1000])
def test_a_streak_of_non_finite_steps_ends_the_run_and_names_the_task(tmp_path, steps):
    tasks = {"good": task("classification"), "bad": task("probes:Probe", nan_at=list(range(99)))}
    with pytest.raises(TrainingError, match="the loss of bad was not finite"):
        train(tmp_path, recipe(tasks, steps=steps, selection="round_robin", optimizer={"max_skipped": 3}))
    assert rows(tmp_path)[-1]["step"] < 10


def test_a_batch_of_only_ignored_pixels_has_no_loss():
    with trainer_of(recipe({"a": task("segmentation")})) as trainer:
        batch = next(batches(trainer, "a"))
        loss = backpropagated(trainer, batch | {"mask": torch.full_like(batch["mask"], 255)})
        assert loss.terms["cross_entropy"] == 0
        assert not any(each.grad.any() for each in trainer.model.trainable_parameters(["encoder"]).values())


@EVERY_TYPE
def test_every_task_type_resumes_exactly(tmp_path, kind):
    tasks = {"a": task(kind, micro_batch=4), "b": task("classification", dropout=0.3)}
    keys = recipe(
        tasks,
        steps=12,
        ema=0.9,
        selection="random",
        every={"log": 3, "checkpoint": 4, "validate": 6},
        keep_checkpoints=9,
    )
    unbroken, history = weights(train(tmp_path, keys)), untimed_rows(tmp_path)
    for step in (6, 8, 12):
        (tmp_path / f"checkpoints/step-{step:08d}/checkpoint.json").unlink(missing_ok=True)
    assert raytrain.inspect(tmp_path, quiet=True).checkpoints == [4]
    assert not differing(weights(raytrain.resume(tmp_path, quiet=True)), unbroken)
    assert untimed_rows(tmp_path) == history


def test_the_seed_decides_the_run_and_the_callers_random_state_is_kept(tmp_path):
    before = torch.get_rng_state()
    first, again, other = (
        weights(train(tmp_path / str(n), recipe(seed=seed, steps=2))) for n, seed in enumerate((0, 0, 1))
    )
    assert not differing(first, again)
    assert differing(first, other) == first.keys()
    assert torch.equal(torch.get_rng_state(), before)


def test_epochs_are_passes_over_the_first_task(tmp_path):
    assert train(tmp_path, recipe(ALL_TASKS, steps=None, epochs=1, selection="round_robin")).step == 1 + 3 * len(
        ALL_TASKS
    )


def test_smoothing_is_a_running_median():
    state = TrainState()
    smoothed = [state.record({"val/score": value}, Validation())["smoothed/score"] for value in range(10, 80, 10)]
    assert smoothed == [10, 15, 20, 25, 30, 40, 50]


def test_training_losses_are_smoothed_by_a_moving_average():
    state = TrainState()
    smoothed = [state.smooth({"train/a/loss": loss})["smoothed/train/a/loss"] for loss in (1, 0, 0, 2)]
    assert smoothed == pytest.approx([1, 0.95, 0.9025, 0.957375])


def test_a_run_ends_at_its_target_and_goes_on_to_a_harder_one(tmp_path):
    keys = recipe(steps=200, every={"validate": 2}, validation={"metric": "val/shape/loss", "target": 1.1})
    first = train(tmp_path, keys)
    *earlier, last = rows(tmp_path)
    assert last["val/shape/loss"] <= 1.1 < min(row["val/shape/loss"] for row in earlier)
    assert [row.get("seconds_to_target") for row in (*earlier, last)] == [None] * len(earlier) + [last["seconds"]]
    assert raytrain.resume(tmp_path, quiet=True) == first
    assert first.step < train(tmp_path, keys, ["validation.target=1.05"]).step < 200


def test_early_stopping_keeps_the_best_and_the_last_few(tmp_path, without_noise):
    validation = {"metric": "val/shape/loss", "patience": 4, "smoothing": 3}
    keys = recipe(steps=200, every={"validate": 1}, validation=validation, keep_checkpoints=2, optimizer={"lr": 0.3})
    result = train(tmp_path, keys)
    losses = [row["val/shape/loss"] for row in rows(tmp_path)]
    assert result.stopped_early
    assert result.best_step == 1 + losses.index(min(losses)) == result.step - 4
    assert rows(tmp_path)[-1]["smoothed/shape/loss"] == statistics.median(losses[-3:])
    assert raytrain.inspect(tmp_path, quiet=True).checkpoints == [result.best_step, result.step - 1, result.step]
    assert raytrain.resume(tmp_path, quiet=True) == result


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("freeze=encoder.layer9", "freeze: the model has no module 'encoder.layer9'; did you mean 'encoder.layer"),
        ("freeze=[encoder, heads]", "nothing to train"),
        ("optimizer.multipliers.head=2", "optimizer.multipliers: the model has no module 'head'"),
        ("validation.metric=val/shape/acuracy", "did you mean 'val/shape/accuracy'"),
        ("encoder=resnt18", "did you mean 'resnet18'"),
        ("tasks.shape={type: classification, data: {format: shapes}, size: 32, batch: 1}", "Batch norm needs 2"),
        ("warm_start=nowhere", "nowhere is not a weights file"),
    ],
)
def test_mistakes_about_the_model_leave_no_folder(tmp_path, override, message):
    with pytest.raises(InputError) as error:
        train(tmp_path / "run", recipe(), [override])
    assert message in str(error.value)
    assert not (tmp_path / "run").exists()


def test_a_warm_start_reports_what_did_not_fit_and_loses_to_a_resume(tmp_path, capsys):
    source = train(tmp_path / "source", recipe({"a": task("embedding"), "b": task("segmentation")}))
    tasks = {"c": task("classification"), "a": task("embedding", data=task("embedding")["data"] | {"samples": 32})}
    keys = recipe(tasks, warm_start={"source": source.folder, "exclude": "encoder.layer4"})
    old, new = weights(source), job_of(keys).initial_weights
    printed = capsys.readouterr().out
    assert "missing: heads.c.norm.weight" in printed
    assert "unexpected: heads.b.pyramid." in printed
    assert "heads.a: 8 of 8 classes found by name" in printed
    for name in ("encoder.layer1.0.conv1.weight", "statistics.a.bn1.running_var", "heads.a.neck.running_mean"):
        assert torch.equal(new[name], old[name])
    assert not torch.equal(new["encoder.layer4.0.conv1.weight"], old["encoder.layer4.0.conv1.weight"])

    unbroken = weights(train(tmp_path / "run", keys, ["every.checkpoint=3"]))
    (tmp_path / "run/checkpoints/step-00000006/checkpoint.json").unlink()
    (tmp_path / "source").rename(tmp_path / "gone")
    assert not differing(weights(train(tmp_path / "run", keys)), unbroken)


@pytest.mark.parametrize("name", ["plain.safetensors", "plain.pth"])
def test_a_warm_start_from_a_plain_timm_file(tmp_path, name):
    state = timm.create_model(ENCODER["model"], **ENCODER["options"]).state_dict()
    state["bn1.running_mean"] += 3
    save_file(state, tmp_path / name) if "safe" in name else torch.save({"state_dict": state}, tmp_path / name)
    first = job_of(recipe(ALL_TASKS, warm_start=tmp_path / name)).initial_weights
    assert torch.equal(first["encoder.layer2.0.conv1.weight"], state["layer2.0.conv1.weight"])
    assert (first["statistics.embedding.bn1.running_mean"] == 3).all()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_never_run(tmp_path):
    torch.save({"weight": Trap(tmp_path / "sprung")}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="pickled code is never run"):
        job_of(recipe(warm_start=tmp_path / "trap.pt"))
    assert not (tmp_path / "sprung").exists()
