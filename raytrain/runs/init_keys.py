"""The keys that a user gives `init`. Those under `data` decide how a folder is read, so they are needed first."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raytrain import registry
from raytrain.errors import InputError, suggest
from raytrain.recipe.fields import WrittenNumber, flatten
from raytrain.recipe.loading import Overrides, apply_changes, load_recipe, parse_overrides, set_key
from raytrain.recipe.schema import Recipe
from raytrain.recipe.sharing import INPUT_KEYS

_SECTION = re.compile(r"data|tasks(\.[^.]+(\.data)?)?")


class GivenKeys:
    def __init__(self, overrides: Overrides, task_type: str | None) -> None:
        self._keys = dict(_opened(parse_overrides(overrides)))
        self._type = self._keys.pop("type", task_type)
        self._used: set[str] = set()
        own_types = [value for key, value in self._keys.items() if re.fullmatch(r"tasks\.[^.]+\.type", key)]
        for kind in (self._type, *own_types):
            if kind is not None and str(kind) not in registry.TASK_TYPES:
                raise InputError(f"--type: '{kind}' is none of {', '.join(registry.TASK_TYPES)}")
        if key := next((key for key in self._keys if re.fullmatch(r"(tasks\.[^.]+\.)?(data\.)?root", key)), None):
            raise InputError(f"{key}: give init the folder as an argument")
        _refuse_unknown([key for key in self._keys if key.partition(".")[0] not in Recipe.model_fields])

    def type_of(self, task: str) -> str | None:
        return self._keys.get(f"tasks.{task}.type", self._type)

    def leaves_out(self, task: str) -> bool:
        if self._keys.get(f"tasks.{task}", ...) is not None:
            return False
        self._used.add(f"tasks.{task}")
        return True

    def data_key(self, task: str, key: str) -> Any:
        """For one that is needed before the format is known."""
        forms = (f"tasks.{task}.data.{key}", f"data.{key}", key)
        return next((self._keys[form] for form in forms if form in self._keys), None)

    def data_keys(self, task: str, format: str) -> dict[str, Any]:
        fields, keys = _fields(registry.format_class(format)), dict[str, Any]()
        for prefix in ("", "data.", f"tasks.{task}.data."):
            for key in (key for key in self._keys if key.startswith(prefix)):
                name = key.removeprefix(prefix)
                if name.partition(".")[0] in fields or prefix.startswith("tasks."):
                    self._used.add(key)
                    set_key(keys, name, _as_written(name, self._keys[key]))
        return keys

    def task_key(self, task: str, key: str) -> dict[str, Any]:
        """Of a section, such as `columns`."""
        keys: dict[str, Any] = {}
        for given, value in self._keys.items():
            if f"{given.removeprefix(f'tasks.{task}.')}.".startswith(f"{key}."):
                set_key(keys, given.removeprefix(f"tasks.{task}."), value)
        return section if isinstance(section := keys.get(key), dict) else {}

    def applied(self, keys: dict[str, Any]) -> dict[str, Any]:
        """A recipe's keys, with those that reading the data has not used."""
        changes = [
            (dotted, value)
            for key, value in self._keys.items()
            if key not in self._used
            for dotted in _places(key, keys)
        ]
        if changes:
            # A path on the command line counts from here, and one in the recipe from its folder.
            resolved = list(flatten(load_recipe(keys, dict(changes)).as_dict()).values())
            paths = {value for _, value in changes if isinstance(value, str) and os.path.abspath(value) in resolved}
            changes = [
                (key, os.path.abspath(value) if isinstance(value, str) and value in paths else value)
                for key, value in changes
            ]
            apply_changes(keys, changes, Path.cwd())
        return keys


def _opened(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Sections of tasks and their data, as dotted keys."""
    for key, value in keys.items():
        if isinstance(value, dict) and _SECTION.fullmatch(f"{prefix}{key}"):
            yield from _opened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _fields(section: Any) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()]


def _as_written(key: str, value: Any) -> Any:
    """`val=2.10` names a folder."""
    return str(value) if isinstance(value, WrittenNumber) and key in ("train", "val", "images", "exclude") else value


def _refuse_unknown(keys: list[str]) -> None:
    """Before any data is read, where a misspelt key would seem to have no effect."""
    if not keys:
        return
    of_data = {name for format in registry.FORMATS for name in _fields(registry.format_class(format))}
    of_tasks = {name for kind in registry.TASK_TYPES for name in _fields(registry.task_spec_class(kind))}
    for key in keys:
        known = of_data if key.startswith("data.") else {*of_data, *of_tasks, *Recipe.model_fields}
        if (name := key.removeprefix("data.").partition(".")[0]) not in known - {"data"}:
            raise InputError(f"{key}: unknown key; {suggest(name, known)}")


def _places(key: str, recipe: Mapping[str, Any]) -> list[str]:
    """The dotted keys of a recipe that a given key stands for."""
    head, tasks = key.partition(".")[0], recipe["tasks"]
    if head == "tasks" and (name := [*key.split("."), ""][1]) not in tasks:
        raise InputError(f"{key}: there is no task '{name}'; {suggest(name, tasks)}")
    if head in Recipe.model_fields:
        return [key]
    places = [
        f"inputs.{task['input']}.{key}" if head in INPUT_KEYS and "input" in task else f"tasks.{name}.{key}"
        for name, task in tasks.items()
        if head != "data" and head in _fields(registry.task_spec_class(task["type"]))
    ]
    if not places:
        found = ", ".join(dict.fromkeys(f"{task['type']} from {task['data']['format']}" for task in tasks.values()))
        raise InputError(f"{key}: none of the tasks that were found has this key. They are {found}")
    return list(dict.fromkeys(places))
