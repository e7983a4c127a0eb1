"""Where a run's time went, from its logged rows, and what would help."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.folders.metrics_file import Row
from raytrain.recipe.schema import Recipe

PHASES = ("waiting", "augmentation", "mining", "forward", "backward", "exchange", "update")
_PREFIX = "speed/ms/"
_REMEDIES = {
    "waiting": "raise cache_gb until the data fits, or give the cluster more CPUs to decode on",
    "augmentation": "turn off the colours or the zoom under {key}.augment",
    "mining": "lower {key}.mining.ceil, or use mining.skip_easy in its place",
    "model": "lower {key}.size or its resolution, freeze early layers, or add workers",
    "exchange": "raise batch, so that gradients are exchanged less often, or use fewer workers",
    "update": "raise batch, so that the weights are updated less often, or freeze some of them",
}


@dataclass(frozen=True)
class Profile:
    milliseconds: dict[tuple[str, str], float]
    """Per step, by input and phase. What belongs to no one input has an empty name."""
    training: float
    """Seconds, as are these two."""
    waiting: float
    otherwise: float

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Profile":
        timed = [row for row in rows if "speed/step_ms" in row]
        counts = [after - before for before, after in itertools.pairwise([0, *(row["step"] for row in timed)])]
        seconds = [count * row["speed/step_ms"] / 1000 for count, row in zip(counts, timed, strict=True)]
        waiting = sum(spent * row["speed/data_wait"] for spent, row in zip(seconds, timed, strict=True))
        # The first row has the search for kernels and the first decoding.
        steady = [(count, row) for count, row in zip(counts, timed, strict=True) if f"{_PREFIX}update" in row]
        steady = steady[1:] or steady
        sums = defaultdict[tuple[str, str], float](float)
        steps = sum(count for count, _ in steady)
        for count, row in steady:
            for name in (name for name in row if name.startswith(_PREFIX)):
                phase, _, task = name.removeprefix(_PREFIX).partition("/")
                sums[task, phase] += count * row[name] / steps
        otherwise = max(0, rows[-1]["seconds"] - sum(seconds)) if rows else 0
        return cls(dict(sums), sum(seconds) - waiting, waiting, otherwise)

    def table(self) -> tuple[list[str], list[list[str]]]:
        times = self.milliseconds
        tasks = sorted({task for task, _ in times}, key=lambda task: (not task, task))
        rows = [
            [task or "all tasks", *(f"{times[task, phase]:.1f}" if (task, phase) in times else "" for phase in PHASES)]
            for task in tasks
        ]
        return ["ms per step", *PHASES], rows

    def verdict(self, recipe: Recipe) -> str:
        costs: dict[tuple[str, str], float] = defaultdict(float)
        for (task, phase), milliseconds in self.milliseconds.items():
            costs[task, "model" if phase in ("forward", "backward") else phase] += milliseconds
        task, phase = max(costs, key=costs.__getitem__)
        total = sum(costs.values())
        what = "the forward and backward passes" if phase == "model" else phase
        of = f" of {task}" if task else ""
        remedy = _REMEDIES[phase].format(key=f"{'inputs' if task in recipe.inputs else 'tasks'}.{task}")
        return f"The bottleneck is {what}{of}, with {costs[task, phase] / total:.0%} of a step: {remedy}."
