"""The optimiser step: learning rates by module, penalties, gradient clipping and loss scaling.

A step with NaN or infinite gradients is skipped on the device, without a host sync.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from raytrain.checkpoint.stateful import copy_state
from raytrain.models.multitask import MultiTaskModel, is_within
from raytrain.plan.schedules import rate_factor, value_at
from raytrain.recipe.schema import JOINT, Recipe
from raytrain.recipe.updating import OptimizerSpec, RateSpec

_INITIAL_LOSS_SCALE = 2.0**14
_STEPS_TO_DOUBLE_LOSS_SCALE = 2000
_MOMENTS = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "adamw": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
    "rmsprop": ("square_avg",),
}


class Optimizer:
    """A task with an `optimizer` key has a group to itself. The others share one with the joint steps."""

    def __init__(self, recipe: Recipe, model: MultiTaskModel, total_steps: int, gated: Collection[str] = ()) -> None:
        """The heads of the tasks `gated` are skipped in a step that has no label for them."""
        self.groups: dict[str, OptimizerGroup] = {}
        for name, task in recipe.tasks.items():
            if task.optimizer and recipe.selection.policy != JOINT:
                spec, schedule = task.optimizer.over(recipe.optimizer), task.optimizer.schedule or recipe.schedule
                self.groups[name] = OptimizerGroup(spec, schedule, total_steps, model, [name])
        if sharing := [name for name in recipe.tasks if recipe.selection.has_joint_steps or name not in self.groups]:
            self.groups[JOINT] = OptimizerGroup(recipe.optimizer, recipe.schedule, total_steps, model, sharing, gated)
        self._penalized = _penalized(model, recipe.optimizer.penalties)
        self._scales_loss = model.autocast_dtype == torch.float16
        self.loss_scale = torch.tensor(_INITIAL_LOSS_SCALE if self._scales_loss else 1.0, device=model.device)
        self._steps_at_scale = torch.zeros((), dtype=torch.int32, device=model.device)

    def learning_rates(self, step: int) -> dict[str, float]:
        groups = self.groups.items()
        return {"train/lr" if name == JOINT else f"train/{name}/lr": group.lr_at(step) for name, group in groups}

    def set_step(self, objective: str, step: int) -> float:
        """Choose the group and its learning rates. Returns the weight decay, which a CUDA graph holds as a constant."""
        self._active = self.groups.get(objective) or self.groups[JOINT]
        return self._active.set_step(step)

    @torch.no_grad()
    def step(
        self, gradients: Sequence[Tensor], others: Sequence[Tensor], has_labels: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Update, unless a gradient or one of `others` is not finite. Returns whether all were, and metrics."""
        metrics = {"train/weight_loss": self._add_penalties()} if self._penalized else {}
        norm = torch.nn.utils.get_total_norm(gradients).to(self.loss_scale) / self.loss_scale
        is_finite = torch.cat([norm.view(1), *(tensor.flatten() for tensor in others)]).isfinite().all()
        found_inf, clip = (~is_finite).float(), self._active.spec.clip
        if clip and self._active.spec.clip_each:
            for gradient in gradients:
                gradient /= (gradient.norm() / self.loss_scale / clip).clamp(min=1)
            clip = None
        grad_scale = self.loss_scale * (norm / clip).clamp(min=1) if clip else self.loss_scale
        self._active.step(grad_scale if clip or self._scales_loss else None, found_inf, has_labels)
        if self._scales_loss:
            torch._amp_update_scale_(
                self.loss_scale, self._steps_at_scale, found_inf, 2.0, 0.5, _STEPS_TO_DOUBLE_LOSS_SCALE
            )
        return is_finite, metrics | {"train/gradient_norm": norm}

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, group in self.groups.items():
            state |= {f"{key}.{name}": tensor for key, tensor in group.state_dict().items()}
        return state | self._loss_scaling()

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        copy_state(self.state_dict(), self._loss_scaling() | saved)  # a run that moves to float16 has no scale yet

    def _loss_scaling(self) -> dict[str, Tensor]:
        return {"loss_scale": self.loss_scale, "steps_at_scale": self._steps_at_scale} if self._scales_loss else {}

    def _add_penalties(self) -> Tensor:
        """Add the penalties' gradients to those of the parameters in this step, and return their loss."""
        loss = torch.zeros_like(self.loss_scale)
        for parameter, strength in self._penalized:
            if parameter.grad is not None:
                parameter.grad.addcmul_(parameter, self.loss_scale, value=strength)
                loss += strength / 2 * torch.linalg.vector_norm(parameter).square()
        return loss


