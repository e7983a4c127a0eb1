"""The update: rates by module, penalties, clipping, loss scaling and skipping non-finite steps, on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raytrain.models.multitask import Model, is_within
from raytrain.plan.schedules import rate_factor, value_at
from raytrain.recipe.schema import JOINT, Recipe
from raytrain.recipe.updating import OptimizerSpec, RateSpec

_FIRST_LOSS_SCALE = 2.0**14
_STEPS_TO_DOUBLE_LOSS_SCALE = 2000
_MOMENTS = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "adamw": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
    "rmsprop": ("square_avg",),
}


@dataclass(frozen=True)
class Verdict:
    accepted: Tensor
    figures: dict[str, Tensor]


class Optimizer:
    """Tasks with an `optimizer` of their own have their own rule. The others share one with the joint steps."""

    def __init__(self, recipe: Recipe, model: Model, total_steps: int) -> None:
        def rule(spec: OptimizerSpec, schedule: RateSpec, tasks: Sequence[str]) -> OptimizerGroup:
            named = {name: each for part in model.parts_of(tasks) for name, each in model.trainable[part].items()}
            return OptimizerGroup(spec, schedule, total_steps, named, model.device)

        self.rules = {
            name: rule(own.over(recipe.optimizer), own.schedule or recipe.schedule, [name])
            for name, task in recipe.tasks.items()
            if (own := task.optimizer) and recipe.selection.policy != JOINT
        }
        if sharing := [name for name in recipe.tasks if recipe.selection.has_joint_steps or name not in self.rules]:
            self.rules[JOINT] = rule(recipe.optimizer, recipe.schedule, sharing)
        self._penalized = _penalized(model, recipe.optimizer.penalties)
        self._scales_loss = model.dtype == torch.float16
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE if self._scales_loss else 1.0, device=model.device)
        self._steps_at_scale = torch.zeros((), dtype=torch.int32, device=model.device)

    def rates(self, step: int) -> dict[str, float]:
        names = {name: "train/lr" if name == JOINT else f"train/{name}/lr" for name in self.rules}
        return {names[name]: rule.rate(step) for name, rule in self.rules.items()}

    def begin(self, objective: str, step: int) -> float:
        """Set the rates of the next update, and return its weight decay, which is a number on the host."""
        self._rule = self.rules.get(objective) or self.rules[JOINT]
        return self._rule.begin(step)

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor], figures: Sequence[Tensor]) -> Verdict:
        """Update, unless a gradient or one of `figures` is not finite."""
        rule = self._rule
        found = {"train/weight_loss": self._penalize()} if self._penalized else {}
        norm = torch.nn.utils.get_total_norm(gradients).to(self.loss_scale) / self.loss_scale
        accepted = torch.cat([norm.view(1), *(each.flatten() for each in figures)]).isfinite().all()
        clip, refused = rule.spec.clip, (~accepted).float()
        if clip and rule.spec.clip_each:
            for each in gradients:
                each /= (each.norm() / self.loss_scale / clip).clamp(min=1)
            clip = None
        divisor = self.loss_scale * (norm / clip).clamp(min=1) if clip else self.loss_scale
        rule.step(divisor if clip or self._scales_loss else None, refused)
        if self._scales_loss:
            torch._amp_update_scale_(
                self.loss_scale, self._steps_at_scale, refused, 2.0, 0.5, _STEPS_TO_DOUBLE_LOSS_SCALE
            )
        return Verdict(accepted, found | {"train/gradient_norm": norm})

    def state(self) -> dict[str, Tensor]:
        """Views of the whole state, by name."""
        named = {f"{key}.{owner}": each for owner, rule in self.rules.items() for key, each in rule.state().items()}
        scaling = {"loss_scale": self.loss_scale, "steps_at_scale": self._steps_at_scale}
        return named | scaling if self._scales_loss else named

    def _penalize(self) -> Tensor:
        """Add the penalties' gradients to those of the parameters in this step, and return their loss."""
        loss = torch.zeros_like(self.loss_scale)
        for parameter, strength in self._penalized:
            if parameter.grad is not None:
                parameter.grad.addcmul_(parameter, self.loss_scale, value=strength)
                loss += strength / 2 * torch.linalg.vector_norm(parameter).square()
        return loss


class OptimizerGroup:
    def __init__(
        self,
        spec: OptimizerSpec,
        schedule: RateSpec,
        total_steps: int,
        named: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        self.spec, self.schedule, self.total_steps, self._named = spec, schedule, total_steps, named
        self._torch = self._build()
        for group in self._torch.param_groups:
            group["lr"] = torch.zeros((), device=device)  # where a CUDA graph sees it change
        # Created now, so that the state is a fixed set of tensors, and a skipped first step leaves it defined.
        for parameter in named.values():
            moments = {moment: torch.zeros_like(parameter) for moment in _MOMENTS[spec.type]}
            self._torch.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def rate(self, step: int) -> float:
        return value_at(self.spec.lr or 0.0, step) * rate_factor(self.schedule, step, self.total_steps)

    def begin(self, step: int) -> float:
        rate, decay = self.rate(step), value_at(self.spec.weight_decay or 0.0, step)
        for group in self._torch.param_groups:
            group["lr"].fill_(rate * group["multiplier"])
            group["weight_decay"] = decay if group["decays"] else 0.0
        return decay

    def step(self, divisor: Tensor | None, refused: Tensor) -> None:
        for group in self._torch.param_groups:
            group["capturable"] = refused.is_cuda and torch.cuda.is_current_stream_capturing()
        # The fused kernels read these two: they divide the gradients by one, and do nothing when the other is 1.
        self._torch.grad_scale, self._torch.found_inf = divisor, refused
        self._torch.step()

    def state(self) -> dict[str, Tensor]:
        return {f"{name}.{key}": each for name, p in self._named.items() for key, each in self._torch.state[p].items()}

    def _build(self) -> Any:
        spec = self.spec
        grouped: dict[tuple[float, bool], list[Tensor]] = {(1.0, True): []}  # torch refuses to have no group
        for name, parameter in self._named.items():
            factor = spec.multipliers.get(_closest(name, spec.multipliers), 1.0)
            grouped.setdefault((factor, parameter.ndim > 1), []).append(parameter)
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


def _closest(name: str, patterns: Mapping[str, float]) -> str:
    return max((each for each in patterns if is_within(name, [each])), key=len, default="")


def _penalized(model: Model, penalties: Mapping[str, float]) -> list[tuple[Tensor, float]]:
    """Kernels and matrices in the named modules, and any other parameter that is named itself."""
    return [
        (parameter, strength)
        for part in model.trainable.values()
        for name, parameter in part.items()
        if (parameter.ndim > 1 or name in penalties) and (strength := penalties.get(_closest(name, penalties)))
    ]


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
                parameter.addcdiv_(gradient.mul_(group["lr"]), mean_square.sqrt().add_(group["eps"]), value=-1)
