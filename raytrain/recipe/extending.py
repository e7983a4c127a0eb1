"""`extends`: a recipe that gives only what differs from another."""

from typing import Any


def merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Sections are joined key by key. A list or a schedule is one value, and `null` takes a key or a task away."""
    if own.keys() & {"steps", "epochs"}:  # a new length replaces the old, in either unit
        own = {"steps": None, "epochs": None} | own
    return _joined(base, own)


def _joined(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    keys = dict(base)
    for key, value in own.items():
        if value is None:
            keys.pop(key, None)
        elif _is_section(value) and _is_section(before := keys.get(key)) and not _is_other_kind(key, before, value):
            keys[key] = _joined(before, value)  # type: ignore[arg-type]
        else:
            keys[key] = value
    return keys


def _is_section(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(key, str) for key in value)


def _is_other_kind(key: str, before: Any, after: dict[str, Any]) -> bool:
    """Another format's or network's keys mean nothing to this one."""
    kind = {"data": "format", "encoder": "model"}.get(key)
    return kind in after and after[kind] != before.get(kind)
