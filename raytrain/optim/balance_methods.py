"""The mathematics of balancing, on one number per task or pair of tasks. Nothing here needs a host sync."""

import itertools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from raytrain.plan.seeds import mix, permute
from raytrain.recipe.updating import Balance

TINY = 1e-12
State = dict[str, Tensor]


@dataclass(frozen=True)
class Evidence:
    """All-reduced values, in float64. For a task that the step left out they are those of its latest step."""

    step: int
    selected: Tensor
    seen: Tensor
    """Which tasks have had a step."""
    losses: Tensor
    products: Tensor
    """The dot products of the tasks' gradients in the encoder, for methods that need them."""


class Equal:
    needs_gradients: ClassVar[bool] = False
    """Otherwise the weights are known before the step, and the tasks' gradients are summed at once."""
    needs_later_losses: ClassVar[bool] = False
    """Whether it learns from the losses of the same batches after the update."""
    is_graph_safe: ClassVar[bool] = True
    """Whether every step launches the same kernels, and so can be a CUDA graph."""
    sees_weighted_losses: ClassVar[bool] = True
    """Otherwise it is given each loss's magnitude without the task's `weight`, which so keeps its effect."""
    state_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, spec: Balance, ones: Tensor, key: int) -> None:
        self.spec, self.ones, self.key, self.count = spec, ones, key, len(ones)
        self.state: State = {name: torch.zeros_like(ones) for name in self.state_names}

    def weights(self) -> Tensor:
        return self.ones

    def factors(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """What multiplies each task's gradient in the encoder, and in its head."""
        return evidence.selected * self.weights(), self.weights()

    def learned(self, evidence: Evidence, later_losses: Tensor) -> State:
        """The state after this step."""
        return {}


class Relative(Equal):
    """Each loss is divided by its own running mean, so its scale does not matter. A task's first step only measures."""

    sees_weighted_losses = False
    state_names = ("mean", "highest", "steps")
    _MEMORY = 20  # steps
    _FLOOR = 0.05  # of the highest mean: a task that is solved would otherwise magnify its noise without end

    def weights(self) -> Tensor:
        scales = self.state["mean"].maximum(self._FLOOR * self.state["highest"])
        return torch.where(self.state["steps"] > 0, 1 / scales, 0)

    def learned(self, evidence: Evidence, later_losses: Tensor) -> State:
        is_measured = evidence.selected & (evidence.losses > TINY)  # a batch may have nothing to learn from
        steps = self.state["steps"] + is_measured
        mean = self.state["mean"].lerp(evidence.losses, is_measured / steps.clamp(1, self._MEMORY))
        return {"mean": mean, "highest": self.state["highest"].maximum(mean), "steps": steps}


class _Learning(Equal):
    """Has a number per task that Adam moves."""

    state_names: ClassVar[tuple[str, ...]] = ("logits", "mean", "mean_square", "updates")

    def descend(self, gradient: Tensor, moving: Tensor) -> State:
        logits, mean, square, updates = (self.state[name] for name in _Learning.state_names)
        mean, square, updates = mean.lerp(gradient, 0.1), square.lerp(gradient.square(), 0.001), updates + 1
        change = mean / (1 - 0.9**updates) / ((square / (1 - 0.999**updates)).sqrt() + 1e-8)
        new = zip(_Learning.state_names, (logits - self.spec.lr * change, mean, square, updates), strict=True)
        return {name: torch.where(moving, value, self.state[name]) for name, value in new}

    def through_softmax(self, gradient: Tensor) -> Tensor:
        """The gradient at the logits, given the one at their softmax."""
        shares = self.state["logits"].softmax(0)
        return shares * (gradient - shares @ gradient)


class Uncertainty(_Learning):
    """Kendall, Gal and Cipolla, 2018: the loss is the sum of exp(-s) L + s, with s learned."""

    def weights(self) -> Tensor:
        return (-self.state["logits"]).exp()

    def learned(self, evidence: Evidence, later_losses: Tensor) -> State:
        return self.descend(1 - self.weights() * evidence.losses, evidence.selected)


class Dwa(Equal):
    """Liu, Johns and Davison, 2019: a task whose loss fell less over the last period weighs more."""

    state_names = ("total", "steps", "last", "ratio_less_one")

    def weights(self) -> Tensor:
        return self.count * (self.state["ratio_less_one"] / self.spec.temperature).softmax(0)

    def learned(self, evidence: Evidence, later_losses: Tensor) -> State:
        total, steps, last, ratio = (self.state[name] for name in self.state_names)
        total, steps = total + evidence.selected * evidence.losses, steps + evidence.selected
        ends = steps == self.spec.period
        return {
            "total": total * ~ends,
            "steps": steps * ~ends,
            "last": torch.where(ends, total, last),
            "ratio_less_one": torch.where(ends & (last > 0), total / last - 1, ratio),
        }


class GradNorm(_Learning):
    """Chen et al., 2018: weights that even out the gradients' norms, in favour of tasks that learn slowly."""

    needs_gradients = True
    state_names = (*_Learning.state_names, "first_losses")

    def weights(self) -> Tensor:
        return self.count * self.state["logits"].softmax(0)

    def learned(self, evidence: Evidence, later_losses: Tensor) -> State:
        seen, first = evidence.seen, self.state["first_losses"]
        first = torch.where(evidence.selected & (first == 0), evidence.losses, first)
        norms, left = evidence.products.diag().sqrt(), torch.where(seen, evidence.losses / first, 0)
        weighted = self.weights() * norms
        targets = weighted.sum() / seen.sum() * (left * seen.sum() / left.sum()) ** self.spec.alpha
        gradient = self.through_softmax(self.count * (weighted - targets).sign() * norms)
        return self.descend(gradient, seen) | {"first_losses": first}


class Famo(_Learning):
    """Liu et al., 2023: weights under which all losses fall at the same relative rate."""

    needs_gradients = needs_later_losses = True
    _DECAY = 1e-3

    def factors(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        weighted = evidence.seen * self.state["logits"].softmax(0) / evidence.losses
        weights = evidence.seen.sum() * weighted / weighted.sum()
        return evidence.selected * weights, weights

    def learned(self, evidence: Evidence, later_losses: Tensor) -> State:
        gains = evidence.losses.log() - later_losses.log()
        return self.descend(self.through_softmax(gains) + self._DECAY * self.state["logits"], evidence.seen)


class PcGrad(Equal):
    """Yu et al., 2020: each gradient loses its part against each of the others, taken in a random order."""

    needs_gradients, is_graph_safe = True, False

    def factors(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        products, mixtures = evidence.products, self.ones.diag()
        others = 1 - mixtures
        for task in permute(np.arange(self.count), self.count, mix(self.key, evidence.step)).tolist():
            against = (mixtures @ products[:, task]).clamp(max=0) * others[task]
            mixtures[:, task] -= against / products[task, task].clamp(min=TINY)
        return evidence.selected.double() @ mixtures, self.ones


class CaGrad(Equal):
    """Liu et al., 2021: within a ball around the mean gradient, the direction that is best for the worst task."""

    needs_gradients = True

    def __init__(self, spec: Balance, ones: Tensor, key: int) -> None:
        super().__init__(spec, ones, key)
        self._subsets = ones.new_tensor(list(itertools.product((0, 1), repeat=self.count))[1:])

    def factors(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        c, mean = self.spec.c, evidence.seen / evidence.seen.sum().double()
        products = evidence.products / evidence.products.diag().amax().clamp(min=TINY) + 1e-9 * self.ones.diag()
        radius = c * (mean @ products @ mean).sqrt()
        worst = self._worst_mixture(products, products @ mean, radius, evidence.seen)
        direction = mean + radius * worst / (worst @ products @ worst).sqrt()
        return evidence.selected * direction * evidence.seen.sum() / (1 + c**2), self.ones

    def _worst_mixture(self, products: Tensor, gains: Tensor, radius: Tensor, seen: Tensor) -> Tensor:
        """The w on the simplex with the least w.gains + radius |w.gradients|.

        Given the tasks with w > 0, w is proportional to inverse(products) (level - gains), at the level that gives it
        the length `radius`. So trying every subset is exact, where an iterative solver would have to ask the host.
        """
        subsets = self._subsets
        within = products * subsets[:, None] * subsets[:, :, None] + (1 - subsets).diag_embed()
        solved = torch.linalg.solve_ex(within, torch.stack([subsets, subsets * gains], 2)).result
        of_ones, of_gains = solved.unbind(2)
        a, b, c = of_ones.sum(1), of_gains.sum(1), of_gains @ gains - radius.square()
        level = (b + (b.square() - a * c).clamp(min=0).sqrt()) / a
        mixtures = torch.where(subsets.sum(1, keepdim=True) == 1, subsets, level[:, None] * of_ones - of_gains)
        mixtures = mixtures.clamp(min=0) * seen
        mixtures = mixtures / mixtures.sum(1, keepdim=True)
        values = mixtures @ gains + radius * ((mixtures @ products) * mixtures).sum(1).sqrt()
        return mixtures.index_select(0, values.nan_to_num(torch.inf).argmin().view(1))[0]


METHODS: dict[str, type[Equal]] = {
    "relative": Relative,
    "equal": Equal,
    "uncertainty": Uncertainty,
    "dwa": Dwa,
    "gradnorm": GradNorm,
    "pcgrad": PcGrad,
    "cagrad": CaGrad,
    "famo": Famo,
}
