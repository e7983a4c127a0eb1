"""Writes keys.md from the schemas: python docs/write_keys.py"""

import json
import typing
from pathlib import Path

from raytrain import registry
from raytrain.formats.base import FolderFormat
from raytrain.recipe.fields import Section
from raytrain.recipe.schema import Recipe
from raytrain.recipe.sweep import Range, Sweep
from raytrain.recipe.task_spec import DataSpec, TaskSpec

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """# Keys

Every key of a recipe and a sweep, generated from the schemas by `python docs/write_keys.py`.
[Recipes](recipes.md) and [Sweeps](sweeps.md) explain them in use.
"""


def rows(section: type[Section], prefix: str = "", inherited: type[Section] = Section) -> list[str]:
    found = []
    for name, field in section.model_fields.items():
        base, key = inherited.model_fields.get(name), prefix + (field.alias or name)
        if base and base.default == field.default:
            continue
        kinds = typing.get_args(field.annotation) or [field.annotation]
        inner = next(
            (each for each in (field.annotation, kinds[0]) if isinstance(each, type) and issubclass(each, Section)),
            None,
        )
        default = field.get_default(call_default_factory=True)
        shown = (
            "required"
            if field.is_required()
            else ""
            if isinstance(default, Section) or default in (None, {}, [])
            else f"`{json.dumps(default)}`"
        )
        choices = (
            f" One of {', '.join(f'`{each}`' for each in kinds)}."
            if typing.get_origin(field.annotation) is typing.Literal
            else ""
        )
        if description := field.description or (base and base.description):
            found.append(f"| `{key}` | {shown.replace(chr(34), '')} | {' '.join(description.split())}{choices} |")
        if inner and inner is not DataSpec:
            found += rows(inner, f"{key}.")
    return found


def table(title: str, lines: list[str], note: str = "") -> str:
    return "\n".join(
        [
            f"\n## {title}\n",
            *([f"{note}\n"] if note else []),
            "| key | default | meaning |",
            "|---|---|---|",
            *lines,
            "",
        ]
    )


def text() -> str:
    parts = [INTRODUCTION, table("Recipe", rows(Recipe)), table("Every task", rows(TaskSpec))]
    for name in registry.TASK_TYPES:
        spec = registry.task_spec_class(name)
        changed = spec.default_augment.model_dump(exclude_defaults=True)
        note = f"Its augmentation is `{json.dumps(changed).replace(chr(34), '')}`."
        parts.append(table(f"Task type `{name}`", rows(spec, inherited=TaskSpec), note))
    parts.append(table("Every dataset", rows(DataSpec)))
    parts.append(table("Every format with a folder", rows(FolderFormat, inherited=DataSpec)))
    for name, kind in ((name, registry.format_class(name)) for name in registry.FORMATS):
        if lines := rows(kind, inherited=FolderFormat):
            parts.append(table(f"Format `{name}`", lines))
    parts += [table(f"`score {name}`", rows(registry.scorer_class(name))) for name in registry.SCORERS]
    return "".join([*parts, table("Sweep", rows(Sweep)), table("A range in `space`", rows(Range))])


if __name__ == "__main__":
    PAGE.write_text(text())
