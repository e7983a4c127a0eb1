import json

import numpy as np
import pytest
import torch
from helpers import (
    PLAIN_LOSS,
    backpropagated,
    batches,
    differing,
    plain_copy,
    recipe,
    rows,
    task,
    train,
    trainer_of,
    untimed_rows,
    weights,
)
from torch.nn import functional

import raytrain
from raytrain import InputError, registry
from raytrain.devices import CPU
from raytrain.engine.skipping import Skipper
from raytrain.plan.mining import candidate_count
from raytrain.plan.samplers import RandomSampler
from raytrain.recipe.input_spec import Mining
from raytrain.recipe.loading import load_recipe

GROWING = {"schedule": "smooth", "base": 1, "step": 3, "ceil": 3.4}


def constant(ratio):
    return {"schedule": "smooth", "base": ratio, "step": 1, "ceil": ratio}


@pytest.mark.parametrize(
    ("schedule", "batch", "base", "period", "ceil", "step", "total"),
    [
        ("none", 128, 4, 1000, 0, 5000, 128),
        ("step", 128, 4, 0, 0, 5000, 128),
        ("step", 128, 1, 1000, 0, 496, 128),
        ("step", 128, 1, 1000, 0, 497, 256),
        ("step", 128, 1, 1000, 0, 1000, 256),
        ("step", 128, 1, 1000, 0, 1500, 384),
        ("step", 128, 8, 1000, 4, 0, 512),
        ("step", 128, 1, 1000, 0, 100000, 4096),
        ("smooth", 128, 1, 1000, 0, 3, 128),
        ("smooth", 128, 1, 1000, 0, 4, 129),
        ("smooth", 128, 1, 1000, 0, 500, 192),
        ("smooth", 128, 1, 1000, 0, 1250, 288),
        ("smooth", 128, 1, 1000, 3, 1990, 383),
        ("smooth", 128, 1, 1000, 3, 2500, 384),
        ("smooth", 4, 1, 8, 0, 1, 4),
        ("smooth", 4, 1, 8, 0, 3, 6),
    ],
)
def test_lifts_schedule_table(schedule, batch, base, period, ceil, step, total):
    assert candidate_count(Mining(schedule=schedule, base=base, step=period, ceil=ceil), batch, step) == total


@pytest.mark.parametrize(
    ("mining", "message"),
    [
        ({"schedule": "smooth", "base": 0, "step": 1000}, "base must be 1 or more"),
        ({"schedule": "smoth"}, "'none', 'step' or 'smooth'"),
        ({"schedule": "step", "skip_easy": 0.5}, "one or the other"),
    ],
)
def test_bad_mining_keys(mining, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe(), {"tasks.shape.mining": mining})


def test_mining_that_never_mines_is_pointed_out(capsys):
    raytrain.check(recipe(), {"tasks.shape.mining": {"schedule": "step", "base": 4}})
    assert "tasks.shape.mining has no effect" in capsys.readouterr().out


