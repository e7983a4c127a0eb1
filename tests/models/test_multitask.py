"""The model as a plain `nn.Module`, and heads that share an input."""

import contextlib
import copy

import pytest
import torch
from helpers import batches, differing, job_of, plain_copy, recipe, task, train, trainable, trainer_of
from torch import nn
from torch.nn import functional

import raytrain
from raytrain import InputError
from raytrain.checkpoint.stateful import StateMismatch
from raytrain.data.prefetcher import read_here
from raytrain.devices import CPU
from raytrain.distributed.context import DistributedContext
from raytrain.encoders.backbone import Backbone
from raytrain.engine.trainer import Trainer
from raytrain.models.multitask import MultiTaskModel
from raytrain.tasks.classification.task import Classification

PAIR = {"a": task("classification"), "b": task("segmentation")}


class Positioned(Backbone):
    def __init__(self):
        super().__init__()
        self.conv, self.position = nn.Conv2d(3, 4, 8, 8), nn.Parameter(torch.ones(1, 4, 6, 6))
        self.same_conv = self.conv

    def forward(self, images):
        return [self.conv(images) + 0 * self.position]

    def no_weight_decay(self):
        return {"position"}


def test_a_copy_is_independent_and_takes_the_state_of_a_trained_model():
    with trainer_of(recipe(PAIR)) as trainer:
        model, batch = trainer.model, next(batches(trainer, "b"))
        untrained = copy.deepcopy(model)
        trainer.step(0)
    assert "statistics.b.bn1.running_mean" in differing(untrained.state_dict(), model.state_dict())
    assert dict(model.named_parameters()).keys() < model.state_dict().keys()
    untrained.load_state_dict(model.state_dict())
    outputs = [version.eval().use_norm_stats(["b"])(batch, ["b"])["b"] for version in (untrained, model)]
    assert not differing(*outputs)


def test_a_state_that_does_not_fit_changes_nothing():
    job = job_of(recipe(PAIR))
    model = MultiTaskModel(job.recipe, job.tasks)
    saved = {name: tensor + 1 for name, tensor in job.initial_weights.items() if name != "heads.a.linear.bias"}
    with pytest.raises(StateMismatch) as caught:
        model.load_state_dict(saved)
    assert caught.value.names == ["heads.a.linear.bias"]
    assert not differing(model.state_dict(), job.initial_weights)


def test_tasks_may_have_the_names_of_a_modules_attributes(tmp_path):
    tasks = {name: task("classification", statistics="all") for name in ("type", "training", "2-d")}
    train(tmp_path / "run", recipe(tasks, freeze="heads.type.norm"))
    exported = raytrain.export(tmp_path / "run", out=tmp_path / "model.pt2", quiet=True)
    assert list(exported.outputs) == [f"{name}_probabilities" for name in tasks]


def test_an_encoder_exempts_parameters_from_weight_decay_and_its_tied_weights_have_one_average():
    keys = recipe(encoder=f"{__name__}:Positioned", ema=0.9, optimizer={"lr": 0.1, "weight_decay": 0.5})
    with trainer_of(keys) as trainer:
        for step in range(3):
            trainer.step(step)
        live, averaged = trainer.model.state_dict(), trainer.step.ema.state_dict()
    assert (live["encoder.position"] == 1).all()
    assert torch.equal(averaged["encoder.same_conv.weight"], averaged["encoder.conv.weight"])
    assert not torch.equal(averaged["encoder.conv.weight"], live["encoder.conv.weight"])


@pytest.mark.parametrize(("balance", "passes"), [("equal", 1), ({"log_conflicts": True}, 2)])
def test_heads_of_one_input_share_the_encoders_pass_and_give_the_gradient_of_their_sum(balance, passes):
    tasks = {"a": task("classification", label_smoothing=0), "b": task("classification", label_smoothing=0, weight=3)}
    job = job_of(recipe(tasks, optimizer="sgd", balance=balance))
    job.tasks["b"].input = job.tasks["a"].input
    with contextlib.closing(Trainer(job, DistributedContext(CPU), read_here, None)) as trainer:
        (encoder, head_a), (_, head_b) = plain_copy(trainer, "a"), plain_copy(trainer, "b")
        batch, calls = next(batches(trainer, "a")), []
        trainer.model.encoder.register_forward_hook(lambda *_: calls.append(1))
        trainer.step(0)
    assert (len(calls), list(trainer.streams)) == (passes, ["a"])
    maps = encoder(batch["image"])
    loss_a, loss_b = (functional.cross_entropy(head(maps)["logits"], batch["label"]) for head in (head_a, head_b))
    expected = torch.autograd.grad(loss_a + 3 * loss_b, list(nn.ModuleList([encoder, head_a, head_b]).parameters()))
    found = tuple(parameter.grad for parameter in trainable(trainer.model))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-3)


def test_a_method_that_belongs_to_a_part_is_not_ignored():
    class Ordered(Classification):
        def order(self, table, key):
            raise AssertionError

    with pytest.raises(InputError, match="Ordered has order, which nothing calls; that is for its Input"):
        Ordered(job_of(recipe()).recipe.tasks["shape"])
