"""Which heads one pass of the encoder serves."""

from collections.abc import Iterable, Mapping

from raytrain.tasks.base import Task


def tasks_by_encoder_pass(tasks: Mapping[str, Task], tensor_names: Iterable[str]) -> list[list[str]]:
    """In prediction. Tasks share a pass if their inputs are alike in size, fit, crop and batch-norm statistics."""
    has_norm_sets = any(name.startswith("statistics.") and "running" in name for name in tensor_names)
    groups: dict[object, list[str]] = {}
    for name, task in tasks.items():
        input, norm_set = task.input, (task.spec.statistics or name) if has_norm_sets else None
        key = (
            name
            if input.kind == "clips"
            else (input.canvas, input.kind, input.centre_crop, input.uses_encoder, norm_set)
        )
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def describe_encoder_passes(tasks: Mapping[str, Task], tensor_names: Iterable[str]) -> str:
    groups = [names for names in tasks_by_encoder_pass(tasks, tensor_names) if tasks[names[0]].input.uses_encoder]
    if len(groups) == 1:
        return f"A frame costs 1 encoder pass, for {', '.join(groups[0])}."
    listed = "; ".join(", ".join(names) for names in groups)
    return (
        f"A frame costs {len(groups)} encoder passes ({listed}). Tasks with one `input` share a pass." if groups else ""
    )
