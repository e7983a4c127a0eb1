"""Hands the keys of each entry of `inputs` to its tasks, and refuses what cannot share one."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from raytrain import registry
from raytrain.errors import suggest
from raytrain.recipe.fields import section_of
from raytrain.recipe.input_spec import InputSpec
from raytrain.recipe.task_spec import TaskSpec

INPUT_KEYS = tuple(InputSpec.model_fields)


def with_input_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """A recipe's keys, with each input's defaults filled in and copied to its tasks."""
    inputs, tasks = dict(section_of(keys, "inputs")), dict(section_of(keys, "tasks"))
    members: dict[str, list[str]] = {}
    for name, task in tasks.items():
        if isinstance(task, dict) and task.get("input") is not None and isinstance(task.get("type"), str):
            input_name = str(task["input"])
            if input_name not in inputs:
                hint = suggest(input_name, inputs) if inputs else f"add it, as inputs: {{{input_name}: {{batch: 8}}}}"
                raise ValueError(f"tasks.{name}.input: inputs has no '{input_name}'; {hint}")
            if key := next((key for key in INPUT_KEYS if key in task), None):
                raise ValueError(f"tasks.{name}.{key}: its input decides that; set inputs.{input_name}.{key}")
            members.setdefault(input_name, []).append(name)
    for input_name, names in members.items():
        if isinstance(given := inputs[input_name] or {}, dict):
            inputs[input_name] = _with_defaults(
                given, [registry.task_spec_class(tasks[name]["type"]) for name in names]
            )
            if _is_valid(inputs[input_name]):  # otherwise its errors are told once, under its own name
                tasks |= {name: {"statistics": input_name, **tasks[name], **inputs[input_name]} for name in names}
    return keys | {"inputs": inputs, "tasks": tasks} if members else keys


def _with_defaults(given: dict[str, Any], types: list[type[TaskSpec]]) -> dict[str, Any]:
    lead = max(types, key=lambda spec: spec.leads_input)
    defaults = {key: lead.model_fields[key].default for key in ("size", "batch")}
    augment = given.get("augment") or {}
    return (
        defaults
        | given
        | {"augment": lead.default_augment.model_dump() | augment if isinstance(augment, dict) else augment}
    )


def _is_valid(keys: dict[str, Any]) -> bool:
    try:
        InputSpec.model_validate(keys)
    except ValidationError:
        return False
    return True


def settle_sharing(tasks: Mapping[str, TaskSpec], by_input: Mapping[str, list[str]]) -> None:
    for name, task in tasks.items():
        if task.input and task.input in tasks and tasks[task.input].input != task.input:
            raise ValueError(f"inputs.{task.input}: a task with another input has that name; rename one")
        if not task.input or len(sharers := by_input[task.input]) == 1:
            continue
        if task.optimizer:
            raise ValueError(f"tasks.{name}.optimizer: the tasks of an input train together, with the top-level one")
        if task.statistics != tasks[sharers[0]].statistics:
            raise ValueError(f"tasks.{name}.statistics: the tasks of an input have one encoder pass, and so one set")
        if task.data.skip_unlabelled is None:
            task.data.skip_unlabelled = True
