"""Decides whether a stored recipe, which may be someone else's, may import or download what it names.

The trust list holds what the user's recipes have used: module files, the folders that were searched for them,
and the encoder settings that make timm read a file or the network.
"""

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from raytrain import registry
from raytrain.errors import InputError
from raytrain.recipe import yaml_text
from raytrain.recipe.fields import section_of
from raytrain.storage import StoragePath, job_folder, stored_json

FORMAT = 1
_LOADING_OPTIONS = ("checkpoint_path", "cache_dir", "pretrained")  # prefixes, so pretrained_cfg counts too
_REMEDY = "If you trust it, add --trust-code (in Python, trust_code=True), which is remembered"
_trusted_in_this_process: set[str] = set()


def class_names(keys: Mapping[str, Any]) -> list[str]:
    """Every `module:Class` in a recipe's keys."""
    model = str(section_of(keys, "encoder").get("model"))
    names = list(_nested_class_names(keys.get("tasks")))
    return [*names, model] if registry.is_users(model) else names


def encoder_sources(keys: Mapping[str, Any]) -> list[str]:
    """The settings with which timm reads a file or the network even when the weights come from a checkpoint."""
    encoder = section_of(keys, "encoder")
    model = str(encoder.get("model"))
    if registry.is_users(model):
        return []
    sources = [{"encoder.model": model}] if ":" in model else []
    for name, value in section_of(encoder, "options").items():
        if value and str(name).startswith(_LOADING_OPTIONS):
            sources.append({f"encoder.options.{name}": value})
    return [yaml_text.dump(source, on_one_line=True).strip() for source in sources]


def remember(keys: Mapping[str, Any]) -> None:
    """Trust what these keys use. Their `python_path` must be on `sys.path`."""
    names = class_names(keys)
    files = [file for name in names for _, file in _module_files(name, ())]
    folders = [os.path.realpath(folder) for folder in keys["python_path"]] if names else []
    if not (entries := {*files, *folders, *encoder_sources(keys)}):
        return
    _trusted_in_this_process.update(entries)
    file = _list_file()
    with contextlib.suppress(OSError):  # training needs no writable home; a later command then asks for --trust-code
        if entries - _listed():
            Path(file.parent.path).mkdir(parents=True, exist_ok=True)
            with FileLock(f"{file.path}.lock"):
                content = {"format": FORMAT, "trusted": sorted(_listed() | entries)}
                file.write(json.dumps(content, indent=2).encode())


def safe_folders(folders: Sequence[str]) -> list[str]:
    """The folders that may join `sys.path`. Any other could shadow a module that is imported later."""
    known = {os.path.realpath(folder) for folder in sys.path} | _trusted()
    return [folder for folder in folders if os.path.realpath(folder) in known or _is_within(folder, _job_folders())]


def refuse_untrusted_class(
    origin: str, name: str, *, searched: Sequence[str], withheld: Sequence[str], vouched_for: Collection[str]
) -> None:
    """The folders `searched` will join `sys.path`, and those `withheld` would only with --trust-code."""
    importable = _module_files(name, searched)
    for module, file in importable or _module_files(name, withheld):
        is_trusted = file in _trusted() or _is_within(file, [*vouched_for, *_job_folders()])
        if module not in sys.modules and not (importable and is_trusted):
            raise InputError(f"{origin} names {name}, and opening it would run the code in {file}. {_REMEDY}")


def refuse_untrusted_source(origin: str, source: str) -> None:
    if source not in _trusted():
        raise InputError(f"{origin} has {source}, and opening it would load what that names. {_REMEDY}")


def _nested_class_names(value: Any) -> Iterator[str]:
    """At any depth, since a stream has a `data` key too, and so may a custom task type."""
    if isinstance(value, dict):
        yield from (name for key in ("type", "format") if isinstance(name := value.get(key), str) and ":" in name)
        value = list(value.values())
    for inner in value if isinstance(value, list | tuple) else ():
        yield from _nested_class_names(inner)


def _module_files(class_name: str, folders: Sequence[str]) -> list[tuple[str, str]]:
    """The packages and the module that importing a class would run, each with its real path. Nothing is imported."""
    parts, found = class_name.partition(":")[0].split("."), []
    search_path: Any = [*sys.path, *folders]
    for depth, part in enumerate(parts if all(parts) else ()):
        module = ".".join(parts[: depth + 1])
        if module in sys.modules:
            file, search_path = (getattr(sys.modules[module], key, None) for key in ("__file__", "__path__"))
        else:
            spec = None if depth else importlib.util.find_spec(module)  # also finds what is installed as editable
            if not (spec and spec.origin):
                spec = importlib.machinery.PathFinder.find_spec(part, search_path or [])
            if not spec:
                break
            file, search_path = spec.origin, list(spec.submodule_search_locations or ())
        if file:
            found.append((module, os.path.realpath(file)))
    return found


def _job_folders() -> list[str]:
    """In a Ray job, its working directory, which the user sent. A fresh cluster has no trust list."""
    return [folder] if (folder := job_folder()) else []


def _is_within(path: str, folders: Collection[str]) -> bool:
    return any(Path(path).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)


def _list_file() -> StoragePath:
    return StoragePath.parse(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "raytrain/trusted.json"


def _listed() -> set[str]:
    file = _list_file()
    if not os.path.isfile(file.path):
        return set()
    with stored_json(file, FORMAT) as stored:
        return set(stored["trusted"])


def _trusted() -> set[str]:
    return _listed() | _trusted_in_this_process
