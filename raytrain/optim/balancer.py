"""Combines the tasks' gradients by a method of `balancers`. It sees only global figures, so every worker agrees."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from raytrain.distributed.reducer import GradientReducer
from raytrain.optim.balance_methods import METHODS, TINY, Evidence
from raytrain.plan.seeds import key_of
from raytrain.recipe.schema import JOINT, Recipe

Losses = Mapping[str, Tensor]


def holds_gradients_apart(recipe: Recipe) -> bool:
    return recipe.balance.log_conflicts or METHODS[recipe.balance.method].needs_gradients


class Balancer:
    def __init__(self, recipe: Recipe, exchange: GradientReducer) -> None:
        self.spec, self.exchange = recipe.balance, exchange
        self.index = {name: index for index, name in enumerate(recipe.tasks)}
        ones = torch.ones(len(self.index), dtype=torch.float64, device=exchange.dist.device)
        self.method = METHODS[self.spec.method](self.spec, ones, key_of(recipe.seed, "balance"))
        self.is_apart = holds_gradients_apart(recipe)
        self.is_on = self.is_apart or self.spec.method != "equal"
        self._losses, self._seen = ones.clone(), ones == 0
        self._encoder = exchange.buffers["encoder"] if self.is_apart else ones[:0]
        self._gradients = self._encoder.new_zeros(len(ones), len(self._encoder))
        """Each task's latest gradient in the encoder."""
        self._outlives_step = self.is_apart and recipe.selection.policy != JOINT

    def state(self) -> dict[str, Tensor]:
        state = self.method.state | {"losses": self._losses, "seen": self._seen} if self.is_on else {}
        return state | {"gradients": self._gradients} if self._outlives_step else state

    def weight(self, task: str) -> Tensor | float:
        """What multiplies a task's loss before its backward pass."""
        return self.method.weights()[self.index[task]].float() if self.is_on and not self.is_apart else 1.0

    def set_aside(self, task: str) -> list[Tensor]:
        """Call it after a task's backward pass. What it returns is exchanged in place of the encoder's gradient."""
        if not self.is_apart:
            return []
        own = self._gradients[self.index[task]].copy_(self._encoder)
        self._encoder.zero_()
        return [own]

    def combine(self, step: int, losses: Losses, loss_scale: Tensor) -> dict[str, Tensor]:
        """Make the step's gradient from its tasks' global ones, and return figures to log."""
        if not self.is_on:
            return {}
        selected = torch.zeros_like(self._seen)
        for task in losses:
            selected[self.index[task]].fill_(True)
            self._gradients[self.index[task]] /= loss_scale
        products = self._products()
        self._evidence = Evidence(step, selected, self._seen | selected, self._with(losses), products)
        in_encoder, in_heads = self.method.factors(self._evidence)
        if self.is_apart:
            torch.mv(self._gradients.T, (in_encoder * loss_scale).to(self._encoder), out=self._encoder)
            for task in losses:
                self.exchange.buffers[f"heads.{task}"] *= in_heads[self.index[task]]
        figures = {f"train/{task}/balance_weight": in_encoder[self.index[task]] for task in losses}
        return figures | self._conflicts(list(losses), products) if self.spec.log_conflicts else figures

    def learn(self, losses: Losses, accepted: Tensor, look_again: Callable[[], Losses]) -> None:
        if not self.is_on:
            return
        evidence = self._evidence
        later = self._with(look_again()) if self.method.looks_again else evidence.losses
        new = self.method.learned(evidence, later) | {"losses": evidence.losses, "seen": evidence.seen}
        keeps, state = accepted & later.isfinite().all(), self.state()
        for name, value in new.items():
            state[name].copy_(torch.where(keeps, value, state[name]))
        for task in losses if self._outlives_step else ():
            self._gradients[self.index[task]].masked_fill_(~accepted, 0)

    def _products(self) -> Tensor:
        # Dot by dot: a matrix product is slow for so few and so long rows.
        products = self._losses.new_zeros(len(self.index), len(self.index))
        for one, other in itertools.combinations_with_replacement(self.index.values(), 2) if self.is_apart else ():
            products[one, other] = products[other, one] = self._gradients[one] @ self._gradients[other]
        return products

    def _with(self, losses: Losses) -> Tensor:
        """Every task's latest loss. Rounding hides the order in which the workers' shares were added."""
        latest = [losses[name].float() if name in losses else self._losses[index] for name, index in self.index.items()]
        return torch.stack([each.double() for each in latest]).clamp(min=TINY)

    def _conflicts(self, tasks: Sequence[str], products: Tensor) -> dict[str, Tensor]:
        norms = products.diag().sqrt()
        cosines = products / torch.outer(norms, norms).clamp(min=TINY)
        figures = {f"train/{task}/gradient_norm": norms[self.index[task]] for task in tasks}
        for (one, row), (other, column) in itertools.combinations(self.index.items(), 2):
            if one in tasks or other in tasks:
                figures[f"train/{one}/cosine_with_{other}"] = cosines[row, column]
        return figures
