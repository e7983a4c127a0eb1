"""Writes keys.md from the schemas: python docs/write_keys.py"""

import json
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from raytrain import registry
from raytrain.formats.base import FolderFormat
from raytrain.recipe.fields import Section
from raytrain.recipe.schema import Recipe
from raytrain.recipe.sweep import Range, Sweep
from raytrain.recipe.task_spec import DataSpec, PartKeys, TaskSpec

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """# Keys

Every key of a recipe and a sweep, generated from the schemas by `python docs/write_keys.py`.
[Recipes](recipes.md) and [Sweeps](sweeps.md) explain them in use.
"""


def code(value: object) -> str:
    return f"`{json.dumps(value)}`".replace('"', "")


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "" if isinstance(default, Section) or default in (None, {}, []) else code(default)


def rows(section: type[Section], prefix: str = "", inherited: type[Section] = Section) -> list[str]:
    """A row per key, nested ones included, except those that are unchanged from `inherited`."""
    lines = []
    for name, field in section.model_fields.items():
        base = inherited.model_fields.get(name)
        if base and base.default == field.default:
            continue
        key = prefix + (field.alias or name)
        type_args = typing.get_args(field.annotation)
        if description := field.description or (base and base.description):
            if typing.get_origin(field.annotation) is typing.Literal:
                description += f" One of {', '.join(map(code, type_args))}."
            lines.append(f"| `{key}` | {default_of(field)} | {' '.join(description.split())} |")
        for nested in (field.annotation, *type_args[:1]):
            if isinstance(nested, type) and issubclass(nested, Section) and nested is not DataSpec:
                lines += rows(nested, f"{key}.")
    return lines


def table(title: str, lines: list[str], note: str = "") -> str:
    heading = f"\n## {title}\n\n{note}\n" if note else f"\n## {title}\n"
    return "\n".join([heading, "| key | default | meaning |", "|---|---|---|", *lines, ""])


def text() -> str:
    parts = [INTRODUCTION, table("Recipe", rows(Recipe)), table("Every task", rows(TaskSpec))]
    for name in registry.TASK_TYPES:
        spec = registry.task_spec_class(name)
        note = f"Its default augmentation is {code(spec.default_augment.model_dump(exclude_defaults=True))}."
        parts.append(table(f"Task type `{name}`", rows(spec, inherited=TaskSpec), note))
    parts.append(table("Every dataset", rows(DataSpec)))
    parts.append(table("Every dataset in a list", rows(PartKeys)))
    parts.append(table("Every format with a folder", rows(FolderFormat, inherited=DataSpec)))
    for name in registry.FORMATS:
        if lines := rows(registry.format_class(name), inherited=FolderFormat):
            parts.append(table(f"Format `{name}`", lines))
    parts += [table(f"`score {name}`", rows(registry.scorer_class(name))) for name in registry.SCORERS]
    return "".join([*parts, table("Sweep", rows(Sweep)), table("A range in `space`", rows(Range))])


if __name__ == "__main__":
    PAGE.write_text(text())
