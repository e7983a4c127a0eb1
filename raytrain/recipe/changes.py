"""Which differences between two recipes still let one continue the other's run."""

from typing import Any

from raytrain.errors import InputError, some
from raytrain.recipe import yaml_text
from raytrain.recipe.fields import flatten
from raytrain.recipe.schema import Recipe

# These leave the weights alone. The length does not, and `refuse_changes` lets it rise only.
_FREE = (
    *("name", "every", "keep_checkpoints", "cache_gb", "tracking", "cluster", "python_path", "warm_start"),
    *("steps", "epochs", "validation.patience", "optimizer.max_skipped", "gpu", "profile"),
)
# A run goes on across these changes: from an earlier default to the present one, or to a key that states what it did.
_CONTINUED = {
    "max_boxes": (100, None),
    "augment.flip": (0.5, "auto"),
    "data.ignore": (None, 255),
    "data.stretch_masks": (None, True),
    "data.slots": (None, 4),
}


def is_free(key: str) -> bool:
    return f"{key}.".startswith(tuple(f"{free}." for free in _FREE))


def fixed_keys(recipe: Recipe) -> dict[str, Any]:
    """The dotted keys that hold for the whole of a run, as `recipe.yaml` stores them."""
    stored = flatten(yaml_text.parse(recipe.as_yaml(), "the recipe"))
    return {key: value for key, value in stored.items() if not is_free(key)}


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    changed = [key for key in before | after if not _continues(key, before.get(key), after.get(key))]
    return [f"{key} was {before.get(key)} and is now {after.get(key)}" for key in changed]


def _continues(key: str, old: Any, new: Any) -> bool:
    task_key = key.split(".", 2)[-1] if key.startswith("tasks.") else ""
    if task_key == "positive" and old and new:  # dropping a label that samples have shows in the data's fingerprint
        return set(new) <= set(old)
    return bool(old == new or _CONTINUED.get(task_key) == (old, new))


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
