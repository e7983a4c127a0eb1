"""The keys whose defaults depend on the data. Until that has been read they are open, and are written as `auto`."""

from collections.abc import Iterable, Iterator
from typing import Any

from raytrain.recipe.fields import section_of

AUTO = "auto"
KeyPath = tuple[str, ...]
_OF_THE_RUN = (("freeze",), ("balance", "method"), ("optimizer", "clip"), ("optimizer", "multipliers"))
_OF_AN_INPUT = (("size",), ("fit",), ("batch",), ("augment",), ("augment", "mosaic"))
_STEPS_UNTIL_CHOSEN = 300


def without_open_keys(given: dict[str, Any]) -> tuple[dict[str, Any], frozenset[KeyPath]]:
    """A copy in which those take their fields' defaults for now, and which they are."""
    keys, found = _copied(given), set[KeyPath]()
    for path in _candidates(keys):
        section: Any = keys
        for name in path[:-1]:
            section = (section.get(name) or {}) if isinstance(section, dict) else None
        if isinstance(section, dict) and section.get(path[-1], AUTO) == AUTO:
            section.pop(path[-1], None)
            found.add(path)
    if keys.get("epochs") is None and keys.get("steps") in (None, AUTO):
        keys["steps"] = _STEPS_UNTIL_CHOSEN
        found.add(("steps",))
    return keys, frozenset(found)


def with_open_keys(keys: dict[str, Any], paths: Iterable[KeyPath]) -> dict[str, Any]:
    for *parents, name in sorted(paths, key=len, reverse=True):
        section = keys
        for parent in parents:
            section = section[str(parent)]
        section[name] = AUTO
    return keys


def _candidates(keys: dict[str, Any]) -> Iterator[KeyPath]:
    yield from _OF_THE_RUN
    for name in section_of(keys, "inputs"):
        yield from (("inputs", name, *path) for path in _OF_AN_INPUT)
    for name, task in section_of(keys, "tasks").items():
        yield "tasks", name, "weight"
        if isinstance(task, dict) and task.get("input") is None:
            yield from (("tasks", name, *path) for path in _OF_AN_INPUT)


def _copied(value: Any) -> Any:
    return {key: _copied(inner) for key, inner in value.items()} if isinstance(value, dict) else value
