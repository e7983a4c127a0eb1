"""What a run remembers beside its tensors. All of it is JSON, and none of it depends on the world size."""

import statistics
from dataclasses import dataclass, field

from raytrain.recipe.schema import Validation

_SMOOTHING = 0.95


@dataclass
class TrainState:
    step: int = 0
    seconds: float = 0.0
    positions: dict[str, int] = field(default_factory=dict)
    """Per input, the next position in its stream: the whole of the data's state."""
    updates: dict[str, int] = field(default_factory=dict)
    """Per task, the steps that selected it."""
    meters: dict[str, float] = field(default_factory=dict)
    """The metrics accumulated on the device: sums since the last logged row, and counts of skipped steps."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last validation."""
    recent: dict[str, list[float]] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    """The one to deliver: the last that was validated, unless the peak beats it by more than noise."""
    peak_step: int | None = None
    best_value: float | None = None
    peak_noise: float | None = None
    """These three are of the validation with the best value."""
    renewed_at: float | None = None
    """The value that last renewed the patience."""
    stale_validations: int = 0

    def __post_init__(self) -> None:
        self.peak_step = self.peak_step or self.best_step  # in format 1 the peak was always delivered

    def record(self, metrics: dict[str, float], spec: Validation, noise: float = 0.0) -> dict[str, float]:
        """Take in a validation, and return its smoothed metrics."""
        self.metrics = metrics
        self.recent = {name: [*self.recent.get(name, []), value][-spec.smoothing :] for name, value in metrics.items()}
        value = metrics.get(spec.metric)
        self.stale_validations += 1
        if value is not None and spec.is_better(value, self.best_value):
            self.peak_step, self.best_value, self.peak_noise = self.step, value, noise
        if value is not None and self.best_value is not None:
            peak_wins = spec.is_better(self.best_value, value, self.peak_noise or noise)
            self.best_step = self.peak_step if peak_wins else self.step
        if value is not None and spec.is_better(value, self.renewed_at, spec.min_delta):
            self.renewed_at, self.stale_validations = value, 0
        return {name.replace("val/", "smoothed/", 1): statistics.median(values) for name, values in self.recent.items()}

    def smooth(self, losses: dict[str, float]) -> dict[str, float]:
        """Take in a row's training losses, and return their moving averages."""
        for name, loss in losses.items():
            self.losses[name] = _SMOOTHING * self.losses.get(name, loss) + (1 - _SMOOTHING) * loss
        return {f"smoothed/{name}": self.losses[name] for name in losses}

    def is_finished(self, steps: int, spec: Validation) -> bool:
        is_stale = spec.patience is not None and self.stale_validations >= spec.patience
        return self.step >= steps or is_stale or spec.reaches_target(self.metrics)
