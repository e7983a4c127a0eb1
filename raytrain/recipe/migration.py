"""Brings a stored recipe into the present: keys that came after it, defaults that changed, and folders that moved."""

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain.recipe.updating import WEIGHT_DECAYS

# By the end of a key: its default, and the one of format 1.
_CHANGED_DEFAULTS = {
    ".data.hold_out": ("by_name", "shuffled"),
    ".data.stretch_masks": (None, True),
    ".max_boxes": (None, 100),
    ".augment.flip": ("auto", 0.5),
}
_FILLED_IN_LATER = ("validation.mode", ".optimizer.weight_decay")
_FOLDERS_ABOVE_A_CHECKPOINT = 7


def added_since_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that a stored recipe lacks, with the values that say what it did."""
    added: dict[str, Any] = {}
    for key, value in stored.items():
        if key.endswith(".data.format"):
            added[key.replace(".data.format", ".data.hold_out")] = "shuffled"
            added |= {key.replace(".data.format", ".data.stretch_masks"): True} if value == "mask_folder" else {}
        if key.startswith("tasks.") and key.endswith(".optimizer.type"):
            shared_type, shared = stored["optimizer.type"], stored["optimizer.weight_decay"]
            inherited = WEIGHT_DECAYS[shared_type] if shared is None else shared
            added[key.removesuffix("type") + "weight_decay"] = None if value in (None, shared_type) else inherited
    return {key: value for key, value in added.items() if key not in stored}


def defaults_to_keep(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that `given` leaves at their defaults, and for which a run that it continues had others."""

    def is_kept(key: str) -> bool:
        changed = any(
            key.endswith(end) and (given[key], stored[key]) == pair for end, pair in _CHANGED_DEFAULTS.items()
        )
        return changed or (key.endswith(_FILLED_IN_LATER) and given[key] is None and stored[key] is not None)

    return {key: stored[key] for key in given if key in stored and is_kept(key)}


def is_gone(path: Any) -> bool:
    return isinstance(path, str) and os.path.isabs(path) and not os.path.exists(path)


def moved_paths(stored: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """When a folder with both the data and the file `origin` was moved or renamed: the dotted keys that follow it."""
    roots = (Path(value) for key, value in stored.items() if key.endswith(".data.root") and is_gone(value))
    if (move := next(filter(None, (_move_of(root, Path(origin)) for root in roots)), None)) is None:
        return {}
    old, new = move
    _say_once(f"The data is no longer in {old}, so it is taken from {new}.")

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        return str(new / Path(value).relative_to(old)) if is_gone(value) and Path(value).is_relative_to(old) else value

    return {key: moved(value) for key, value in stored.items() if moved(value) != value}


@functools.cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr)


def _move_of(root: Path, origin: Path) -> tuple[Path, Path] | None:
    """The longest end of the old path that is found in a folder above `origin`."""
    above = origin.parents[:_FOLDERS_ABOVE_A_CHECKPOINT] if origin.is_absolute() else ()
    pairs = ((old, new) for old in reversed(root.parents) if not old.exists() for new in above)
    return next(((old, new) for old, new in pairs if (new / root.relative_to(old)).exists()), None)
