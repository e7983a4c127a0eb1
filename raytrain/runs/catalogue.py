"""`list` and `schema`: what can be named in a recipe or on the command line."""

import importlib
import itertools
from pathlib import Path
from typing import Any

from raytrain import registry
from raytrain.errors import InputError, suggest
from raytrain.recipe import files
from raytrain.recipe.json_schema import recipe_schema
from raytrain.storage import StoragePath
from raytrain.tracking.display import Display

_FOLDERS = {"recipes": "tasks", "datasets": "datasets", "sweeps": "tune_configs"}
_KINDS = ("types", "formats", *_FOLDERS)


def catalogue(kind: str | None = None, *, quiet: bool = False) -> dict[str, dict[str, str]]:
    """The task types, formats, recipes, datasets and sweeps, or one `kind` of those: each name with its description."""
    if kind and kind not in _KINDS:
        raise InputError(f"there is no list of '{kind}'; {suggest(kind, _KINDS)}")
    catalogues = {name: _entries(name) for name in ([kind] if kind else _KINDS)}
    display = Display(quiet)
    for name, entries in catalogues.items():
        display.table([name, ""], list(entries.items()))
        display.say("")
    return catalogues


def schema() -> dict[str, Any]:
    """The JSON Schema of recipes."""
    return recipe_schema()


def _entries(kind: str) -> dict[str, str]:
    if kind == "types":
        return {name: _summary(f"raytrain.tasks.{name}") for name in registry.TASK_TYPES}
    if kind == "formats":
        return {name: _summary(registry.format_class(name).__module__) for name in registry.FORMATS}
    paths = [path for root in (files.SHIPPED, Path.cwd()) for path in (root / _FOLDERS[kind]).glob("[!.]*.y*ml")]
    return dict(sorted({path.stem: _first_comment(path) for path in paths}.items()))


def _summary(module: str) -> str:
    return str(importlib.import_module(module).__doc__).partition("\n")[0]


def _first_comment(path: Path) -> str:
    lines = itertools.takewhile(lambda line: line.startswith("#"), StoragePath.parse(path).read_text().splitlines())
    return " ".join(line.lstrip("# ") for line in lines if "yaml-language-server" not in line)
