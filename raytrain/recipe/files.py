"""Finds and reads recipes, dataset definitions and sweeps, by path or by the name of a shipped file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytrain.errors import InputError, suggest
from raytrain.recipe import yaml_text
from raytrain.storage import StoragePath

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the folders inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def find(name: "str | os.PathLike[str]", kind: str, beside: Sequence[Path] = (), unless: Sequence[str] = ()) -> Path:
    """The file at the path `name`, or else the one of that name in a folder called `kind`, but none of `unless`."""
    folders = [parent / kind for parent in (*beside, Path.cwd(), SHIPPED)]
    given = Path(getattr(name, "folder", ""), os.path.expanduser(str(name).replace("\\", "/")))
    candidates = [given, *(Path(f"{given}{suffix}") for suffix in (".yaml", ".yml") if unless)]
    candidates += [folder / f"{name}{suffix}" for folder in folders for suffix in (".yaml", ".yml", "")]
    found = [path.absolute() for path in candidates if path.is_file()]
    excluded = {Path(path).resolve() for path in unless}
    if usable := [path for path in found if path.resolve() not in excluded]:
        return usable[0]
    if found:
        raise InputError(f"{found[0]} extends itself: {' extends '.join([*unless, str(name)])}")
    known = {path.stem for folder in folders for path in folder.glob("*.y*ml")}
    raise InputError(f"'{name}' is neither a file nor a name in {kind}/; {suggest(str(name), known)}")


def read(path: Path) -> dict[str, Any]:
    """A YAML file's keys. A shipped file cannot know where the data is, so its paths are relative to the cwd."""
    yaml_text.refuse_longer(path.stat().st_size / 4, path)  # a character is at most 4 bytes
    is_shipped = path.resolve().parent in [SHIPPED / kind for kind in ("tasks", "datasets", "tune_configs")]
    keys = yaml_text.parse_keys(StoragePath.parse(path).read_text(), str(path), "" if is_shipped else str(path.parent))
    if not isinstance(keys, dict):
        raise InputError(f"{path} should hold lines of `key: value`")
    return keys
