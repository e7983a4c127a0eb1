"""One update of the model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raytrain.data.augment import Augmenter
from raytrain.engine.averaging import Average
from raytrain.engine.exchange import Exchange
from raytrain.engine.gradients import Backpropagation, Shares
from raytrain.engine.job import Job
from raytrain.engine.machine import is_exact
from raytrain.engine.meters import Meters
from raytrain.engine.mining import Miner
from raytrain.engine.model import Model
from raytrain.engine.optimizer import Optimizer
from raytrain.engine.streams import Stream
from raytrain.engine.team import Team
from raytrain.plan.schedules import value_at
from raytrain.plan.selection import Selection


class Step:
    def __init__(self, job: Job, model: Model, team: Team, streams: Mapping[str, Stream], meters: Meters) -> None:
        recipe, encoder = job.recipe, model.encoder
        self.recipe, self.model, self.meters = recipe, model, meters
        self.selection = Selection(recipe)
        self.augment = {
            name: Augmenter(task.spec.augment, task.geometry, encoder.mean, encoder.std, team.device)
            for name, task in job.tasks.items()
        }
        self.miners = {
            name: Miner(name, task, streams[name], model, self.augment[name], recipe.seed, job.steps)
            for name, task in job.tasks.items()
        }
        self.backpropagate = {
            name: Backpropagation(name, task, model, team, recipe.seed) for name, task in job.tasks.items()
        }
        self.exchange = Exchange(model, team, is_exact(recipe, team.device))
        self.optimizer = Optimizer(recipe, model, job.steps)
        self.average = Average(model, job.tasks, recipe.ema)

    def __call__(self, step: int) -> list[str]:
        """Make the update that follows `step` finished ones, and return its tasks. Nothing here waits for a GPU."""
        tasks = self.selection.at(step)
        parts = self.model.parts_of(tasks)
        self.exchange.clear(parts)

        shares = {}
        for name in tasks:
            batch = self.miners[name].next_batch(step)
            groups = [self.augment[name](group) for group in self.backpropagate[name].split(batch)]
            factor = value_at(self.recipe.tasks[name].weight, step) * self.optimizer.loss_scale
            shares[name] = self.backpropagate[name](groups, step, factor)

        figures = [tensor for each in shares.values() for tensor in each.tensors()]
        gradients = self.exchange.add_up(parts, figures)

        accepted, norm = self.optimizer.update(step, gradients, figures)
        for name in tasks:
            for (statistics, owner), seen in zip(self.model.statistics_of(name), shares[name].statistics, strict=True):
                statistics.update(owner, seen, accepted)
            self.miners[name].remember(shares[name].by_slot, accepted)
        self.average.update(tasks, step)

        self._measure(shares, accepted, norm)
        return tasks

    def _measure(self, shares: Mapping[str, Shares], accepted: Tensor, norm: Tensor) -> None:
        totals = {name: torch.stack(list(each.losses.values())).sum() for name, each in shares.items()}
        figures = {f"train/{name}/loss": total for name, total in totals.items()}
        for name, each in shares.items():
            figures |= {f"train/{name}/{key}": value for key, value in self.miners[name].figures.items()}
            if len(each.losses) > 1:
                figures |= {f"train/{name}/{term}_loss": loss for term, loss in each.losses.items()}
        self.meters.add(figures | {"train/gradient_norm": norm}, accepted)
        self.meters.count_skips(totals, accepted)
