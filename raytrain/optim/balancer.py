"""Combines the tasks' gradients by one of `balance_methods`. It sees only all-reduced values, so all ranks agree."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from raytrain.checkpoint.stateful import copy_state
from raytrain.distributed.reducer import GradientReducer
from raytrain.optim.balance_methods import METHODS, TINY, Evidence
from raytrain.plan.seeds import key_of
from raytrain.recipe.schema import JOINT, Recipe

Losses = Mapping[str, Tensor]


def needs_task_gradients(recipe: Recipe) -> bool:
    """Whether each task's gradient in the encoder must be known apart from the others'."""
    return recipe.balance.log_conflicts or METHODS[recipe.balance.method].needs_gradients


class Balancer:
    def __init__(self, recipe: Recipe, reducer: GradientReducer, device: torch.device) -> None:
        self.spec, self.reducer = recipe.balance, reducer
        self.index = {name: index for index, name in enumerate(recipe.tasks)}
        ones = torch.ones(len(self.index), dtype=torch.float64, device=device)
        self.method = METHODS[self.spec.method](self.spec, ones, key_of(recipe.seed, "balance"))
        self.separates_tasks = needs_task_gradients(recipe)
        self.is_on = self.separates_tasks or self.spec.method != "equal"
        self._losses, self._seen = ones.clone(), ones == 0
        self._encoder_gradient = reducer.flat_gradient("encoder") if self.separates_tasks else ones[:0]
        self._task_gradients = self._encoder_gradient.new_zeros(len(ones), len(self._encoder_gradient))
        """Each task's latest gradient in the encoder."""
        self._keeps_gradients = self.separates_tasks and recipe.selection.policy != JOINT

    def state_dict(self) -> dict[str, Tensor]:
        state = self.method.state | {"losses": self._losses, "seen": self._seen} if self.is_on else {}
        return state | {"gradients": self._task_gradients} if self._keeps_gradients else state

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        copy_state(self.state_dict(), saved)

    def loss_weight(self, task: str) -> Tensor | float:
        """What multiplies a task's loss before its backward pass."""
        return self.method.weights()[self.index[task]].float() if self.is_on and not self.separates_tasks else 1.0

    def take_encoder_gradient(self, tasks: Sequence[str]) -> list[Tensor]:
        """Call it after each backward pass. What it returns is all-reduced in place of the encoder's gradient."""
        if not self.separates_tasks:
            return []
        (task,) = tasks
        gradient = self._task_gradients[self.index[task]].copy_(self._encoder_gradient)
        self._encoder_gradient.zero_()
        return [gradient]

    def combine(self, step: int, losses: Losses, loss_scale: Tensor) -> dict[str, Tensor]:
        """Make the step's gradient from its tasks' all-reduced ones, and return metrics to log."""
        if not self.is_on:
            return {}
        selected = torch.zeros_like(self._seen)
        for task in losses:
            selected[self.index[task]].fill_(True)
            self._task_gradients[self.index[task]] /= loss_scale
        products = self._dot_products()
        self._evidence = Evidence(step, selected, self._seen | selected, self._latest_losses(losses), products)
        in_encoder, in_heads = self.method.factors(self._evidence)
        if self.separates_tasks:
            scaled_factors = (in_encoder * loss_scale).to(self._encoder_gradient)
            torch.mv(self._task_gradients.T, scaled_factors, out=self._encoder_gradient)
            for task in losses:
                self.reducer.flat_gradient(f"heads.{task}").mul_(in_heads[self.index[task]])
        metrics = {f"train/{task}/balance_weight": in_encoder[self.index[task]] for task in losses}
        return metrics | self._conflicts(list(losses), products) if self.spec.log_conflicts else metrics

    def update(self, losses: Losses, is_finite: Tensor, recompute_losses: Callable[[], Losses]) -> None:
        """Move the method's state, after the optimiser's step."""
        if not self.is_on:
            return
        evidence, state = self._evidence, self.state_dict()
        later_losses = self._latest_losses(recompute_losses()) if self.method.needs_later_losses else evidence.losses
        new_state = self.method.learned(evidence, later_losses) | {"losses": evidence.losses, "seen": evidence.seen}
        is_kept = is_finite & later_losses.isfinite().all()
        for name, value in new_state.items():
            state[name].copy_(torch.where(is_kept, value, state[name]))
        if self._keeps_gradients:
            for task in losses:
                self._task_gradients[self.index[task]].masked_fill_(~is_finite, 0)

    def _dot_products(self) -> Tensor:
        products = self._losses.new_zeros(len(self.index), len(self.index))
        if self.separates_tasks:  # pair by pair: a matrix product is slow for so few and so long rows
            for row, column in itertools.combinations_with_replacement(self.index.values(), 2):
                products[row, column] = products[column, row] = self._task_gradients[row] @ self._task_gradients[column]
        return products

    def _latest_losses(self, losses: Losses) -> Tensor:
        """Of every task. Rounding to float32 hides the order in which the ranks were summed."""
        latest = [losses[name].float() if name in losses else self._losses[index] for name, index in self.index.items()]
        return torch.stack([loss.double() for loss in latest]).clamp(min=TINY)

    def _conflicts(self, tasks: Sequence[str], products: Tensor) -> dict[str, Tensor]:
        norms = products.diag().sqrt()
        cosines = products / torch.outer(norms, norms).clamp(min=TINY)
        metrics = {f"train/{task}/gradient_norm": norms[self.index[task]] for task in tasks}
        for (task, row), (other, column) in itertools.combinations(self.index.items(), 2):
            if task in tasks or other in tasks:
                metrics[f"train/{task}/cosine_with_{other}"] = cosines[row, column]
        return metrics
