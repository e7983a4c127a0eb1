"""A file, a name or a mapping, with overrides, becomes a validated `Recipe`."""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from raytrain.errors import InputError, some, suggest
from raytrain.recipe import files, trust, yaml_text
from raytrain.recipe.extending import merged
from raytrain.recipe.fields import Section, absolute, flatten, plain_numbers, section_of, with_parts_flattened
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.migration import added_since_format_1, moved_paths
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import DataSpec
from raytrain.storage import moved_into_job

Source = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
S = TypeVar("S", bound=Section)
_MAX_EXTENDED = 16

# Sections that may be written as a bare value, and the key that the value stands for.
SHORT_FORMS = {
    "encoder": "model",
    "optimizer": "type",
    "selection": "policy",
    "warm_start": "source",
    "balance": "method",
}
# Sections whose keys are the user's names. In an override, `null` removes such an entry.
_NAMED_BY_MODULE = ("multipliers", "penalties")
_NAMED_ENTRIES = (
    "tasks",
    "inputs",
    "streams",
    "stages",
    "weights",
    "joint_weights",
    "classes",
    "replace",
    "rename",
    *_NAMED_BY_MODULE,
)


class StoredKeys(dict[str, Any]):
    """The recipe in a run, a checkpoint or an export. It may be someone else's, so `load_recipe` lets it use only the
    code that the user trusts."""

    def __init__(self, text: str, origin: str) -> None:
        keys = yaml_text.parse(moved_into_job(text), origin)
        # raytrain stores a recipe resolved. Either of these would bring in keys that nobody has checked.
        if not (isinstance(keys, dict) and section_of(keys, "tasks")) or keys.get("extends") or keys.get("stages"):
            raise InputError(f"{origin} is damaged: it does not hold a recipe as raytrain stores it")
        _expand(keys, Path.cwd())
        dotted = with_parts_flattened(flatten(keys))
        for key, value in (added_since_format_1(dotted) | moved_paths(dotted, origin)).items():
            set_key(keys, key, value)
        super().__init__(keys)
        self.origin = origin


