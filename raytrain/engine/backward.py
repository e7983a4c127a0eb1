"""The forward and backward passes over this rank's shard of one input's batch, with gradient accumulation."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from raytrain.data.batch import Batch, select
from raytrain.data.columns import task_view
from raytrain.distributed.context import DistributedContext
from raytrain.engine.cuda_graphs import StepRNG
from raytrain.engine.losses import GlobalLoss
from raytrain.engine.profiler import PhaseTimer
from raytrain.engine.transform import TrainTransform
from raytrain.models.multitask import Branch, MultiTaskModel
from raytrain.plan.sharding import micro_batch_count
from raytrain.tasks.base import Outputs


class ForwardBackward:
    """Lives for one step. Each micro-batch goes through the encoder once, and on through the heads of `tasks`."""

    def __init__(
        self,
        input: str,
        tasks: list[str],
        model: MultiTaskModel,
        dist: DistributedContext,
        rng: StepRNG,
        timer: PhaseTimer,
    ) -> None:
        self.input, self.tasks, self.model, self.dist, self.rng, self.timer = input, tasks, model, dist, rng, timer
        self._global_count = micro_batch_count(model.tasks[tasks[0]].input.spec, dist.world_size)

    def augment(self, batch: Batch, transform: TrainTransform, step: int) -> None:
        count = self._global_count // self.dist.world_size
        with self.timer("augmentation", self.input):
            self.micro_batches = [transform(select(batch, slice(index, None, count)), step) for index in range(count)]

    def run(
        self,
        loss_weights: Mapping[str, Tensor],
        branch: Branch | None = None,
        before_last_backward: Callable[[Sequence[str]], None] | None = None,
    ) -> None:
        """Accumulate this rank's part of the gradient of the weighted global losses."""
        with self.timer("forward", self.input):
            self.losses = self._begin()
            self._batch_stats = {
                stats: torch.zeros_like(stats.running, dtype=torch.float64)
                for stats in self.model.norm_stats_of(self.tasks)
            }
            for index in range(len(self.micro_batches)):
                outputs = self._forward(index, branch)
                for stats, mean in self._batch_stats.items():
                    mean += stats.of_last_batch() / self._global_count
                objectives = self._objectives(self.losses, outputs, index)
                with self.timer("backward", self.input):
                    if before_last_backward and index == len(self.micro_batches) - 1:
                        before_last_backward(self.model.parts_of(self.tasks))
                    weighted = [loss_weights[name] * loss for name, loss in objectives.items() if loss.requires_grad]
                    if weighted:
                        torch.autograd.backward(weighted)

    @torch.no_grad()
    def run_forward(self) -> dict[str, GlobalLoss]:
        """The losses of the same micro-batches under the present weights."""
        losses = self._begin()
        for index in range(len(self.micro_batches)):
            self._objectives(losses, self._forward(index), index)
        return losses

    def local_sums(self) -> list[Tensor]:
        """The small tensors that become the global batch's losses and statistics once they are all-reduced."""
        of_losses = [tensor for loss in self.losses.values() for tensor in loss.local_sums()]
        return [*of_losses, *self._batch_stats.values()]

    def update_norm_stats(self, is_finite: Tensor) -> None:
        losses = self.losses.items()
        gates = {
            self.model.head_norm_stats(name): loss.has_labels for name, loss in losses if loss.has_labels is not None
        }
        for stats, mean in self._batch_stats.items():
            stats.update(mean, is_finite & gates[stats] if stats in gates else is_finite)

    def _begin(self) -> dict[str, GlobalLoss]:
        self.model.train().use_norm_stats(self.tasks)
        views = {name: [task_view(batch, name) for batch in self.micro_batches] for name in self.tasks}
        return {name: GlobalLoss(self.model.tasks[name], views[name], self.dist) for name in self.tasks}

    def _forward(self, index: int, branch: Branch | None = None) -> dict[str, Outputs]:
        self.rng.seed_forward(self.input, self.dist.rank + index * self.dist.world_size)
        outputs: dict[str, Outputs] = self.model(self.micro_batches[index], self.tasks, branch)
        return outputs

    def _objectives(self, losses: Mapping[str, GlobalLoss], outputs: Mapping[str, Outputs], index: int) -> Batch:
        comparing = [name for name in self.tasks if self.model.tasks[name].gathered]
        if index == 0 and comparing:
            # Later micro-batches run here without autograd and again in their turn, so memory stays that of one.
            with torch.no_grad():
                all_outputs = [outputs, *map(self._forward, range(1, len(self.micro_batches)))]
            for name in comparing:
                losses[name].add_batch_terms([by_task[name] for by_task in all_outputs])
        return {name: loss.add_micro_batch(outputs[name], index) for name, loss in losses.items()}
