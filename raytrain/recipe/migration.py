"""Migrates a stored recipe: keys that were added since, defaults that changed, and folders that moved."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from raytrain.recipe.fields import without_part_index
from raytrain.recipe.updating import WEIGHT_DECAYS

_PHOTOS_NOT_READ = ["*.heic", "*.heif", "*.hif", "*.mpo"]
# A key's suffix, its current default, and that of format 1.
_CHANGED_DEFAULTS: tuple[tuple[str, Any, Any], ...] = (
    (".data.hold_out", "by_name", "shuffled"),
    (".data.legacy_layout", None, True),
    (".data.stretch_masks", None, True),
    (".data.keep_group_category", None, True),
    (".data.class_names", True, False),
    (".data.exclude", [], _PHOTOS_NOT_READ),
    (".max_boxes", None, 100),
    (".shown_score", None, 0.4),
    (".headline", "ap", "ap50"),
    (".augment.flip", "auto", 0.5),
    (".augment.scale", (0.9, 1.3), [0.7, 1.6]),
    (".augment.shift", (0.05, 0.05), [0.1, 0.1]),
    (".augment.brightness", 0.08, 0.15),
    (".augment.contrast", 0.2, 0.4),
    (".augment.saturation", (0.2, 0.2), [0.5, 0.5]),
    (".augment.hue", 0.02, 0.1),
    (".head", "aligned", "pyramid"),
    (".finest_stride", 4, 8),
    (".loss_stride", 2, 1),
    (".class_weights", "balanced", None),
    (".dice", 1, 0),
    (".score_at", "labels", "input"),
    (".clip", 4, 8),
    (".stride", 8, 4),
    (".width", 64, 128),
    (".width", 16, 32),
    (".descriptor", "l2net", "lift"),
    (".loss", "hardest", "triplet"),
)
_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "coco": {"keep_group_category": True},
    "image_folder": {"exclude": _PHOTOS_NOT_READ},
    "mask_folder": {"exclude": _PHOTOS_NOT_READ, "stretch_masks": True},
    "parquet": {"class_names": False},
    "photos": {"exclude": _PHOTOS_NOT_READ},
    "yolo": {"exclude": _PHOTOS_NOT_READ},
}
# By a key that every such task has, whatever its type is called. A sweep's ledger is compared without defaults.
_BESIDE: dict[str, dict[str, Any]] = {
    "augment.flip": {
        "fit": "stretch",
        "augment.mosaic": 0,
        "augment.mixup": 0,
        "augment.cutmix": 0,
        "augment.mix_until": 0.8,
    },
    "shown_score": {"headline": "ap50", "balance": 0.5},
    "divide_by": {"loss_stride": 1, "dice": 0, "tversky": 0, "tversky_miss": 0.7, "score_at": "input"},
    "longest_side": {"keypoint_networks": "lift", "equal_counts": False},
}
_FILLED_IN_LATER = ("validation.mode", "optimizer.lr", ".optimizer.weight_decay")
_FOLDERS_ABOVE_A_CHECKPOINT = 7


def added_since_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that a stored recipe lacks, with values that keep its behaviour."""
    added: dict[str, Any] = {}
    for key, value in stored.items():
        prefix = key.removesuffix("format")
        if key.endswith(".data.format") and f"{prefix}hold_out" not in stored:
            of_data = {"hold_out": "shuffled", "legacy_layout": True} | _OF_FORMAT_1.get(value, {})
            added |= {prefix + name: kept for name, kept in of_data.items()}
        for marker, kept in _BESIDE.items():
            if key.endswith(f".{marker}"):
                added |= {key.removesuffix(marker) + name: old for name, old in kept.items()}
        if key.startswith("tasks.") and key.endswith(".optimizer.type"):
            shared_type, shared_decay = stored["optimizer.type"], stored["optimizer.weight_decay"]
            inherited = WEIGHT_DECAYS[shared_type] if shared_decay is None else shared_decay
            added[key.removesuffix("type") + "weight_decay"] = None if value in (None, shared_type) else inherited
    return {key: value for key, value in added.items() if key not in stored}


def defaults_to_keep(stored: Mapping[str, Any], given: Mapping[str, Any], open_keys: Set[str]) -> dict[str, Any]:
    """The dotted keys that `given` leaves open or at their defaults, where the resumed run had other values."""

    def is_kept(key: str) -> bool:
        values = [given[key], stored[key]]
        changed = any(key.endswith(suffix) and values == defaults for suffix, *defaults in _CHANGED_DEFAULTS)
        # A dataset's name comes from its folder's, and its scores go on under that name when it has moved.
        is_part_name = re.search(r"\.data\.\d+\.name$", key) is not None
        has_moved = is_part_name and is_gone(stored.get(f"{key.removesuffix('name')}root"))
        return (
            changed or has_moved or (key.endswith(_FILLED_IN_LATER) and given[key] is None and stored[key] is not None)
        )

    chosen = {
        key: value for key, value in stored.items() if f"{key}.".startswith(tuple(f"{name}." for name in open_keys))
    }
    return chosen | {key: stored[key] for key in given if key in stored and is_kept(key)}


def is_gone(path: Any) -> bool:
    return isinstance(path, str) and os.path.isabs(path) and not os.path.exists(path)


def moved_paths(stored: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The dotted keys to update, if a folder that holds both the data and the file `origin` was moved or renamed."""
    roots = (Path(value) for key, value in stored.items() if _is_root(key) and is_gone(value))
    moves = (move for root in roots for move in _moves_of(root, Path(origin)))
    if (move := next(moves, None)) is None:
        return {}
    old, new = move
    _say_once(f"The data is no longer in {old}, so it is taken from {new}.")

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        return str(new / Path(value).relative_to(old)) if is_gone(value) and Path(value).is_relative_to(old) else value

    return {key: moved(value) for key, value in stored.items() if moved(value) != value}


def _is_root(key: str) -> bool:
    return without_part_index(key).endswith(".data.root")


@functools.cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr)


def _moves_of(root: Path, origin: Path) -> Iterator[tuple[Path, Path]]:
    """Old and new folders, where a tail of `root` exists in a folder above `origin`. The longest tail comes first."""
    above = origin.parents[:_FOLDERS_ABOVE_A_CHECKPOINT] if origin.is_absolute() else ()
    pairs = ((old, new) for old in reversed(root.parents) if not old.exists() for new in above)
    return ((old, new) for old, new in pairs if (new / root.relative_to(old)).exists())
