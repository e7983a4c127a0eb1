"""Which tasks each step trains. Every rank computes the same answer, so nothing is sent."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from raytrain.errors import InputError
from raytrain.plan.schedules import values_at
from raytrain.plan.seeds import Indices, key_of, uniform
from raytrain.recipe.schema import JOINT, Recipe

_CHUNK = 1 << 16


class Selection:
    def __init__(self, recipe: Recipe) -> None:
        self.spec, self.names, self.key = recipe.selection, list(recipe.tasks), key_of(recipe.seed, "selection")
        points = [step for weight in self.spec.weights.values() if isinstance(weight, dict) for step in weight]
        self.last_point = max(points, default=0)
        by_input = recipe.tasks_by_input().values()
        self._shared = [[self.names.index(name) for name in names] for names in by_input if len(names) > 1]
        for step in sorted({0, *points}):
            (weights,) = self._weights(np.array([step]))
            groups = [weights] if self.spec.is_weighted else [weights[1:][tasks] for tasks in self._shared]
            if not all(group.any() for group in groups):
                raise InputError(f"selection.weights: all are 0 at step {step}; give one task a share")

    def at(self, step: int) -> list[str]:
        return [name for name, chosen in zip(self.names, self.table(np.array([step]))[0], strict=True) if chosen]

    def objective(self, tasks: list[str]) -> str:
        """What a step of these tasks is called: after its task, or `joint`."""
        return tasks[0] if len(tasks) == 1 and self.spec.policy != JOINT else JOINT

    def table(self, steps: Indices) -> NDArray[np.bool_]:
        """One row per step and one column per task. A task brings those of its input whose weight is above 0."""
        table = self._chosen(steps)
        if self._shared:
            has_weight = np.stack(list(self.image_weights(steps).values()), 1) > 0
            for tasks in self._shared:
                table[:, tasks] = table[:, tasks].any(1, keepdims=True) & has_weight[:, tasks]
        return table

    def selects_any(self, tasks: Collection[str], steps: Indices) -> NDArray[np.bool_]:
        return np.asarray(self.table(steps)[:, [self.names.index(name) for name in tasks]].any(1))

    def image_weights(self, steps: Indices) -> dict[str, NDArray[np.float64]]:
        """How often each task's images are drawn, against those of the others on its input."""
        joint, *by_task = self._weights(steps).T
        return {
            name: weights + joint * self.spec.is_weighted for name, weights in zip(self.names, by_task, strict=True)
        }

    def _chosen(self, steps: Indices) -> NDArray[np.bool_]:
        count = len(self.names)
        if self.spec.policy == JOINT:
            return np.ones((len(steps), count), bool)
        if self.spec.policy == "round_robin":
            chosen = steps % count
        else:
            ends = self._weights(steps).cumsum(axis=1)
            mark = steps % ends[:, -1] if self.spec.policy == "cycle" else uniform(self.key, steps) * ends[:, -1]
            chosen = (ends > mark[:, None]).argmax(axis=1) - 1  # a cycle starts with its joint steps
        return np.asarray((chosen[:, None] == np.arange(count)) | (chosen[:, None] < 0))

    def steps_until(self, updates: int) -> int:
        """The length of the run in which the first task is selected `updates` times."""
        start = 0
        while True:
            steps = np.arange(start, start + _CHUNK)
            hits = steps[self.table(steps)[:, 0]]
            if len(hits) >= updates:
                return int(hits[updates - 1]) + 1
            if not len(hits) and start > self.last_point:
                raise InputError(
                    f"epochs count the samples of '{self.names[0]}', which is not selected; give steps instead"
                )
            start, updates = start + _CHUNK, updates - len(hits)

    def _weights(self, steps: Indices) -> NDArray[np.float64]:
        schedules = {JOINT: 0.0, **dict.fromkeys(self.names, 1.0), **self.spec.weights}
        weights = np.stack([values_at(schedule, steps) for schedule in schedules.values()], axis=1)
        # Rounding up keeps a task in the cycle for as long as its weight is above 0.
        return np.ceil(weights) if self.spec.policy == "cycle" else weights
