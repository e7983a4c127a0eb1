"""The value types of recipe keys, and helpers for nested keys."""

import fractions
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeGuard

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from raytrain.errors import suggest


class Section(BaseModel):
    """A group of recipe keys. An unknown key is an error."""

    model_config = ConfigDict(
        allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a heading with nothing under it
            return {}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                context = {"key": str(key), "hint": suggest(str(key), known)}
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, given: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(given, bool) and annotation not in (bool, bool | None):
            raise ValueError(f"expected a number, name or keys, not {str(given).lower()}")
        return given


class FileText(str):
    """Text from a file. It remembers the file's folder, in case it turns out to be a path."""

    folder = ""


class WrittenNumber:
    """A number that keeps its spelling and its file's folder, in case it turns out to be a name or a path: pydantic
    converts it with `str`, and the class `1.10` is not the class `1.1`."""

    text = folder = ""

    def __str__(self) -> str:
        return self.text


class WrittenInt(WrittenNumber, int):
    pass


class WrittenFloat(WrittenNumber, float):
    pass


def plain_numbers(value: Any) -> Any:
    """A copy in which every `WrittenNumber` is an `int` or a `float`."""
    if isinstance(value, dict):
        return {plain_numbers(key): plain_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [plain_numbers(inner) for inner in value]
    return value.real if isinstance(value, WrittenInt | WrittenFloat) else value


def absolute(path: Any) -> Any:
    """Resolve a path against the folder of the file that it was written in, or else the current folder."""
    if not isinstance(path, str | os.PathLike | WrittenNumber) or "://" in str(path):
        return path
    written = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    written = os.path.expanduser(written).replace("\\", "/")
    return os.path.abspath(os.path.join(getattr(path, "folder", ""), written))


def _schedule(given: Any) -> float | dict[int, float]:
    by_step = given if isinstance(given, dict) else {0: given}
    try:
        points = {int(step): float(value) for step, value in by_step.items()}
    except (TypeError, ValueError):
        raise ValueError(f"expected a number or a schedule such as {{0: 1, 500: 3}}, not {given!r}") from None
    if not points or not all(step >= 0 and 0 <= value < float("inf") for step, value in points.items()):
        raise ValueError(f"expected steps and values of 0 or more, not {given!r}")
    return dict(sorted(points.items())) if isinstance(given, dict) else points[0]


def values_of(schedule: float | dict[int, float]) -> list[float]:
    return list(schedule.values()) if isinstance(schedule, dict) else [schedule]


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str | os.PathLike | WrittenNumber) else given


def _twice(given: Any) -> Any:
    return (given, given) if isinstance(given, int | float) else given


def passes_in(cadence: str) -> fractions.Fraction:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9}|/[1-9]\d{0,8})?) ?(?:pass|passes|epochs?)", cadence.strip().lower())
    if not (match and fractions.Fraction(match[1])):
        raise ValueError(f"expected a number of steps, or of epochs such as '2 epochs' or '0.5 epoch', not '{cadence}'")
    return fractions.Fraction(match[1])


def _cadence(given: Any) -> Any:
    if isinstance(given, str):
        passes_in(given)
    elif isinstance(given, int | float) and (given < 1 or given % 1):
        raise ValueError(f"expected a whole number of steps, 1 or more, not {given}; for epochs, write '0.5 epoch'")
    return int(given) if isinstance(given, float) else given


Cadence = Annotated[int | str, BeforeValidator(_cadence)]
OneOrMore = BeforeValidator(_listed)
Location = Annotated[str, BeforeValidator(absolute)]
Schedule = Annotated[float | dict[int, float], BeforeValidator(_schedule)]
FolderName = Annotated[str, Field(pattern=r"^[^/\\]+$", max_length=200)]
Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=1, le=16384)]
OneOrTwo = BeforeValidator(_twice)
Size = Annotated[tuple[Side, Side], OneOrTwo]


def is_section(value: Any) -> TypeGuard[dict[str, Any]]:
    """Whether a value holds further keys. A schedule does not: its keys are step numbers."""
    return isinstance(value, dict) and bool(value) and all(isinstance(key, str) for key in value)


def section_of(keys: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    """Empty if the key holds anything else, which is left for validation to report."""
    return section if isinstance(section := keys.get(name), dict) else {}


def flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones. A schedule stays one value."""
    flat = {}
    for key, value in tree.items():
        if is_section(value):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def with_parts_flattened(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys in which a list of datasets has keys too, such as `tasks.x.data.1.root`."""
    flat: dict[str, Any] = {}
    for key, value in dotted.items():
        if key.endswith(".data") and isinstance(value, list):
            flat |= flatten({str(index): part for index, part in enumerate(value)}, f"{key}.")
        else:
            flat[key] = value
    return flat


def without_part_index(dotted: str) -> str:
    """The key as a single dataset has it."""
    return re.sub(r"(^|\.)data\.\d+(?=\.|$)", r"\1data", dotted)