class OptimizerGroup:
    """Fused torch optimisers and their learning-rate schedule, over the parameters that some tasks train.

    A fused step is taken or skipped whole, so each gated head has an optimiser to itself.
    """

    def __init__(
        self,
        spec: OptimizerSpec,
        schedule: RateSpec,
        total_steps: int,
        model: MultiTaskModel,
        tasks: Sequence[str],
        gated: Collection[str] = (),
    ) -> None:
        self.spec, self.schedule, self.total_steps = spec, schedule, total_steps
        parts = {task: [f"heads.{task}"] for task in gated}
        parts[JOINT] = [part for part in model.parts_of(tasks) if [part] not in parts.values()]
        self._optimizers, self._state = {}, {}
        for gate in parts:
            parameters = model.trainable_parameters(parts[gate])
            optimizer = self._optimizers[gate] = self._build(parameters, model.no_weight_decay())
            for group in optimizer.param_groups:
                group["lr"] = torch.zeros((), device=model.device)  # a tensor, so that a CUDA graph sees it change
            # Created now, so that the state is a fixed set of tensors, and a skipped first step leaves it defined.
            for name, parameter in parameters.items():
                moments = {moment: torch.zeros_like(parameter) for moment in _MOMENTS[spec.type]}
                optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
                self._state[name] = optimizer.state[parameter]

    def lr_at(self, step: int) -> float:
        return value_at(self.spec.lr or 0.0, step) * rate_factor(self.schedule, step, self.total_steps)

    def set_step(self, step: int) -> float:
        lr, weight_decay = self.lr_at(step), value_at(self.spec.weight_decay or 0.0, step)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"].fill_(lr * group["multiplier"])
                group["weight_decay"] = weight_decay if group["decays"] else 0.0
        return weight_decay

    def step(self, grad_scale: Tensor | None, found_inf: Tensor, has_labels: Mapping[str, Tensor]) -> None:
        for gate, optimizer in self._optimizers.items():
            for group in optimizer.param_groups:
                group["capturable"] = found_inf.is_cuda and torch.cuda.is_current_stream_capturing()
            # As under GradScaler: the fused kernels divide the gradients by the one, and do nothing if the other is 1.
            optimizer.grad_scale = grad_scale
            optimizer.found_inf = torch.where(has_labels[gate], found_inf, 1) if gate in has_labels else found_inf
            optimizer.step()

    def state_dict(self) -> dict[str, Tensor]:
        return {f"{name}.{key}": tensor for name, state in self._state.items() for key, tensor in state.items()}

    def _build(self, parameters: Mapping[str, Tensor], no_weight_decay: Collection[str]) -> Any:
        spec = self.spec
        by_setting: dict[tuple[float, bool], list[Tensor]] = {(1.0, True): []}  # torch refuses to have no group
        for name, parameter in parameters.items():
            multiplier = spec.multipliers.get(_longest_match(name, spec.multipliers), 1.0)
            by_setting.setdefault((multiplier, name not in no_weight_decay), []).append(parameter)
        groups = [
            {"params": members, "multiplier": multiplier, "decays": decays}
            for (multiplier, decays), members in by_setting.items()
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


def _longest_match(name: str, patterns: Collection[str]) -> str:
    return max((pattern for pattern in patterns if is_within(name, [pattern])), key=len, default="")


def _penalized(model: MultiTaskModel, penalties: Mapping[str, float]) -> list[tuple[Tensor, float]]:
    """Kernels and matrices in the named modules, and any other parameter that is named itself."""
    return [
        (parameter, strength)
        for name, parameter in model.trainable_parameters(model.parts).items()
        if (parameter.ndim > 1 or name in penalties) and (strength := penalties.get(_longest_match(name, penalties)))
    ]


class RMSprop(torch.optim.Optimizer):
    """torch's RMSprop has no fused form, so it could skip a step only after a host sync."""

    grad_scale: Tensor | None
    found_inf: Tensor

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        is_finite = self.found_inf == 0
        for group in self.param_groups:
            momentum = is_finite * (1 - group["alpha"])
            for parameter in group["params"]:
                if parameter.grad is not None:
                    gradient = parameter.grad if self.grad_scale is None else parameter.grad / self.grad_scale
                    gradient = torch.where(is_finite, gradient.add(parameter, alpha=group["weight_decay"]), 0)
                    mean_square = self.state[parameter]["square_avg"].lerp_(gradient.square(), momentum)
                    parameter.addcdiv_(gradient.mul_(group["lr"]), mean_square.sqrt().add_(group["eps"]), value=-1)
