"""What a run remembers beside its tensors. All of it is JSON, and none of it depends on the worker count."""

import statistics
from dataclasses import dataclass, field

from raytrain.recipe.schema import Validation

_SMOOTHING = 0.95


@dataclass
class State:
    step: int = 0
    seconds: float = 0.0
    positions: dict[str, int] = field(default_factory=dict)
    """Per task, the next position in its stream: the whole of the data's state."""
    updates: dict[str, int] = field(default_factory=dict)
    """Per task, the steps that selected it."""
    meters: dict[str, float] = field(default_factory=dict)
    """The figures accumulated on the device: sums since the last logged row, and counts of skipped steps."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last validation."""
    recent: dict[str, list[float]] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    best_value: float | None = None
    renewed_at: float | None = None
    """The value that last renewed the patience."""
    stale_validations: int = 0

    def record(self, metrics: dict[str, float], spec: Validation) -> dict[str, float]:
        """Take in a validation, and return its smoothed figures."""
        self.metrics = metrics
        self.recent = {name: [*self.recent.get(name, []), value][-spec.smoothing :] for name, value in metrics.items()}
        value = metrics.get(spec.metric)
        self.stale_validations += 1
        if value is not None and spec.is_better(value, self.best_value):
            self.best_step, self.best_value = self.step, value
        if value is not None and spec.is_better(value, self.renewed_at, spec.min_delta):
            self.renewed_at, self.stale_validations = value, 0
        return {name.replace("val/", "smoothed/", 1): statistics.median(each) for name, each in self.recent.items()}

    def smooth(self, losses: dict[str, float]) -> dict[str, float]:
        """Take in a row's training losses, and return their moving averages."""
        for name, loss in losses.items():
            self.losses[name] = _SMOOTHING * self.losses.get(name, loss) + (1 - _SMOOTHING) * loss
        return {f"smoothed/{name}": self.losses[name] for name in losses}

    def is_finished(self, steps: int, spec: Validation) -> bool:
        return self.step >= steps or (spec.patience is not None and self.stale_validations >= spec.patience)
