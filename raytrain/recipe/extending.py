"""`extends`: a recipe that gives only what differs from another."""

from typing import Any

from raytrain.recipe.fields import is_section


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Sections are merged key by key. A list or a schedule is replaced whole, and `null` removes a key or a task."""
    if changes.keys() & {"steps", "epochs"}:  # a new length replaces the old, in either unit
        changes = {"steps": None, "epochs": None} | changes
    return _merged_section(base, changes)


def _merged_section(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    keys = dict(base)
    for key, value in changes.items():
        if value is None:
            keys.pop(key, None)
        elif is_section(value) and is_section(before := keys.get(key)) and not _is_other_kind(key, before, value):
            keys[key] = _merged_section(before, value)
        else:
            keys[key] = value
    return keys


def _is_other_kind(key: str, before: Any, after: dict[str, Any]) -> bool:
    """The keys of one format or encoder mean nothing to another."""
    kind = {"data": "format", "encoder": "model"}.get(key)
    return kind in after and after[kind] != before.get(kind)
