"""The model as a plain `nn.Module`."""

import copy

import pytest
import torch
from helpers import batches, differing, job_of, recipe, task, train, trainer_of
from torch import nn

import raytrain
from raytrain import InputError
from raytrain.checkpoint.stateful import StateMismatch
from raytrain.encoders.backbone import Backbone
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


def test_a_method_that_belongs_to_a_part_is_not_ignored():
    class Ordered(Classification):
        def order(self, table, key):
            raise AssertionError

    with pytest.raises(InputError, match="Ordered has order, which nothing calls; that is for its Input"):
        Ordered(job_of(recipe()).recipe.tasks["shape"])
