"""Metrics of the steps since the last logged row. They stay on the device until a row is logged."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from raytrain.engine.losses import GlobalLoss
from raytrain.errors import TrainingError


class Meters:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._values: dict[str, Tensor] = {}

    def add(self, metrics: Mapping[str, Tensor], is_finite: Tensor) -> None:
        for name, value in metrics.items():
            self[f"sum:{name}"].add_(torch.where(is_finite, value, 0))
            self[f"count:{name}"].add_(is_finite)

    def add_step(self, metrics: Mapping[str, Tensor], losses: Mapping[str, GlobalLoss], is_finite: Tensor) -> None:
        """Streaks of skipped steps are per task: where tasks alternate, a broken one never fails twice in a row."""
        self.add(metrics, is_finite)
        self["skipped"].add_(~is_finite)
        for task, loss in losses.items():
            task_metrics = loss.metrics()
            counts = is_finite if loss.has_labels is None else is_finite & loss.has_labels
            self.add({f"train/{task}/{name}": value for name, value in task_metrics.items()}, counts)
            streak = self[f"streak:{task}"].add_(1).mul_(~is_finite)
            self[f"longest:{task}"].clamp_(min=streak)
            self[f"bad_losses:{task}"].add_(~task_metrics["loss"].isfinite())

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._values:
            self._values[key] = torch.zeros((), dtype=torch.float64, device=self.device)
        return self._values[key]

    def state_dict(self) -> dict[str, float]:
        """A host sync."""
        values = torch.stack(list(self._values.values())).tolist() if self._values else []
        return dict(zip(self._values, values, strict=True))

    def load_state_dict(self, saved: Mapping[str, float]) -> None:
        for key, value in saved.items():
            self[key].fill_(value)

    def pop_means(self) -> dict[str, float]:
        values = self.state_dict()
        if since_row := [tensor for key, tensor in self._values.items() if key.startswith(("sum:", "count:"))]:
            torch._foreach_zero_(since_row)  # in place, since a CUDA graph adds to these very tensors
        counts = {key.removeprefix("count:"): count for key, count in values.items() if key.startswith("count:")}
        means = {name: values[f"sum:{name}"] / count for name, count in counts.items() if count}
        finite_means = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        return finite_means | {"train/skipped": int(values["skipped"])}

    def raise_if_diverged(self, limits: Mapping[str, int], step: int) -> None:
        """`limits` are the longest streaks of skipped steps, by task."""
        values = self.state_dict()
        failing = [task for task, limit in limits.items() if values.get(f"longest:{task}", 0) >= limit]
        if failing:
            bad_losses = [task for task in failing if values[f"bad_losses:{task}"]]
            what, tasks = ("loss", bad_losses) if bad_losses else ("gradient", failing)
            raise TrainingError(
                f"the {what} of {' and '.join(tasks)} was not finite (NaN or infinite) in "
                f"{values[f'longest:{tasks[0]}']:.0f} steps in a row, by step {step}. Those steps were skipped. "
                "Lower optimizer.lr, set optimizer.clip, or try precision=float32"
            )