def plain_losses(trainer, kind, count):
    """The first `count` candidates, and each one's loss from a loop over single images."""
    network, stream = plain_copy(trainer, "a").eval(), batches(trainer, "a")
    pieces = [next(stream) for _ in range(count // 8 + 1)]
    candidates = {key: torch.cat([piece[key] for piece in pieces])[:count] for key in pieces[0]}
    with torch.no_grad():
        outputs = [network(image[None]) for image in candidates["image"]]
    losses = []
    for index, output in enumerate(outputs):
        if kind == "segmentation":
            loss = functional.cross_entropy(output["logits"], candidates["mask"][index, None].long(), ignore_index=255)
        elif kind == "embedding":
            same = candidates["label"] == candidates["label"][index]
            distances = torch.stack(
                [((each["features"] - output["features"]).square().sum() + 1e-5).sqrt() for each in outputs]
            )
            loss = functional.cross_entropy(output["logits"], candidates["label"][index, None])
            loss += functional.softplus(distances[same].max() - distances[~same].min())
        else:
            loss = functional.cross_entropy(output["logits"], candidates["label"][index, None], label_smoothing=0.1)
        losses.append(loss.item())
    return candidates, np.array(losses)


@pytest.mark.parametrize("kind", ["classification", "segmentation", "embedding"])
def test_the_hardest_are_kept_as_they_were_scored_and_statistics_stay(kind):
    unit = 4 if kind == "embedding" else 1
    with trainer_of(recipe({"a": task(kind, mining=constant(3.5), **PLAIN_LOSS.get(kind, {}))})) as trainer:
        before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
        candidates, losses = plain_losses(trainer, kind, 28)
        kept = np.sort(losses.reshape(-1, unit).mean(1).argsort()[-8 // unit :])
        kept = (unit * kept[:, None] + np.arange(unit)).ravel()
        miner = trainer.step.miners["a"]
        batch = trainer.step.transforms["a"](miner.next_batch(0), 0)
        assert torch.equal(batch["image"], candidates["image"][kept])
        figures = {name.removeprefix("train/a/"): value.item() for name, value in miner.metrics.items()}
        assert figures == pytest.approx(
            {"mining_ratio": 3.5, "kept_loss": losses[kept].mean(), "candidate_loss": losses.mean()}, rel=1e-4
        )
        assert not differing(before, trainer.model.state_dict())


def test_an_identity_that_comes_up_again_is_kept_once():
    with trainer_of(recipe({"a": task("embedding", batch=32, mining=constant(6))})) as trainer:
        labels = trainer.step.miners["a"].next_batch(0)["label"].view(8, 4)
    assert (labels == labels[:, :1]).all()
    assert len(set(labels[:, 0].tolist())) == 8


@pytest.mark.parametrize("mining", [GROWING, {"skip_easy": 0.6}], ids=["hardest", "skipping"])
def test_mining_resumes_exactly_and_is_logged(tmp_path, mining):
    tasks = {kind: task(kind, mining=mining) for kind in registry.TASK_TYPES}
    keys = recipe(tasks, steps=14, every={"log": 2, "checkpoint": 7})
    unbroken, history = weights(train(tmp_path, keys)), untimed_rows(tmp_path)
    (tmp_path / "checkpoints/step-00000014/checkpoint.json").unlink()
    assert not differing(weights(raytrain.resume(tmp_path, quiet=True)), unbroken)
    assert untimed_rows(tmp_path) == history
    for kind in tasks:
        assert max(row[f"train/{kind}/mining_ratio"] for row in history) > 1
    if mining is GROWING:
        assert history[-1]["train/classification/mining_ratio"] == 27 / 8
        assert all(row["train/segmentation/kept_loss"] > row["train/segmentation/candidate_loss"] for row in history)


def test_skipping_leaves_the_mean_unbiased():
    values = torch.arange(2000.0) ** 2 / 1e6
    skipper = Skipper(RandomSampler(2000, key=1), 0.75, key=2, device=CPU)
    skipper.last_loss.copy_(values)
    position, plain, weighted = 2000, [], []
    for _ in range(1500):
        offsets, importance = skipper.draw(position, 16)
        drawn = values.numpy()[skipper.sampler.rows(position + offsets)]
        plain.append(drawn.mean())
        weighted.append((drawn * importance).mean())
        position += offsets[-1] + 1
    assert np.mean(weighted) == pytest.approx(values.mean().item(), rel=0.01)
    assert np.mean(plain) > 1.4 * values.mean()
    assert (position - 2000) / (1500 * 16) == pytest.approx(1 / (1 - 0.75 * 3**-0.5), rel=0.02)


@pytest.mark.parametrize("kind", registry.TASK_TYPES)
def test_importance_weighs_each_samples_loss(kind):
    with trainer_of(recipe({"a": task(kind, augment=False)})) as trainer:
        batch, importance = next(batches(trainer, "a")), torch.tensor([0.25, 1.75] * 4)
        loss = backpropagated(trainer, batch | {"importance": importance})
    assert loss.total().item() == pytest.approx((loss.per_sample * importance).mean().item(), rel=1e-5)
    assert loss.total().item() != pytest.approx(loss.per_sample.mean().item(), rel=1e-5)


@pytest.mark.slow
def test_two_workers_keep_what_one_does_and_what_a_plain_loop_does(cluster, tmp_path):
    keys = recipe(
        {
            "a": task("probes:Probe", micro_batch=4, mining=constant(3.4), notes=str(tmp_path / "notes")),
            "b": task("embedding", micro_batch=4, mining=GROWING),
            "c": task("segmentation", micro_batch=4, mining={"skip_easy": 0.6}),
        },
        steps=10,
    )
    (tmp_path / "notes").mkdir()
    shared = train(tmp_path / "two", keys, workers=2)
    first_passes = [json.loads(file.read_text().splitlines()[0]) for file in (tmp_path / "notes").iterdir()]
    with trainer_of(keys) as trainer:
        candidates, losses = plain_losses(trainer, "classification", 27)
    expected = candidates["row"][losses.argsort()[-8:]].tolist()
    assert sorted(row for each in first_passes for row, _ in each) == sorted(expected)
    assert not differing(weights(shared), weights(train(tmp_path / "one", keys)))
    assert rows(shared.folder)[-2]["train/c/mining_ratio"] > 1
