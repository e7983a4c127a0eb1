"""`init`: a first recipe, from folders of data."""

import json
import math
import os
import re
import shlex
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrain import registry
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.names import refusing_undecodable_names
from raytrain.formats.recognising import recognised, sample_frames
from raytrain.recipe import yaml_text
from raytrain.recipe.json_schema import recipe_schema
from raytrain.recipe.loading import load_recipe
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display, command

SCHEMA_FILE = "raytrain.schema.json"
_ENCODER = "resnet18.a1_in1k"
_FEWEST_STEPS, _MAX_STEPS, _SIDE_UNIT = 300, 30_000, 16


@dataclass(frozen=True)
class _Task:
    keys: dict[str, Any]
    steps: int
    remark: str
    size_remark: str


def init(
    folders: Location | Sequence[Location],
    *,
    out: Location = "recipe.yaml",
    type: str | None = None,
    quiet: bool = False,
) -> str:
    """Write a recipe with a task for each folder, and return its path. `type` overrules the usual task types."""
    file, display, tasks = StoragePath.parse(out), Display(quiet), dict[str, _Task]()
    if file.is_file() or file.is_folder():
        raise InputError(f"{file} exists already; remove it, or name another file with --out")
    if type and type not in registry.TASK_TYPES:
        raise InputError(f"--type: '{type}' is none of {', '.join(registry.TASK_TYPES)}")
    for folder in map(StoragePath.parse, [folders] if isinstance(folders, str | os.PathLike) else folders):
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", folder.name).strip("_")[:60] or "task"
        name = f"{name}_{len(tasks) + 1}" if name in (*tasks, "joint") else name
        with refusing_undecodable_names():
            tasks[name] = _task(folder, file.parent, type)
        display.say(f"{name}: {tasks[name].keys['type']}. {tasks[name].remark}")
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


def _task(folder: StoragePath, beside: StoragePath, given_type: str | None) -> _Task:
    format, kind = recognised(folder, given_type)
    kind = given_type or kind
    start = registry.task_spec_class(kind).starter
    try:
        dataset: Dataset = registry.format_class(format)(format=format, root=folder.uri, skip_unreadable=True).read()
    except (InputError, OSError) as error:
        raise InputError(f"{folder} looks like the format {format}, but: {error}") from None
    is_near = folder.is_local and beside.is_local and not beside.relative(folder.path).startswith("../..")
    root = beside.relative(folder.path) if is_near else str(folder)
    keys: dict[str, Any] = {"type": kind, "data": {"format": format, "root": root}}
    samples, size_remark = len(dataset.train), "of a patch"
    if start.pixels and (frames := sample_frames(dataset)):
        frame = [statistics.median_low(sides) for sides in zip(*frames, strict=True)]
        shrink = min(1, math.sqrt(start.pixels / math.prod(frame)))
        keys["size"] = [max(2, round(shrink * side / _SIDE_UNIT)) * _SIDE_UNIT for side in frame]
        size_remark = "height and width; the files are about {} x {}. Larger is slower, and sees more".format(*frame)
    labels = len(dataset.train["label"].unique()) if "label" in dataset.train.column_names else 0
    most = 2 * int(0.8 * labels) if kind == "embedding" else samples  # some identities are held out
    batch = min(start.batch, 2 ** int(math.log2(max(4, most))))
    captions = sum(map(len, dataset.train["captions"].to_pylist())) if kind == "captioning" and labels else samples
    held_out = f"{len(dataset.val):,} to validate" if dataset.val else "of which a tenth is held out"
    remark = f"{samples:,} samples, {held_out}."
    if kind == "classification":
        remark += " If the labels are individuals to recognise again, use the type embedding."
    return _Task(keys | start.keys | {"batch": batch}, start.epochs * captions // batch, remark, size_remark)


def _text(tasks: dict[str, _Task]) -> str:
    starts = [registry.task_spec_class(task.keys["type"]).starter for task in tasks.values()]
    steps = min(_MAX_STEPS, max(_FEWEST_STEPS, *(round(task.steps, -2) for task in tasks.values())))
    lr = float(f"{statistics.geometric_mean(start.lr for start in starts):.1g}")
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE}",
        f"steps: {steps}  # a quick first model; more will score higher",
        f"encoder: {_ENCODER}  # any timm name; its ImageNet weights are downloaded once",
        f"optimizer: {{lr: {lr}, clip: 5}}",
        "tasks:",
    ]
    for (name, task), start in zip(tasks.items(), starts, strict=True):
        weight = {"weight": start.weight} if len(tasks) > 1 and start.weight != 1 else {}
        remarks = {"size": task.size_remark, "batch": "over all workers", "weight": "its loss is small beside others"}
        lines += [textwrap.fill(task.remark, 120, initial_indent="  # ", subsequent_indent="  # "), f"  {_flow(name)}:"]
        for key, value in (task.keys | weight).items():
            lines.append(f"    {key}: {_flow(value)}" + (f"  # {remarks[key]}" if key in remarks else ""))
    return "\n".join([*lines, ""])


def _flow(value: object) -> str:
    return yaml_text.dump([value], on_one_line=True).strip()[1:-1]
