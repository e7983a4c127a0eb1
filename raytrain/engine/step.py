"""One update of the model."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from raytrain.data.batch import Batch
from raytrain.devices import is_exact
from raytrain.distributed.context import DistributedContext
from raytrain.distributed.reducer import GradientReducer
from raytrain.engine.backward import Backpropagation, Shares
from raytrain.engine.cuda_graphs import Batches, CudaGraphRunner, StepRNG
from raytrain.engine.job import Job
from raytrain.engine.meters import Meters
from raytrain.engine.mining import Miner
from raytrain.engine.profiler import PhaseTimer
from raytrain.engine.streams import Stream
from raytrain.inputs.preprocessing import Inputs
from raytrain.models.multitask import Model
from raytrain.optim.balancer import Balancer, holds_gradients_apart
from raytrain.optim.ema import ModelEMA
from raytrain.optim.optimizer import Optimizer
from raytrain.plan.schedules import value_at
from raytrain.plan.selection import Selection
from raytrain.recipe.schema import JOINT

_ACCEPTED = "was accepted"


class Step:
    def __init__(
        self, job: Job, model: Model, dist: DistributedContext, streams: Mapping[str, Stream], meters: Meters
    ) -> None:
        recipe = job.recipe
        self.recipe, self.model, self.dist, self.meters = recipe, model, dist, meters
        self.selection, self.chance = Selection(recipe), StepRNG(dist.device, recipe.seed)
        self.clock = PhaseTimer(dist.device, recipe.profile)
        self.exchange = GradientReducer(model, dist, is_exact(recipe, dist.device), holds_gradients_apart(recipe))
        self.inputs = {name: Inputs(task, model) for name, task in job.tasks.items()}
        self.miners = {
            name: Miner(name, streams[name], model, self.inputs[name], self.clock, recipe.seed, job.steps)
            for name in job.tasks
        }
        self.backpropagate = {name: Backpropagation(name, model, dist, self.chance, self.clock) for name in job.tasks}
        self.balancer = Balancer(recipe, self.exchange)
        self.optimizer = Optimizer(recipe, model, job.steps)
        self.average = ModelEMA(model, job.tasks, recipe.ema)
        self.weights = {name: torch.ones((), dtype=torch.float64, device=dist.device) for name in job.tasks}
        has_graphs = dist.device.type == "cuda" and recipe.gpu.graphs and not recipe.profile
        self.replayer = CudaGraphRunner(self.chance, dist) if has_graphs and self.balancer.method.replayable else None

    def __call__(self, step: int) -> list[str]:
        """Make the update that follows `step` finished ones, and return its tasks. Nothing here waits for a GPU."""
        tasks = self.selection.at(step)
        objective = self.selection.objective(tasks)
        batches = {name: self.miners[name].next_batch(step) for name in tasks}

        self.chance.begin(step)
        decay = self.optimizer.begin(objective, step)
        for name in tasks:
            in_joint = self.recipe.selection.joint_weights.get(name, 1.0) if objective == JOINT else 1.0
            self.weights[name].fill_(in_joint * value_at(self.recipe.tasks[name].weight, step))

        if self.replayer and all(self.model.tasks[name].is_replayable() for name in tasks):
            resolutions = [value_at(self.recipe.tasks[name].resolution, step) for name in tasks]
            outcome = self.replayer((decay, *resolutions), functools.partial(self._update, step, False), batches)
        else:
            outcome = self._update(step, True, batches)

        with self.clock("update"):
            for name in tasks:
                self.miners[name].remember(outcome[name], outcome[_ACCEPTED])
                self.meters.add(_of_task(name, self.miners[name].figures), outcome[_ACCEPTED])
            self.average.update(tasks, step)
        return tasks

    def _update(self, step: int, overlaps: bool, batches: Batches) -> Batch:
        """The device's part. It returns each task's losses by slot, and whether the step was accepted.

        With `overlaps` the all-reduce begins during the backward pass, which a CUDA graph cannot be cut in.
        """
        tasks = list(batches)
        parts = self.model.parts_of(tasks)
        with self.clock("update"):
            self.exchange.clear(parts)

        groups, shares, apart = {}, {}, []
        for name, batch in batches.items():
            with self.clock("augmentation", name):
                pieces = self.backpropagate[name].split(batch)
                groups[name] = [self.inputs[name].augmented(each, step) for each in pieces]
            factor = self.weights[name].float() * self.balancer.weight(name) * self.optimizer.loss_scale
            before_last = self.exchange.send_as_ready if overlaps and name == tasks[-1] else None
            shares[name] = self.backpropagate[name](groups[name], factor, before_last)
            apart += self.balancer.set_aside(name)

        with self.clock("exchange"):
            self.exchange.send_rest()
            for name in tasks:
                self.backpropagate[name].align(shares[name])
            figures = [tensor for each in shares.values() for tensor in each.tensors()]
            self.exchange.all_reduce(figures, apart)

        with self.clock("update"):
            losses = {name: self.weights[name] * shares[name].total() for name in tasks}
            balance = self.balancer.combine(step, losses, self.optimizer.loss_scale)
            verdict = self.optimizer.update(self.exchange.gradients(parts), figures)
            self.balancer.learn(losses, verdict.accepted, lambda: self._losses_again(groups))
            for name, own in shares.items():
                for (statistics, owner), seen in zip(self.model.statistics_of(name), own.statistics, strict=True):
                    statistics.update(owner, seen, verdict.accepted)
            self._measure(shares, balance | verdict.figures, verdict.accepted)
        return {name: each.by_slot for name, each in shares.items()} | {_ACCEPTED: verdict.accepted}

    @torch.no_grad()
    def _losses_again(self, groups: Mapping[str, list[Batch]]) -> dict[str, Tensor]:
        losses = {name: self.weights[name] * self.backpropagate[name](own, 0.0).total() for name, own in groups.items()}
        self.dist.all_reduce(list(losses.values()))
        return losses

    def _measure(self, shares: Mapping[str, Shares], figures: dict[str, Tensor], accepted: Tensor) -> None:
        totals = {name: each.total() for name, each in shares.items()}
        for name, each in shares.items():
            terms = {f"{term}_loss": loss for term, loss in each.losses.items()} if len(each.losses) > 1 else {}
            figures |= _of_task(name, {"loss": totals[name], **terms, **each.readings})
        self.meters.add(figures, accepted)
        self.meters.count_skips(totals, accepted)


def _of_task(task: str, figures: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"train/{task}/{name}": value for name, value in figures.items()}
