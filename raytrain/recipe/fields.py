"""The kinds of value that recipe keys take."""

import fractions
import os
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from raytrain.errors import suggest


class Section(BaseModel):
    """A group of recipe keys. An unknown key is refused."""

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
        if isinstance(given, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError(f"expected a number, name or keys, not {str(given).lower()}")
        return given


class FileText(str):
    """Text from a file. It remembers the file's folder, in case it turns out to be a path."""

    folder = ""


class WrittenNumber:
    """A number that the user wrote. It remembers its spelling and its file's folder, in case it turns out to be a name
    or a path: pydantic makes text of a number with `str`, and the class `1.10` is not the class `1.1`."""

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
    """A path as written in a file or on the command line, made independent of the current folder."""
    if not isinstance(path, str | os.PathLike | WrittenNumber) or "://" in str(path):
        return path
    written = os.path.expanduser(os.fspath(path) if isinstance(path, os.PathLike) else str(path)).replace("\\", "/")
    return os.path.abspath(os.path.join(getattr(path, "folder", ""), written))


def _schedule(given: Any) -> float | dict[int, float]:
    try:
        points = {int(step): float(value) for step, value in (given if isinstance(given, dict) else {0: given}).items()}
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
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9}|/[1-9]\d{0,8})?) ?(?:pass|passes|epochs?)", cadence.strip().lower())
    if not (found and fractions.Fraction(found[1])):
        raise ValueError(f"expected a number of steps, or of passes such as '2 passes' or '1/3 pass', not '{cadence}'")
    return fractions.Fraction(found[1])


def _cadence(given: Any) -> Any:
    if isinstance(given, str):
        passes_in(given)
    elif isinstance(given, int | float) and (given < 1 or given % 1):
        raise ValueError(f"expected a whole number of steps, 1 or more, not {given}; passes are written as '0.5 pass'")
    return int(given) if isinstance(given, float) else given


Cadence = Annotated[int | str, BeforeValidator(_cadence)]
OneOrMore = BeforeValidator(_listed)
Location = Annotated[str, BeforeValidator(absolute)]
Schedule = Annotated[float | dict[int, float], BeforeValidator(_schedule)]
Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=1, le=16384)]
OneOrTwo = BeforeValidator(_twice)
Size = Annotated[tuple[Side, Side], OneOrTwo]


def flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones. A schedule stays one value."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value and all(isinstance(inner, str) for inner in value):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
