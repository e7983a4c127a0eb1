"""`init`: a first recipe, from folders of data."""

import json
import os
import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.errors import InputError
from raytrain.formats.names import refusing_undecodable_names
from raytrain.recipe import yaml_text
from raytrain.recipe.json_schema import recipe_schema
from raytrain.recipe.loading import Overrides, load_recipe, set_key
from raytrain.runs.defaults import chosen_keys
from raytrain.runs.init_inputs import FoundTask, inputs_of
from raytrain.runs.init_keys import GivenKeys
from raytrain.runs.init_tasks import FolderSearch
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display, command

SCHEMA_FILE = "raytrain.schema.json"
_ENCODER = "resnet18.a1_in1k"
_REMARKS = {
    "steps": "a quick first model; more will score higher",
    "encoder": "any timm name; its ImageNet weights are downloaded once",
    "size": "of a patch",
    "batch": "over all workers",
    "fit": "the images' shapes differ, so they are padded and not stretched",
}


def init(
    folders: Location | Sequence[Location],
    overrides: Overrides = (),
    *,
    out: Location = "recipe.yaml",
    type: str | None = None,
    quiet: bool = False,
) -> str:
    """Write a recipe for the labels in each folder, and return its path. `type` overrules the usual task types.

    `overrides` are recipe keys. One that starts with `data.`, or is a task's or a format's, is for all that have it.
    """
    file, display, given = StoragePath.parse(out), Display(quiet), GivenKeys(overrides, type)
    locations = [folders] if isinstance(folders, str | os.PathLike) else folders
    if file.is_file() or file.is_folder():
        raise InputError(f"{file} exists already; remove it, or name another file with --out")
    if not locations:
        raise InputError("name a folder of data")
    tasks, notes = dict[str, FoundTask](), list[str]()
    for folder in map(StoragePath.parse, locations):
        search = FolderSearch(folder, file.parent, given, taken=list(tasks))
        try:
            with refusing_undecodable_names():
                found, of_folder = search.tasks()
        except (InputError, OSError) as error:
            raise InputError(_with_remedy(str(error))) from None
        tasks |= found
        notes += of_folder
    if not tasks:
        raise InputError("the keys leave out every task")
    inputs = inputs_of(tasks)
    for name in (name for names in inputs if len(names) > 1 for name in names):
        if read_anew := tasks[name].when_shared:
            tasks[name] = read_anew()
    for name, task in tasks.items():
        display.say("\n".join([f"{name}: {task.keys['type']}. {task.remark}", *task.dataset.notes]))
    for note in notes:
        display.say(note)
    text = _text(_with_choices(given.applied(_recipe_keys(tasks, inputs)), tasks), tasks)
    load_recipe(yaml_text.parse_keys(text, str(file), file.parent.path), origin="the given keys")
    try:
        file.write(text.encode())
        (file.parent / SCHEMA_FILE).write(json.dumps(recipe_schema()).encode())
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror or error}") from None
    if len(tasks) > 1:
        display.say(f"To leave a task out, add tasks.{list(tasks)[-1]}=null or the like, to this or a later command.")
    steps = (f"  {command('raytrain')} {verb} {shlex.quote(os.fspath(out))}" for verb in ("check", "train"))
    display.say("\n".join([f"\nWrote {file}. Next:", *steps]))
    return str(file)


def _with_remedy(message: str) -> str:
    """The formats speak of keys in a recipe, and there is none yet."""
    keys = re.findall(r"\b([a-z_]+): (\[.*?\]|\{.*?\}|[^\s,]+) under data", message)
    examples = " or ".join(shlex.quote(f"data.{key}={value}") for key, value in dict.fromkeys(keys))
    return f"{message}\nNo recipe was written. init takes keys as arguments, such as {examples or 'data.KEY=VALUE'}"


def _recipe_keys(tasks: Mapping[str, FoundTask], inputs: Sequence[Sequence[str]]) -> dict[str, Any]:
    input_keys, task_keys = dict[str, Any](), dict[str, Any]()
    input_names = (
        name for name in ("camera", *(f"camera_{n + 2}" for n in range(2 * len(tasks)))) if name not in tasks
    )
    for names in inputs:
        joining = {"input": next(input_names)} if len(names) > 1 else {}
        input_keys |= {name: {} for name in joining.values()}
        task_keys |= {name: tasks[name].keys | joining for name in names}
    return {"steps": None, "encoder": _ENCODER, "inputs": input_keys, "tasks": task_keys}


def _with_choices(keys: dict[str, Any], tasks: Mapping[str, FoundTask]) -> dict[str, Any]:
    """The defaults that people most often change are written out, for them to see."""
    recipe = load_recipe(keys, origin="the given keys")
    # A task that the keys added has not been read, and photos have not been searched for keypoints.
    if all(name in tasks and spec.type != "local_features" for name, spec in recipe.tasks.items()):
        for key, value in chosen_keys(recipe, {name: tasks[name].dataset for name in recipe.tasks}).items():
            if key.rpartition(".")[2] in ("steps", "size", "batch") or value == "letterbox":
                set_key(keys, key, value)
    return keys


def _text(keys: dict[str, Any], tasks: Mapping[str, FoundTask]) -> str:
    inputs, task_keys = keys.pop("inputs") or {}, keys.pop("tasks")
    lines = [f"# yaml-language-server: $schema={SCHEMA_FILE}"]
    lines += [_line(key, value, _REMARKS) for key, value in keys.items() if value is not None]
    lines += ["inputs:"] if inputs else []
    for name, entry in inputs.items():
        frames = (task.frame for task_name, task in tasks.items() if task_keys[task_name].get("input") == name)
        lines += _entry(name, "One encoder pass for all its tasks.", entry, next(frames, []))
    lines.append("tasks:")
    for name, entry in task_keys.items():
        task = tasks.get(name)  # the given keys may add one
        lines += _entry(name, task.remark if task else "", entry, task.frame if task else [])
    return "\n".join([*lines, ""])


def _entry(name: str, remark: str, keys: dict[str, Any], frame: Sequence[int]) -> list[str]:
    remarks = dict(_REMARKS)
    if frame:
        remarks["size"] = "height and width; the files are about {} x {}. Larger is slower, and sees more".format(
            *frame
        )
    lines = [*textwrap.wrap(remark, 120, initial_indent="  # ", subsequent_indent="  # "), f"  {_flow(name)}:"]
    return [*lines, *(f"    {_line(key, value, remarks)}" for key, value in keys.items())]


def _line(key: str, value: object, remarks: dict[str, str]) -> str:
    return f"{key}: {_flow(value)}" + (f"  # {remarks[key]}" if key in remarks else "")


def _flow(value: object) -> str:
    return yaml_text.dump([value], on_one_line=True).strip()[1:-1]