def load_recipe(
    source: Source | Recipe,
    overrides: Overrides = (),
    origin: str = "",
    stage: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Recipe:
    """`stage` is one stage's changes, applied before the overrides. `trust_code` lets `StoredKeys` import code."""
    keys, folder, source_name = read_keys(source.as_dict() if isinstance(source, Recipe) else source, "tasks")
    keys, folders = _extended(keys, folder, [source_name])
    changes = [*(stage or {}).items(), *parse_overrides(overrides).items()]
    if stage is not None:
        changes.append(("stages", {}))
    apply_changes(keys, changes, folder)
    if isinstance(source, StoredKeys) and not trust_code:
        _make_trusted_importable(keys, source, overrides_python_path="python_path" in dict(changes))
        recipe = validated(Recipe, keys, origin or source_name)
    else:
        _make_importable(keys, folders)
        recipe = validated(Recipe, keys, origin or source_name)
        trust.remember(keys)
    recipe.encoder.options = plain_numbers(recipe.encoder.options)
    return recipe


def apply_changes(keys: dict[str, Any], changes: Sequence[tuple[str, Any]], folder: Path) -> None:
    """Set dotted keys in place. Names of datasets count from `folder`."""
    _expand(keys, folder)
    for key, value in changes:
        if key in ("steps", "epochs") and value is not None:  # a new length replaces the old, in either unit
            keys.update(steps=None, epochs=None)
        set_key(keys, key, value)
        _expand(keys, folder)
    _drop_removed(keys)


def _extended(keys: dict[str, Any], folder: Path, chain: list[str]) -> tuple[dict[str, Any], list[Path]]:
    """The keys merged over the recipes that they extend, and the folders of all those recipes."""
    _expand(keys, folder)
    if (name := keys.pop("extends", None)) is None:
        return keys, [folder]
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{chain[-1]}: extends: expected one recipe's path or name, not {name!r}")
    path = files.find(name, "tasks", [folder.parent], unless=chain).resolve()
    if len(chain) > _MAX_EXTENDED:
        raise InputError(f"{chain[0]}: extends: more than {_MAX_EXTENDED} recipes extend one another")
    base, folders = _extended(files.read(path), path.parent, [*chain, str(path)])
    return merged(base, keys), [folder, *folders]


def load_stages(source: Source | Recipe, overrides: Overrides = ()) -> dict[str, Recipe]:
    """Each stage as a complete recipe; empty for a recipe without stages."""
    stages = load_recipe(source, overrides).stages
    return {name: load_recipe(source, overrides, f"stage {name}", flatten(keys)) for name, keys in stages.items()}


def read_keys(source: Source, kind: str) -> tuple[dict[str, Any], Path, str]:
    """The keys of a recipe or sweep, the folder they came from, and what errors call them."""
    if isinstance(source, Mapping):
        return _unshared(source), Path.cwd(), source.origin if isinstance(source, StoredKeys) else "the given keys"
    path = files.find(source, kind)
    return {"name": path.stem, **files.read(path)}, path.parent, str(path)


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return _unshared(overrides)
    parsed = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = override.partition("=")
        if not (key and equals):
            raise InputError(f"'{override}' is not an override; write key=value, such as optimizer.lr=1e-3")
        parsed[key.strip()] = yaml_text.parse_keys(value, f"the value of {key}")
    return parsed


def set_key(keys: dict[Any, Any], dotted: str, value: Any, section: str = "") -> None:
    """Set a dotted key in place. `section` is the key that `keys` is nested under."""
    by_text = {str(key): key for key in keys}  # a name may have been read as a number
    parent, _, rest = dotted.partition(".")
    if rest and dotted not in by_text and section not in _NAMED_BY_MODULE:  # module names hold dots themselves
        key = by_text.get(parent, parent)
        if key == "data" and isinstance(keys.get(key), list):
            _set_in_parts(keys[key], rest, value)
            return
        if not isinstance(keys.get(key), dict):
            keys[key] = {}
        set_key(keys[key], rest, value, "" if section in _NAMED_ENTRIES else parent)
    elif value is None and section in _NAMED_ENTRIES:
        if dotted not in by_text:
            raise InputError(f"{section}.{dotted}=null: there is no such entry to remove; {suggest(dotted, by_text)}")
        keys[by_text[dotted]] = _Removed()
    else:
        keys[by_text.get(dotted, dotted)] = value


def _set_in_parts(parts: list[Any], dotted: str, value: Any) -> None:
    """A key that starts with a dataset's index is for that one. One that fits any dataset may be set for all."""
    index, _, rest = dotted.partition(".")
    if index.isdecimal() and int(index) < len(parts) and not rest:
        parts[int(index)] = _Removed() if value is None else value
        return
    if index.isdecimal() and int(index) < len(parts):
        chosen = [parts[int(index)]]
    elif dotted != "format" and dotted in (*DataSpec.model_fields, "val"):
        chosen, rest = parts, dotted
    else:
        raise InputError(
            f"data.{dotted}: data is a list, so say which of its datasets is meant, from data.0 to "
            f"data.{len(parts) - 1}, or replace it whole with data={{format: ..., root: ...}}"
        )
    for part in chosen:
        if isinstance(part, dict):
            set_key(part, rest, value)


class _Removed:
    """Marks an entry until all changes are applied, so that a stage and an override may both remove it."""


def _drop_removed(keys: dict[Any, Any]) -> None:
    """Removing a task also removes its selection weights."""
    tasks = section_of(keys, "tasks")
    for name in [name for name, task in tasks.items() if isinstance(task, _Removed)]:
        for weights in ("weights", "joint_weights"):
            section_of(section_of(keys, "selection"), weights).pop(name, None)
    for key, value in list(keys.items()):
        if isinstance(value, _Removed):
            del keys[key]
        elif isinstance(value, dict):
            _drop_removed(value)
        elif key == "data" and isinstance(value, list):
            keys[key] = [part for part in value if not isinstance(part, _Removed)]
            for part in (part for part in value if isinstance(part, dict)):
                _drop_removed(part)


def validated(section: type[S], keys: dict[str, Any], origin: str) -> S:
    try:
        return section.model_validate(keys)
    except ValidationError as error:
        raise InputError(some([f"{origin}: {_describe(detail)}" for detail in error.errors()], 10, "\n")) from None


def _describe(error: Any) -> str:
    path = [*error["loc"], error["ctx"]["key"]] if error["type"] == "unknown_key" else error["loc"]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        message = f"expected keys and values, not {error['input']!r}"
    elif error["type"] == "missing":
        message = "this key is required"
    elif error["type"] == "string_type" and isinstance(error["input"], bool | None):
        message = "expected a name; as names, true, false and null need quotes"
    elif error["type"] not in ("unknown_key", "value_error"):
        message = f"{message[0].lower()}{message[1:]}, not {error['input']!r}"
    return f"{'.'.join(map(str, path))}: {message}" if path else str(message)


def _unshared(value: Any) -> Any:
    """A copy in which no two keys hold the same dictionary, so that an override changes one place."""
    if isinstance(value, type):  # from Python, a class may stand for its name
        return f"{value.__module__}:{value.__name__}"
    if isinstance(value, list):
        return [_unshared(inner) for inner in value]
    return {key: _unshared(inner) for key, inner in value.items()} if isinstance(value, Mapping) else copy.copy(value)


def _subsections(keys: dict[str, Any], name: str) -> list[dict[str, Any]]:
    return [entry for entry in section_of(keys, name).values() if isinstance(entry, dict)]


def _expand(keys: dict[str, Any], folder: Path) -> None:
    """Expand short forms in place, so that an override can reach inside them."""
    for section, key in SHORT_FORMS.items():
        if isinstance(keys.get(section), str | os.PathLike):
            keys[section] = {key: keys[section]}
    if isinstance(stages := keys.get("stages"), list) and all(isinstance(stage, dict) for stage in stages):
        names = [str(stage.get("name", number)) for number, stage in enumerate(stages, 1)]
        if len(set(names)) < len(names):
            raise InputError(f"stages: a name is repeated in {some(names, 20)}")
        changes = [{key: value for key, value in stage.items() if key != "name"} for stage in stages]
        keys["stages"] = dict(zip(names, changes, strict=True))
    for section in ("tasks", "inputs"):  # `extends` would take a section with numbers as keys for a schedule
        if entries := section_of(keys, section):
            keys[section] = {str(name): entry for name, entry in entries.items()}
    for task in _subsections(keys, "tasks"):
        for owner in (task, *_subsections(task, "streams")):
            if isinstance(data := owner.get("data"), list | tuple):
                owner["data"] = [_dataset_keys(part, folder) for part in data]
            elif data:
                owner["data"] = _dataset_keys(data, folder)
    for owner in (*_subsections(keys, "tasks"), *_subsections(keys, "inputs")):
        if owner.get("augment") in (False, "none", "off", "no"):
            owner["augment"] = Augment().model_dump()


def _dataset_keys(given: Any, folder: Path) -> Any:
    return files.read(files.find(given, "datasets", [folder, folder.parent])) if isinstance(given, str) else given


def _make_importable(keys: dict[str, Any], recipe_folders: list[Path]) -> None:
    """Let the user's own classes be imported, now and when the run is resumed from elsewhere."""
    if trust.class_names(keys):
        searched = [*_python_path(keys), *map(absolute, recipe_folders), absolute(Path.cwd())]
        keys["python_path"] = list(dict.fromkeys(searched))
        extend_import_path(keys["python_path"])


def _make_trusted_importable(keys: dict[str, Any], stored: StoredKeys, overrides_python_path: bool) -> None:
    """Whatever `keys` add to `stored` came from the user's overrides, and so is trusted."""
    names, stored_names = trust.class_names(keys), trust.class_names(stored)
    cwd = absolute(Path.cwd())
    given = _python_path(keys) if overrides_python_path else []
    candidates = [*_python_path(keys), cwd] if names else []
    searched = [*given, *trust.safe_folders(candidates)]
    if set(names) - set(stored_names):
        searched.append(cwd)
    for name in names:
        if name in stored_names:
            trust.refuse_untrusted_class(stored.origin, name, searched=searched, withheld=candidates, vouched_for=given)
    for source in trust.encoder_sources(keys):
        if source in trust.encoder_sources(stored):
            trust.refuse_untrusted_source(stored.origin, source)
    keys["python_path"] = list(dict.fromkeys(searched))
    extend_import_path(keys["python_path"])


def _python_path(keys: dict[str, Any]) -> list[str]:
    given = keys.get("python_path") or []
    return [str(absolute(folder)) for folder in (given if isinstance(given, list) else [given])]


def extend_import_path(folders: Sequence[str]) -> None:
    sys.path += [folder for folder in folders if folder not in sys.path]
