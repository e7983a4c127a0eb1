"""The keys of a sweep file, and how one is loaded."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raytrain.errors import InputError
from raytrain.recipe import files
from raytrain.recipe.fields import Count, FolderName, Location, Positive, Section, flatten
from raytrain.recipe.loading import Overrides, Source, load_recipe, parse_overrides, read_keys, set_key, validated
from raytrain.recipe.schema import Recipe

MAX_TRIALS = 10_000
Options = Annotated[list[Any], Field(min_length=1)]


class Range(Section):
    uniform: tuple[float, float] | None = None
    """Uniform between two bounds."""
    loguniform: tuple[Positive, Positive] | None = None
    """Log-uniform between two bounds."""
    randint: tuple[int, int] | None = None
    """Integers between two bounds, the upper one excluded, as in Ray Tune."""
    choice: Options | None = None
    """One of these values, at random."""
    grid: Options | None = None
    """Grid search: all these values, in every combination with the other grids."""

    @property
    def options(self) -> list[Any] | None:
        return self.choice or self.grid

    @property
    def bounds(self) -> tuple[float, float]:
        return self.uniform or self.loguniform or self.randint or (0, len(self.options or ()))

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"give one of {', '.join(type(self).model_fields)}")
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError(f"the first bound must be below the second, not {list(self.bounds)}")
        return self


class Objective(Section):
    mean: Annotated[dict[str, Positive], Field(min_length=1)]
    """Logged metrics, each with its weight. A task's name stands for its headline metric."""
    relative_to: dict[str, Positive | Location] = Field(default_factory=dict)
    """Each metric's single-task baseline, as a number or that run's folder. The mean is then of the ratios."""


class Sweep(Section):
    name: FolderName = "sweep"
    """Names the folder and the MLflow parent run. By default the file's name."""
    recipe: Any
    """A path, the name of a shipped recipe, or a recipe's keys."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Dotted recipe keys that apply to every trial."""
    space: Annotated[dict[str, Range], Field(min_length=1)]
    """The search space: dotted recipe keys, each with its range."""
    metric: Objective = Field("val/score", validate_default=True)
    """What trials are compared by, at their last validation: a logged metric, or a weighted mean."""
    mode: Literal["max", "min"] | None = None
    """Whether to maximise or minimise it: by default `min` for losses and errors, else `max`."""
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    """How many trials, rounded up to whole grids: by default 8. With only grids, each point runs once."""
    search: Literal["random", "optuna"] = "random"
    """The search algorithm. `optuna` uses finished trials to choose the next."""
    scheduler: Literal["none", "asha", "pbt"] = "none"
    """At validations, `asha` stops the worse trials early, and `pbt` replaces them with mutated better ones."""
    workers: Count = 1
    """Workers per trial."""
    concurrency: Count | None = None
    """The maximum number of trials at once. By default as many as the cluster holds."""

    @field_validator("metric", mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"mean": {given: 1}}
        is_bare_mean = isinstance(given, dict) and given.keys().isdisjoint(Objective.model_fields)
        return {"mean": given} if is_bare_mean else given

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.trial_count > MAX_TRIALS:
            raise ValueError(f"the grids make {self.trial_count:,} trials, and the limit is {MAX_TRIALS:,}")
        if self.scheduler == "pbt" and self.search != "random":
            raise ValueError("pbt does its own searching, by mutation; use search: random")
        if self.scheduler == "pbt" and self.trial_count < 2:
            raise ValueError("pbt needs at least 2 trials, to clone one from another")
        return self

    @property
    def trial_count(self) -> int:
        grids = [searched.grid for searched in self.space.values() if searched.grid]
        points = math.prod(map(len, grids))
        repeats = 1 if len(grids) == len(self.space) else math.ceil((self.trials or 8) / points)
        return points * repeats


@dataclass(frozen=True)
class LoadedSweep:
    sweep: Sweep
    recipe: Recipe
    """With the overrides, and with its paths made absolute."""


def load_sweep(source: Source, overrides: Overrides = ()) -> LoadedSweep:
    """An override sets the sweep if it has that key. Otherwise, or with the prefix `recipe.`, it sets the recipe."""
    keys, folder, origin = read_keys(source, "tune_configs")
    recipe_overrides = {}
    for key, value in parse_overrides(overrides).items():
        head, _, rest = key.partition(".")
        if head in ("recipe", "overrides") and rest:
            recipe_overrides[rest] = value
        elif head == "space" and rest:
            keys["space"] = {**(keys.get("space") or {}), rest: value}
        elif head in Sweep.model_fields:
            set_key(keys, key, value)
        else:
            recipe_overrides[key] = value
    if isinstance(keys.get("space"), dict):  # `space.some.key=null` takes a key out of the search
        keys["space"] = {key: value for key, value in keys["space"].items() if value is not None}
    sweep = validated(Sweep, keys, origin)
    if not isinstance(sweep.recipe, str | dict | os.PathLike):
        raise InputError(f"{origin}: recipe: expected a path, a name or a recipe's keys")
    source = sweep.recipe if isinstance(sweep.recipe, dict) else files.find(sweep.recipe, "tasks", [folder.parent])
    recipe = load_recipe(source, flatten(sweep.overrides) | recipe_overrides)
    if searched := sorted(recipe_overrides.keys() & sweep.space.keys()):
        raise InputError(f"{searched[0]} is searched, so it cannot be set. To fix it, add space.{searched[0]}=null")
    return LoadedSweep(sweep, recipe)
