"""Combines the tasks' gradients by one of `balance_methods`. It sees only all-reduced values, so all ranks agree."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from raytrain.checkpoint.stateful import copy_state
from raytrain.distributed.reducer import GradientReducer
from raytrain.encoders.base import Maps
from raytrain.optim.balance_methods import METHODS, TINY, Evidence
from raytrain.plan.seeds import key_of
from raytrain.recipe.schema import JOINT, Recipe

Losses = Mapping[str, Tensor]


class Balancer:
    """As it is, it serves the methods that only weigh losses."""

    def __init__(self, recipe: Recipe, reducer: GradientReducer, device: torch.device) -> None:
        self.spec, self.reducer = recipe.balance, reducer
        self.index = {name: index for index, name in enumerate(recipe.tasks)}
        ones = torch.ones(len(self.index), dtype=torch.float64, device=device)
        self.method = METHODS[self.spec.method](self.spec, ones, key_of(recipe.seed, "balance"))
        self.is_on = self.spec.log_conflicts or self.spec.method != "equal"
        self._losses, self._seen = ones.clone(), ones == 0

    def state_dict(self) -> dict[str, Tensor]:
        return self.method.state | {"losses": self._losses, "seen": self._seen} if self.is_on else {}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        copy_state(self.state_dict(), saved)

    def begin(self, step: int) -> None:
        """Before the step's forward passes."""

    def loss_weight(self, task: str) -> Tensor | float:
        """What multiplies a task's loss before its backward pass."""
        return self.method.weights()[self.index[task]].float() if self.is_on else 1.0

    def branch(self, maps: Maps, tasks: Sequence[str]) -> dict[str, Maps]:
        """The encoder's maps as each head is to get them."""
        return dict.fromkeys(tasks, maps)

    def after_backward(self, tasks: Sequence[str]) -> list[Tensor]:
        """Of one input. What it returns is all-reduced with the gradients."""
        return []

    def combine(
        self, step: int, losses: Losses, has_labels: Mapping[str, Tensor], loss_scale: Tensor
    ) -> dict[str, Tensor]:
        """Make the step's gradient from its tasks' all-reduced ones, and return metrics to log."""
        if not self.is_on:
            return {}
        selected = torch.zeros_like(self._seen)
        for task in losses:
            selected[self.index[task]].fill_(True)
        for task, is_labelled in has_labels.items():
            selected[self.index[task]].copy_(is_labelled)
        products = self._dot_products(list(losses), selected, loss_scale)
        self._evidence = Evidence(step, selected, self._seen | selected, self._latest(losses, selected), products)
        in_encoder = self._apply(list(losses), loss_scale)
        metrics = {f"train/{task}/balance_weight": in_encoder[self.index[task]] for task in losses}
        return metrics | self._conflicts(list(losses), products) if self.spec.log_conflicts else metrics

    def update(self, tasks: Sequence[str], is_finite: Tensor, recompute_losses: Callable[[], Losses]) -> None:
        """Move the method's state, after the optimiser's step."""
        if not self.is_on:
            return
        evidence, state = self._evidence, self.state_dict()
        later = (
            self._latest(recompute_losses(), evidence.selected) if self.method.needs_later_losses else evidence.losses
        )
        observed = {"losses": evidence.losses, "seen": evidence.seen, "products": evidence.products}
        is_kept = is_finite & later.isfinite().all() & evidence.products.isfinite().all()
        for name, value in (self.method.learned(evidence, later) | observed).items():
            if name in state:
                state[name].copy_(torch.where(is_kept, value, state[name]))

    def _dot_products(self, tasks: Sequence[str], selected: Tensor, loss_scale: Tensor) -> Tensor:
        return self._losses.new_zeros(len(self.index), len(self.index))

    def _apply(self, tasks: Sequence[str], loss_scale: Tensor) -> Tensor:
        """Returns what multiplies each task's gradient in the encoder."""
        return self.method.factors(self._evidence)[0]

    def _latest(self, losses: Losses, selected: Tensor) -> Tensor:
        """Every task's latest loss. Rounding to float32 hides the order in which the ranks were summed."""
        given = [losses[name].float() if name in losses else self._losses[index] for name, index in self.index.items()]
        return torch.where(selected, torch.stack([loss.double() for loss in given]), self._losses).clamp(min=TINY)

    def _conflicts(self, tasks: Sequence[str], products: Tensor) -> dict[str, Tensor]:
        norms = products.diag().sqrt()
        cosines = products / torch.outer(norms, norms).clamp(min=TINY)
        metrics = {f"train/{task}/gradient_norm": norms[self.index[task]] for task in tasks}
        for (task, row), (other, column) in itertools.combinations(self.index.items(), 2):
            if task in tasks or other in tasks:
                metrics[f"train/{task}/cosine_with_{other}"] = cosines[row, column]
        return metrics


