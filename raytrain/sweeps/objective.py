"""A sweep's metric, as a function of a trial's logged metrics."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from raytrain.errors import InputError, suggest
from raytrain.folders.run import RunFolder
from raytrain.recipe.schema import TIME_TO_TARGET
from raytrain.recipe.sweep import Sweep
from raytrain.storage import StoragePath


@dataclass(frozen=True)
class Scorer:
    factors: dict[str, float]
    sign: int
    """1 if higher is better, else -1."""
    description: str

    def __call__(self, metrics: Mapping[str, float]) -> float | None:
        if self.factors.keys() - metrics.keys():
            return None
        return sum(factor * metrics[name] for name, factor in self.factors.items())


def scorer_of(sweep: Sweep, validated: Mapping[str, str | None], headlines: Mapping[str, str]) -> Scorer:
    """`validated` has the direction of each `val/` name that the recipe logs, and `headlines` each task's first."""
    known = {**validated, **{name.replace("val/", "smoothed/", 1): direction for name, direction in validated.items()}}
    known |= {f"train/{task}/loss": "min" for task in headlines} | {TIME_TO_TARGET: "min"}

    def logged(name: str) -> str:
        if headlines.get(name, name) not in known:
            raise InputError(f"metric: no task logs '{name}'; {suggest(name, [*known, *headlines])}")
        return headlines.get(name, name)

    weights = {logged(name): weight for name, weight in sweep.metric.mean.items()}
    baselines = {logged(name): _reference(logged(name), given) for name, given in sweep.metric.relative_to.items()}
    if baselines and baselines.keys() != weights.keys():
        raise InputError(f"metric.relative_to: give one score for each of {', '.join(weights)}")
    if not sweep.mode and (undirected := [name for name in weights if known[name] is None]):
        raise InputError(f"metric: its task does not say which way '{undirected[0]}' is better; set mode")
    minimises = {known[name] == "min" for name in weights if known[name]}
    if len(minimises) > 1:
        raise InputError(
            "metric: a mean cannot mix losses or errors, which should fall, with scores, which should rise"
        )
    mode = sweep.mode or ("min" if True in minimises else "max")
    factors = {name: weight / sum(weights.values()) / baselines.get(name, 1) for name, weight in weights.items()}
    description = ", ".join(weights)
    if baselines or len(weights) > 1:
        description = f"the {'relative ' if baselines else ''}mean of {description}"
    return Scorer(factors, 1 if mode == "max" else -1, description)


def _reference(name: str, given: float | str) -> float:
    if not isinstance(given, str):
        return given
    result = RunFolder(StoragePath.parse(given)).result_file
    value = json.loads(result.read()).get("metrics", {}).get(name) if result.is_file() else None
    if not value:
        raise InputError(f"metric.relative_to: {given} is not a finished run with a {name} above 0")
    return float(value)
