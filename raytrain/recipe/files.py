"""Finds and reads recipes, dataset definitions and sweeps, by path or by the name of a shipped file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytrain.errors import InputError, suggest
from raytrain.recipe import yaml_text
from raytrain.storage import Place

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the folders inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def find(name: "str | os.PathLike[str]", kind: str, beside: Sequence[Path] = ()) -> Path:
    """The file at the path `name`, or else the one of that name in a folder called `kind`."""
    folders = [place / kind for place in (*beside, Path.cwd(), SHIPPED)]
    candidates = [Path(getattr(name, "folder", ""), os.path.expanduser(name))]
    candidates += [folder / f"{name}{suffix}" for folder in folders for suffix in (".yaml", ".yml", "")]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.absolute()
    known = {path.stem for folder in folders for path in folder.glob("*.y*ml")}
    raise InputError(f"'{name}' is neither a file nor a name in {kind}/; {suggest(str(name), known)}")


def read(path: Path) -> dict[str, Any]:
    """The keys in a YAML file. A shipped file cannot know where data lies, so its paths count from here."""
    if path.stat().st_size > 4 * yaml_text.MAX_CHARACTERS:
        raise InputError(f"{path} is longer than {yaml_text.MAX_CHARACTERS:,} characters")
    shipped = path.resolve().parent in [SHIPPED / kind for kind in ("tasks", "datasets", "tune_configs")]
    keys = yaml_text.parse(Place.parse(path).read_text(), str(path), "" if shipped else str(path.parent))
    if not isinstance(keys, dict):
        raise InputError(f"{path} should hold lines of `key: value`")
    return keys
