"""One update of the model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raytrain.data.device import Batch
from raytrain.engine.averaging import Average
from raytrain.engine.balancing import Balancer, holds_gradients_apart
from raytrain.engine.exchange import Exchange
from raytrain.engine.gradients import Backpropagation, Shares
from raytrain.engine.inputs import Inputs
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
from raytrain.recipe.schema import JOINT


class Step:
    def __init__(self, job: Job, model: Model, team: Team, streams: Mapping[str, Stream], meters: Meters) -> None:
        recipe = job.recipe
        self.recipe, self.model, self.team, self.meters = recipe, model, team, meters
        self.selection = Selection(recipe)
        self.inputs = {name: Inputs(task, model) for name, task in job.tasks.items()}
        self.miners = {
            name: Miner(name, task, streams[name], model, self.inputs[name], recipe.seed, job.steps)
            for name, task in job.tasks.items()
        }
        self.backpropagate = {
            name: Backpropagation(name, task, model, team, recipe.seed) for name, task in job.tasks.items()
        }
        self.exchange = Exchange(model, team, is_exact(recipe, team.device), holds_gradients_apart(recipe))
        self.balancer = Balancer(recipe, self.exchange)
        self.optimizer = Optimizer(recipe, model, job.steps)
        self.average = Average(model, job.tasks, recipe.ema)

    def __call__(self, step: int) -> list[str]:
        """Make the update that follows `step` finished ones, and return its tasks. Nothing here waits for a GPU."""
        tasks = self.selection.at(step)
        objective, parts = self.selection.objective(tasks), self.model.parts_of(tasks)
        weights = {name: self._weight(name, objective, step) for name in tasks}
        self.exchange.clear(parts)

        groups, shares, apart = {}, {}, []
        for name in tasks:
            batch = self.miners[name].next_batch(step)
            groups[name] = [self.inputs[name].augmented(each, step) for each in self.backpropagate[name].split(batch)]
            factor = weights[name] * self.balancer.weight(name) * self.optimizer.loss_scale
            shares[name] = self.backpropagate[name](groups[name], step, factor)
            apart += self.balancer.set_aside(name)

        figures = [tensor for each in shares.values() for tensor in each.tensors()]
        self.exchange.add_up(parts, figures, apart)
        losses = {name: weights[name] * shares[name].total() for name in tasks}
        balance = self.balancer.combine(step, losses, self.optimizer.loss_scale)

        verdict = self.optimizer.update(objective, step, self.exchange.gradients(parts), figures)
        self.balancer.learn(losses, verdict.accepted, lambda: self._losses_again(groups, weights, step))
        for name in tasks:
            for (statistics, owner), seen in zip(self.model.statistics_of(name), shares[name].statistics, strict=True):
                statistics.update(owner, seen, verdict.accepted)
            self.miners[name].remember(shares[name].by_slot, verdict.accepted)
        self.average.update(tasks, step)

        self._measure(shares, balance | verdict.figures, verdict.accepted)
        return tasks

    def _weight(self, task: str, objective: str, step: int) -> float:
        in_joint = self.recipe.selection.joint_weights.get(task, 1.0) if objective == JOINT else 1.0
        return in_joint * value_at(self.recipe.tasks[task].weight, step)

    @torch.no_grad()
    def _losses_again(
        self, groups: Mapping[str, list[Batch]], weights: Mapping[str, float], step: int
    ) -> dict[str, Tensor]:
        losses = {name: weights[name] * self.backpropagate[name](groups[name], step, 0.0).total() for name in groups}
        self.team.add_up(list(losses.values()))
        return losses

    def _measure(self, shares: Mapping[str, Shares], figures: dict[str, Tensor], accepted: Tensor) -> None:
        totals = {name: each.total() for name, each in shares.items()}
        for name, each in shares.items():
            terms = {f"{term}_loss": loss for term, loss in each.losses.items()} if len(each.losses) > 1 else {}
            own = {"loss": totals[name], **terms, **each.readings, **self.miners[name].figures}
            figures |= {f"train/{name}/{key}": value for key, value in own.items()}
        self.meters.add(figures, accepted)
        self.meters.count_skips(totals, accepted)