class ParameterBalancer(Balancer):
    """As published, on each task's gradient in the encoder's parameters. Each task has an encoder pass to itself."""

    def __init__(self, recipe: Recipe, reducer: GradientReducer, device: torch.device) -> None:
        super().__init__(recipe, reducer, device)
        self._encoder_gradient = reducer.flat_gradient("encoder")
        self._task_gradients = self._encoder_gradient.new_zeros(len(self.index), len(self._encoder_gradient))
        """Each task's latest."""
        self._keeps_gradients = recipe.selection.policy != JOINT

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | ({"gradients": self._task_gradients} if self._keeps_gradients else {})

    def loss_weight(self, task: str) -> float:
        return 1.0

    def after_backward(self, tasks: Sequence[str]) -> list[Tensor]:
        (task,) = tasks
        gradient = self._task_gradients[self.index[task]].copy_(self._encoder_gradient)
        self._encoder_gradient.zero_()
        return [gradient]

    def update(self, tasks: Sequence[str], is_finite: Tensor, recompute_losses: Callable[[], Losses]) -> None:
        super().update(tasks, is_finite, recompute_losses)
        for task in tasks if self._keeps_gradients else ():
            self._task_gradients[self.index[task]].masked_fill_(~is_finite, 0)

    def _dot_products(self, tasks: Sequence[str], selected: Tensor, loss_scale: Tensor) -> Tensor:
        for task in tasks:
            self._task_gradients[self.index[task]] /= loss_scale
        products = super()._dot_products(tasks, selected, loss_scale)
        # Pair by pair: a matrix product is slow for so few and so long rows.
        for row, column in itertools.combinations_with_replacement(self.index.values(), 2):
            products[row, column] = products[column, row] = self._task_gradients[row] @ self._task_gradients[column]
        return products

    def _apply(self, tasks: Sequence[str], loss_scale: Tensor) -> Tensor:
        in_encoder, in_heads = self.method.factors(self._evidence)
        scaled_factors = (in_encoder * loss_scale).to(self._encoder_gradient)
        torch.mv(self._task_gradients.T, scaled_factors, out=self._encoder_gradient)
        for task in tasks:
            self.reducer.flat_gradient(f"heads.{task}").mul_(in_heads[self.index[task]])
        return in_encoder


class FeatureMapBalancer(Balancer):
    """On each head's gradient at the encoder's maps, so that one backward pass serves all heads of an input.

    That pass needs the factors before this step's dot products are whole, so they come from the step before.
    """

    def __init__(self, recipe: Recipe, reducer: GradientReducer, device: torch.device) -> None:
        super().__init__(recipe, reducer, device)
        self._products = torch.zeros_like(self._losses).diag()

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | {"products": self._products}

    def begin(self, step: int) -> None:
        factors = self.method.factors(Evidence(step, self._seen, self._seen, self._losses, self._products))
        self._in_encoder, in_heads = (torch.where(self._seen, factor, self.method.weights()) for factor in factors)
        self._in_heads = in_heads.clamp(min=TINY)  # the gradients at the maps are divided by these
        self._by_input = [torch.zeros_like(self._products)]
        """This step's dot products. The last is of the backward pass that is under way."""

    def loss_weight(self, task: str) -> Tensor:
        return self._in_heads[self.index[task]].float()

    def branch(self, maps: Maps, tasks: Sequence[str]) -> dict[str, Maps]:
        branches = {task: Maps([level.view_as(level) for level in maps], maps.size) for task in tasks}
        for depth in range(len(maps)):
            arrived: dict[int, Tensor] = {}
            for task in tasks if maps[depth].requires_grad else ():
                branches[task][depth].register_hook(functools.partial(self._on_gradient, self.index[task], arrived))
        return branches

    def _on_gradient(self, row: int, arrived: dict[int, Tensor], gradient: Tensor) -> Tensor:
        arrived[row] = gradient.float()
        for column, other in arrived.items():
            product = (arrived[row] * other).sum()
            for cell in {(row, column), (column, row)}:
                self._by_input[-1][cell].add_(product)
        return gradient * (self._in_encoder[row] / self._in_heads[row]).to(gradient.dtype)

    def after_backward(self, tasks: Sequence[str]) -> list[Tensor]:
        self._by_input.append(torch.zeros_like(self._products))
        return [self._by_input[-2]]

    def _dot_products(self, tasks: Sequence[str], selected: Tensor, loss_scale: Tensor) -> Tensor:
        scales = self._in_heads * loss_scale
        products = torch.stack(self._by_input).sum(0).float().double() / torch.outer(scales, scales)
        return products + torch.where(selected, 0, self._products.diag()).diag()

    def _apply(self, tasks: Sequence[str], loss_scale: Tensor) -> Tensor:
        return self._in_encoder


def balancer_class(recipe: Recipe) -> type[Balancer]:
    if not (recipe.balance.log_conflicts or METHODS[recipe.balance.method].needs_gradients):
        return Balancer
    return FeatureMapBalancer if recipe.sharing_tasks() else ParameterBalancer
