"""Figures of the steps since the last logged row. They stay on the device until someone asks."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from raytrain.errors import TrainingError


class Meters:
    def __init__(self, device: torch.device, saved: Mapping[str, float]) -> None:
        self.device = device
        self._values = {key: torch.tensor(value, dtype=torch.float64, device=device) for key, value in saved.items()}

    def add(self, figures: Mapping[str, Tensor], accepted: Tensor) -> None:
        for name, value in figures.items():
            self[f"sum:{name}"].add_(torch.where(accepted, value, 0))
            self[f"count:{name}"].add_(accepted)

    def count_skips(self, losses: Mapping[str, Tensor], accepted: Tensor) -> None:
        """Streaks are per task: in a run that alternates tasks, a broken one never fails twice in a row."""
        self["skipped"].add_(~accepted)
        for task, loss in losses.items():
            streak = self[f"streak:{task}"].add_(1).mul_(~accepted)
            self[f"longest:{task}"].clamp_(min=streak)
            self[f"bad_losses:{task}"].add_(~loss.isfinite())

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._values:
            self._values[key] = torch.zeros((), dtype=torch.float64, device=self.device)
        return self._values[key]

    def read(self) -> dict[str, float]:
        values = torch.stack(list(self._values.values())).tolist() if self._values else []
        return dict(zip(self._values, values, strict=True))

    def pop_means(self) -> dict[str, float]:
        values = self.read()
        if since_row := [each for key, each in self._values.items() if key.startswith(("sum:", "count:"))]:
            torch._foreach_zero_(since_row)  # in place, since a CUDA graph adds to these very tensors
        counts = {key.removeprefix("count:"): count for key, count in values.items() if key.startswith("count:")}
        means = {name: values[f"sum:{name}"] / count for name, count in counts.items() if count}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)} | {
            "train/skipped": int(values["skipped"])
        }

    def refuse_streak(self, limits: Mapping[str, int], step: int) -> None:
        values = self.read()
        failing = [task for task, limit in limits.items() if values.get(f"longest:{task}", 0) >= limit]
        if failing:
            bad_losses = [task for task in failing if values[f"bad_losses:{task}"]]
            what, tasks = ("loss", bad_losses) if bad_losses else ("gradient", failing)
            raise TrainingError(
                f"the {what} of {' and '.join(tasks)} was not finite (NaN or infinite) in "
                f"{values[f'longest:{tasks[0]}']:.0f} steps in a row, by step {step}. Those steps were skipped. "
                "Lower optimizer.lr, set optimizer.clip, or try precision=float32"
            )
