"""`init`: a first recipe, from folders of data."""

import json
import os
import re
import shlex
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain import registry
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.names import refusing_undecodable_names
from raytrain.formats.recognising import further_layouts, recognised, sample_frames
from raytrain.recipe import yaml_text
from raytrain.recipe.json_schema import recipe_schema
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.sharing import INPUT_KEYS
from raytrain.runs import init_settings
from raytrain.runs.init_inputs import FoundTask, inputs_of
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display, command

SCHEMA_FILE = "raytrain.schema.json"
_REMARKS = {
    "steps": "a quick first model; more will score higher",
    "encoder": "any timm name; its ImageNet weights are downloaded once",
    "size": "of a patch",
    "batch": "over all workers",
    "weight": "its loss is small beside others",
}


def init(
    folders: Location | Sequence[Location],
    *,
    out: Location = "recipe.yaml",
    type: str | None = None,
    quiet: bool = False,
) -> str:
    """Write a recipe for the labels in each folder, and return its path. `type` overrules the usual task types."""
    file, display, tasks = StoragePath.parse(out), Display(quiet), dict[str, FoundTask]()
    if file.is_file() or file.is_folder():
        raise InputError(f"{file} exists already; remove it, or name another file with --out")
    if type and type not in registry.TASK_TYPES:
        raise InputError(f"--type: '{type}' is none of {', '.join(registry.TASK_TYPES)}")
    for folder in map(StoragePath.parse, [folders] if isinstance(folders, str | os.PathLike) else folders):
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", folder.name).strip("_")[:48] or "task"
        with refusing_undecodable_names():
            for index, task in enumerate(_tasks(folder, file.parent, type, display)):
                name = f"{stem}_{task.keys['type']}" if index else stem
                name = f"{name}_{len(tasks) + 1}" if name in (*tasks, "joint") else name
                tasks[name] = task
                display.say(f"{name}: {task.keys['type']}. {task.remark}")
    text = _text(tasks)
    load_recipe(yaml_text.parse(text, str(file), file.parent.path))
    try:
        file.write(text.encode())
        (file.parent / SCHEMA_FILE).write(json.dumps(recipe_schema()).encode())
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror or error}") from None
    steps = (f"  {command('raytrain')} {verb} {shlex.quote(os.fspath(out))}" for verb in ("check", "train"))
    display.say("\n".join([f"\nWrote {file}. Next:", *steps]))
    return str(file)


def _tasks(folder: StoragePath, beside: StoragePath, given_type: str | None, display: Display) -> Iterator[FoundTask]:
    format, kind = recognised(folder, given_type)
    yield _task(folder, beside, format, given_type or kind)
    for other_format, other_kind in () if given_type else further_layouts(folder, kind):
        try:
            yield _task(folder, beside, other_format, other_kind)
        except InputError as error:
            display.say(f"No {other_kind} task: {error}")


def _read(folder: StoragePath, format: str, skip_unlabelled: bool) -> Dataset:
    keys = {"format": format, "root": folder.uri, "skip_unreadable": True, "skip_unlabelled": skip_unlabelled or None}
    try:
        dataset: Dataset = registry.format_class(format)(**keys).read()
    except (InputError, OSError) as error:
        raise InputError(f"{folder} looks like the format {format}, but: {error}") from None
    return dataset


def _task(folder: StoragePath, beside: StoragePath, format: str, kind: str) -> FoundTask:
    dataset = _read(folder, format, skip_unlabelled=True)
    is_near = folder.is_local and beside.is_local and not beside.relative(folder.path).startswith("../..")
    root = beside.relative(folder.path) if is_near else str(folder)
    keys: dict[str, Any] = {"type": kind, "data": {"format": format, "root": root}}
    frames = [] if kind == "local_features" else sample_frames(dataset)
    frame = [statistics.median_low(sides) for sides in zip(*frames, strict=True)]
    held_out = f"{len(dataset.val):,} to validate" if dataset.val else "of which a tenth is held out"
    remark = f"{len(dataset.train):,} samples, {held_out}."
    if kind == "classification":
        remark += " If the labels are individuals to recognise again, use the type embedding."
    return FoundTask(folder, keys | init_settings.task_settings(kind, dataset, frame), dataset, frame, remark)


def _text(tasks: dict[str, FoundTask]) -> str:
    input_lines, task_lines, inputs = list[str](), [], inputs_of(tasks)
    input_names = (
        name for name in ("camera", *(f"camera_{n + 2}" for n in range(2 * len(tasks)))) if name not in tasks
    )
    for found in inputs:
        lead, joining = tasks[found.tasks[0]], {}
        if len(found.tasks) > 1:
            joining = {"input": next(input_names)}
            keys = init_settings.shared_input_settings(tasks, found)
            input_lines += _entry(joining["input"], "One encoder pass for all its tasks.", keys, lead)
        elif lead.dataset.unlabelled:  # only a shared input expects missing labels, so let the format object
            _read(lead.folder, lead.keys["data"]["format"], skip_unlabelled=False)
        for name in found.tasks:
            keys = {key: value for key, value in tasks[name].keys.items() if not (joining and key in INPUT_KEYS)}
            keys |= joining | (init_settings.settings_beside_others(keys["type"]) if len(tasks) > 1 else {})
            task_lines += _entry(name, tasks[name].remark, keys, tasks[name])
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE}",
        *(_line(key, value, _REMARKS) for key, value in init_settings.run_settings(tasks, inputs).items()),
        *(["inputs:", *input_lines] if input_lines else []),
        "tasks:",
    ]
    return "\n".join([*lines, *task_lines, ""])


def _entry(name: str, remark: str, keys: dict[str, Any], task: FoundTask) -> list[str]:
    remarks = dict(_REMARKS)
    if task.frame:
        remarks["size"] = "height and width; the files are about {} x {}. Larger is slower, and sees more".format(
            *task.frame
        )
    lines = [textwrap.fill(remark, 120, initial_indent="  # ", subsequent_indent="  # "), f"  {_flow(name)}:"]
    return [*lines, *(f"    {_line(key, value, remarks)}" for key, value in keys.items())]


def _line(key: str, value: object, remarks: dict[str, str]) -> str:
    return f"{key}: {_flow(value)}" + (f"  # {remarks[key]}" if key in remarks else "")


def _flow(value: object) -> str:
    return yaml_text.dump([value], on_one_line=True).strip()[1:-1]
