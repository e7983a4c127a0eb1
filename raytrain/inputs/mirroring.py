"""Classes that are named for a side. A mirror would show one of them under the name of the other."""

import re
from collections.abc import Collection
from typing import TypeVar

from raytrain.recipe.input_spec import AutoFlip
from raytrain.recipe.task_spec import TaskSpec

S = TypeVar("S", bound=TaskSpec)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SIDED_WORD = re.compile(r"\b((left|right)(wards?|most)?|(anti|counter)?clockwise)\b")
# These count only beside their opposite: `lefthand` is a side, and `leftover` is not.
_OPPOSITES = ((r"left", "right"), (r"\bl\b", "r"))


def without_wrong_flip(spec: S, classes: Collection[str]) -> S:
    """Without the default flip, if it would change a class. A chance that the user gave stays."""
    if isinstance(spec.augment.flip, AutoFlip) and _name_a_side(classes):
        return spec.model_copy(update={"augment": spec.augment.model_copy(update={"flip": 0.0})})
    return spec


def _name_a_side(classes: Collection[str]) -> bool:
    names = {" ".join(_WORD.findall(name)).lower() for name in classes if not name.isdecimal()}
    opposites = {re.sub(side, other, name) for side, other in _OPPOSITES for name in names if re.search(side, name)}
    return any(map(_SIDED_WORD.search, names)) or bool(opposites & names)
