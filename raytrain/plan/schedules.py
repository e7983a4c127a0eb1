"""Values that change with the step."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raytrain.recipe.fields import Schedule
from raytrain.recipe.updating import RateSpec


def values_at(schedule: Schedule, steps: ArrayLike) -> NDArray[np.float64]:
    """Straight lines between a schedule's points, and level before the first and after the last."""
    points = schedule if isinstance(schedule, dict) else {0: schedule}
    return np.asarray(np.interp(np.asarray(steps, np.float64), list(points), list(points.values())))


def value_at(schedule: Schedule, step: int) -> float:
    return float(values_at(schedule, step)) if isinstance(schedule, dict) else schedule


def rate_factor(spec: RateSpec, step: int, total: int) -> float:
    """The share of the peak rate for the update that follows `step` finished ones."""

    def in_steps(amount: float) -> int:
        return round(amount * total if amount < 1 else amount)

    warmup = in_steps(spec.warmup)
    if step < warmup:
        return (step + 1) / warmup
    start = warmup + in_steps(spec.hold)
    span, elapsed = max(1, total - start), max(0, step - start)
    progress = min(1.0, elapsed / span)
    match spec.decay:
        case "constant":
            return 1.0
        case "cosine":
            return spec.floor + (1 - spec.floor) * (1 + math.cos(math.pi * progress)) / 2
        case "polynomial":
            return spec.floor + (1 - spec.floor) * math.pow(1 - progress, spec.power)
        case "step":
            return max(spec.floor, spec.factor ** sum(step >= in_steps(drop) for drop in spec.at))
        case "exponential" | "staircase":
            periods = elapsed / (spec.period or math.ceil(span / spec.drops))
            return max(spec.floor, math.pow(spec.factor, periods // 1 if spec.decay == "staircase" else periods))
