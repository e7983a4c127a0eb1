"""One training step: select tasks, take a batch per input, augment, forward, backward, all-reduce, balance, update."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from raytrain.checkpoint.stateful import Stateful, joint_state_dict, load_joint_state_dict
from raytrain.data.batch import Batch
from raytrain.devices import is_exact
from raytrain.distributed.context import DistributedContext
from raytrain.distributed.reducer import BucketedAllReduce, GradientReducer
from raytrain.engine.backward import ForwardBackward
from raytrain.engine.cuda_graphs import Batches, CudaGraphRunner, StepRNG
from raytrain.engine.job import Job
from raytrain.engine.losses import GlobalLoss, is_graph_safe
from raytrain.engine.meters import Meters
from raytrain.engine.mining import Miner
from raytrain.engine.profiler import PhaseTimer
from raytrain.engine.streams import SampleStream
from raytrain.engine.transform import TrainTransform
from raytrain.models.multitask import MultiTaskModel
from raytrain.optim.balancer import ParameterBalancer, balancer_class
from raytrain.optim.ema import ModelEMA
from raytrain.optim.optimizer import Optimizer
from raytrain.plan.schedules import value_at
from raytrain.plan.selection import Selection
from raytrain.recipe.schema import JOINT

_IS_FINITE, _HAS_LABELS = "is finite", "has labels: "


class TrainStep:
    def __init__(
        self, job: Job, model: MultiTaskModel, dist: DistributedContext, streams: Mapping[str, SampleStream]
    ) -> None:
        recipe, device = job.recipe, dist.device
        self.job, self.model, self.dist = job, model, dist
        self.selection = Selection(recipe)
        self.rng = StepRNG(device, recipe.seed)
        self.timer = PhaseTimer(device, recipe.profile)
        self.meters = Meters(device)
        self.transforms = {name: TrainTransform(job, name, model) for name in streams}
        self.miners = {name: Miner(job, streams[name], self.transforms[name], model, self.timer) for name in streams}
        by_task = balancer_class(recipe) is ParameterBalancer
        self.reducer: GradientReducer = BucketedAllReduce(model, dist, is_exact(recipe, device), by_task)
        self.balancer = balancer_class(recipe)(recipe, self.reducer, device)
        self.optimizer = Optimizer(recipe, model, job.steps, job.partly_labelled)
        self.ema = ModelEMA(model, recipe.ema)
        self.task_weights = {name: torch.ones((), dtype=torch.float64, device=device) for name in job.tasks}
        has_graphs = device.type == "cuda" and recipe.gpu.graphs and not recipe.profile
        self.graphs = CudaGraphRunner(self.rng, dist) if has_graphs and self.balancer.method.is_graph_safe else None

    def __call__(self, step: int) -> list[str]:
        """Make the update that follows `step` finished ones, and return its tasks. Nothing here is a host sync."""
        tasks = self.selection.at(step)
        tasks_by_input = self._by_input(tasks)
        batches = {name: self.miners[name].next_batch(step) for name in tasks_by_input}
        constants = self._set_hyperparameters(step, tasks)

        update = functools.partial(self._update, step, tasks)
        if self.graphs and all(is_graph_safe(self.model.tasks[name]) for name in tasks):
            outcome = self.graphs(constants, functools.partial(update, overlap=False), batches)
        else:
            outcome = update(batches, overlap=True)

        with self.timer("update"):
            for name, heads in tasks_by_input.items():
                self.miners[name].record_losses({head: outcome[head] for head in heads}, step, outcome[_IS_FINITE])
                self.meters.add(self.miners[name].metrics, outcome[_IS_FINITE])
            self.ema.update(
                tasks, step, {name: outcome[_HAS_LABELS + name] for name in tasks if _HAS_LABELS + name in outcome}
            )
        return tasks

    def _update(self, step: int, tasks: list[str], batches: Batches, overlap: bool) -> Batch:
        """The device's part, which a CUDA graph can stand for. Returns each task's loss per sample, and flags."""
        parts, passes = self.model.parts_of(tasks), self._encoder_passes(tasks)
        with self.timer("update"):
            self.reducer.zero_grad(parts)
            self.balancer.begin(step)

        task_gradients = []
        for encoder_pass in passes:
            encoder_pass.augment(batches[encoder_pass.input], self.transforms[encoder_pass.input], step)
            loss_weights = {name: self._loss_weight(name) for name in encoder_pass.tasks}
            overlapping = self.reducer.overlap_with_backward if overlap and encoder_pass is passes[-1] else None
            encoder_pass.run(loss_weights, self.balancer.branch, overlapping)
            task_gradients += self.balancer.after_backward(encoder_pass.tasks)

        with self.timer("exchange"):
            self.reducer.end_overlap()
            sums = [tensor for encoder_pass in passes for tensor in encoder_pass.local_sums()]
            self.reducer.all_reduce(sums, task_gradients)

        with self.timer("update"):
            losses = {name: loss for encoder_pass in passes for name, loss in encoder_pass.losses.items()}
            totals = self._totals(losses)
            has_labels = {name: loss.has_labels for name, loss in losses.items() if loss.has_labels is not None}
            balance_metrics = self.balancer.combine(step, totals, has_labels, self.optimizer.loss_scale)
            is_finite, optimizer_metrics = self.optimizer.step(self.reducer.gradients(parts), sums, has_labels)
            self.balancer.update(tasks, is_finite, lambda: self._recompute_losses(passes))
            for encoder_pass in passes:
                encoder_pass.update_norm_stats(is_finite)
            self.meters.add_step(balance_metrics | optimizer_metrics, losses, is_finite)
        flags = {_HAS_LABELS + name: flag for name, flag in has_labels.items()} | {_IS_FINITE: is_finite}
        return {name: loss.per_sample for name, loss in losses.items()} | flags

    def _set_hyperparameters(self, step: int, tasks: list[str]) -> tuple[object, ...]:
        """Learning rates and task weights go into tensors. Returns the rest, which a CUDA graph holds as constants."""
        recipe, objective = self.job.recipe, self.selection.objective(tasks)
        self.rng.set_step(step)
        weight_decay = self.optimizer.set_step(objective, step)
        for name in tasks:
            joint_weight = recipe.selection.joint_weights.get(name, 1.0) if objective == JOINT else 1.0
            self.task_weights[name].fill_(joint_weight * value_at(recipe.tasks[name].weight, step))
        return weight_decay, *tasks, *(self.transforms[name].settings_at(step) for name in self._by_input(tasks))

    def _by_input(self, tasks: list[str]) -> dict[str, list[str]]:
        selected = {name: [head for head in self.transforms[name].tasks if head in tasks] for name in self.transforms}
        return {name: heads for name, heads in selected.items() if heads}

    def _encoder_passes(self, tasks: list[str]) -> list[ForwardBackward]:
        inputs = self._by_input(tasks).items()
        return [ForwardBackward(name, heads, self.model, self.dist, self.rng, self.timer) for name, heads in inputs]

    def _loss_weight(self, task: str) -> Tensor:
        return self.task_weights[task].float() * self.balancer.loss_weight(task) * self.optimizer.loss_scale

    def _totals(self, losses: Mapping[str, GlobalLoss]) -> dict[str, Tensor]:
        """As the balancer takes them."""
        if self.balancer.method.sees_weighted_losses:
            return {name: self.task_weights[name] * loss.total() for name, loss in losses.items()}
        return {name: loss.total().abs() for name, loss in losses.items()}

    def _recompute_losses(self, passes: Sequence[ForwardBackward]) -> dict[str, Tensor]:
        losses = {name: loss for encoder_pass in passes for name, loss in encoder_pass.run_forward().items()}
        totals = self._totals(losses)
        self.dist.all_reduce(list(totals.values()))
        return totals

    def state_dict(self) -> dict[str, Tensor]:
        """What a resume needs beside the delivered weights, which are the EMA's."""
        return joint_state_dict(self._stateful_parts())

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        load_joint_state_dict(self._stateful_parts(), saved)

    def _stateful_parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {"optimizer": self.optimizer, "balance": self.balancer}
        parts |= {f"mining.{name}": miner.skipper for name, miner in self.miners.items() if miner.skipper}
        return parts | {"live": self.model} if self.ema.decay else parts
