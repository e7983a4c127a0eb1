"""The update: rates by module, clipping, loss scaling and the skipping of non-finite steps, all on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raytrain.engine.model import Model, is_within
from raytrain.plan.schedules import rate_factor, value_at
from raytrain.recipe.schema import Recipe

_FIRST_LOSS_SCALE = 2.0**14
_STEPS_TO_DOUBLE_LOSS_SCALE = 2000
_MOMENTS = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "adamw": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
    "rmsprop": ("square_avg",),
}


class Optimizer:
    def __init__(self, recipe: Recipe, model: Model, total_steps: int) -> None:
        self.recipe, self.total_steps = recipe, total_steps
        self._named = {name: value for part in model.trainable.values() for name, value in part.items()}
        self._rule = self._build_rule()
        # Created now, so that the state is a fixed set of tensors, and a skipped first step leaves it defined.
        for parameter in self._named.values():
            moments = {moment: torch.zeros_like(parameter) for moment in _MOMENTS[recipe.optimizer.type]}
            self._rule.state[parameter] = {"step": torch.zeros((), device=model.device), **moments}
        self._scales_loss = model.dtype == torch.float16
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE if self._scales_loss else 1.0, device=model.device)
        self._steps_at_scale = torch.zeros((), dtype=torch.int32, device=model.device)

    def rate(self, step: int) -> float:
        peak = value_at(self.recipe.optimizer.lr or 0.0, step)
        return peak * rate_factor(self.recipe.schedule, step, self.total_steps)

    def update(self, step: int, gradients: Sequence[Tensor], figures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Update, unless a gradient or figure is not finite. Returns whether it did, and the gradients' norm."""
        spec, rate = self.recipe.optimizer, self.rate(step)
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True).to(self.loss_scale) / self.loss_scale
        accepted = torch.cat([norm.view(1), *(each.flatten() for each in figures)]).isfinite().all()
        for group in self._rule.param_groups:
            group["lr"] = rate * group["multiplier"]
            group["weight_decay"] = value_at(spec.weight_decay or 0.0, step) if group["decays"] else 0.0
        # The fused kernels read these two: they divide the gradients by one, and do nothing when the other is 1.
        divisor = self.loss_scale * (norm / spec.clip).clamp(min=1) if spec.clip else self.loss_scale
        self._rule.grad_scale = divisor if spec.clip or self._scales_loss else None
        self._rule.found_inf = (~accepted).float()
        self._rule.step()
        if self._scales_loss:
            torch._amp_update_scale_(
                self.loss_scale, self._steps_at_scale, self._rule.found_inf, 2.0, 0.5, _STEPS_TO_DOUBLE_LOSS_SCALE
            )
        return accepted, norm

    def state(self) -> dict[str, Tensor]:
        """Views of the whole state, by name."""
        named = {f"{name}.{key}": each for name, p in self._named.items() for key, each in self._rule.state[p].items()}
        scaling = {"loss_scale": self.loss_scale, "steps_at_scale": self._steps_at_scale}
        return named | scaling if self._scales_loss else named

    def _build_rule(self) -> Any:
        spec = self.recipe.optimizer
        grouped: dict[tuple[float, bool], list[Tensor]] = {}
        for name, parameter in self._named.items():
            closest = max((each for each in spec.multipliers if is_within(name, [each])), key=len, default="")
            grouped.setdefault((spec.multipliers.get(closest, 1.0), parameter.ndim > 1), []).append(parameter)
        groups = [
            {"params": each, "multiplier": factor, "decays": decays} for (factor, decays), each in grouped.items()
        ]
        match spec.type:
            case "adam":
                return torch.optim.Adam(groups, betas=spec.betas, eps=spec.eps, fused=True)
            case "adamw":
                return torch.optim.AdamW(groups, betas=spec.betas, eps=spec.eps, fused=True)
            case "sgd":
                return torch.optim.SGD(groups, momentum=spec.momentum, fused=True)
            case "rmsprop":
                return RMSprop(groups, {"alpha": spec.alpha, "eps": spec.eps})


class RMSprop(torch.optim.Optimizer):
    """torch's RMSprop has no fused form, so it could skip a step only by making the host wait for the verdict."""

    grad_scale: Tensor | None
    found_inf: Tensor

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        accepted = self.found_inf == 0
        for group in self.param_groups:
            share = accepted * (1 - group["alpha"])
            for parameter in (each for each in group["params"] if each.grad is not None):
                gradient = parameter.grad if self.grad_scale is None else parameter.grad / self.grad_scale
                gradient = torch.where(accepted, gradient.add(parameter, alpha=group["weight_decay"]), 0)
                mean_square = self.state[parameter]["square_avg"].lerp_(gradient.square(), share)
                parameter.addcdiv_(gradient, mean_square.sqrt().add_(group["eps"]), value=-group["lr"])
