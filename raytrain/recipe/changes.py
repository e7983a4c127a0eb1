"""Which recipe keys may change when a run is resumed."""

from collections.abc import Mapping
from typing import Any

from raytrain.errors import InputError, some
from raytrain.recipe import yaml_text
from raytrain.recipe.fields import flatten, with_parts_flattened, without_part_index
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.migration import defaults_to_keep, is_gone
from raytrain.recipe.schema import Recipe

# These do not affect the weights, except for the length, which `refuse_changes` lets only rise.
_FREE = (
    *("name", "every", "keep_checkpoints", "cache_gb", "tracking", "cluster", "python_path", "warm_start"),
    *("steps", "epochs", "validation.patience", "validation.target", "optimizer.max_skipped", "gpu", "profile"),
)


def is_free(key: str) -> bool:
    return f"{key}.".startswith(tuple(f"{free}." for free in _FREE))


def fixed_keys(recipe: Recipe) -> dict[str, Any]:
    """The dotted keys that cannot change during a run, as `recipe.yaml` stores them."""
    stored = with_parts_flattened(flatten(yaml_text.parse(recipe.as_yaml(), "the recipe")))
    return {key: value for key, value in stored.items() if not is_free(key)}


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    changed = [key for key in before | after if not _is_compatible(key, before.get(key), after.get(key))]
    return [f"{key} was {before.get(key)} and is now {after.get(key)}" for key in changed]


def _is_compatible(key: str, old: Any, new: Any) -> bool:
    """Data may move, since a checkpoint knows its samples. `ignore: 255` only spells out the default."""
    states_the_default = without_part_index(key).endswith(".data.ignore") and (old, new) == (None, 255)
    return bool(old == new or is_gone(old) or states_the_default)


def continuing(recipe: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """The recipe with the defaults that a run began with. `stored` are that run's dotted keys."""
    given = with_parts_flattened(flatten(recipe.as_dict()))
    kept = defaults_to_keep(with_parts_flattened(stored), given, recipe.open_keys)
    return load_recipe(recipe, kept) if kept else recipe


def refuse_changes(stored: Recipe, given: Recipe, where: object) -> None:
    before, after = fixed_keys(stored), fixed_keys(given)
    if list(stored.tasks) != list(given.tasks):
        before, after = {"tasks": list(stored.tasks)}, {"tasks": list(given.tasks)}
    changes = differences(before, after)
    for key in ("steps", "epochs"):
        old, new = getattr(stored, key), getattr(given, key)
        if old and new and new < old:
            changes.append(f"{key} was {old:g} and may only rise, not fall to {new:g}")
    if changes:
        raise InputError(
            f"{where} holds a run of another recipe: {some(changes, separator='; ')}. "
            f"Choose another --out, or continue it as it was with: raytrain resume {where}"
        )
