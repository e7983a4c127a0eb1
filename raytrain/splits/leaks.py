"""Finds what a task's data has on both sides of its split."""

from dataclasses import dataclass, field

import pyarrow.compute as pc

from raytrain.splits.holdout import Sides
from raytrain.tasks.base import Task

_NOUNS = {"label": "the identity", "group": "the recording"}


@dataclass(frozen=True)
class Leaks:
    files: list[str] = field(default_factory=list)
    """Validation samples that a task trains on. They are not scored."""
    groups: list[str] = field(default_factory=list)
    """Identities and recordings that both sides have other samples of."""


def leaks_of(task: Task, sides: Sides) -> Leaks:
    leaks = Leaks(list(sides.twins))
    for column in (column for column in task.splitter.kept_apart if column != "image"):
        values = sides.val[column].unique().drop_null()
        shared = sorted(values.filter(pc.is_in(values, sides.train[column].unique())).to_pylist())
        # A negative label is no identity.
        leaks.groups.extend(
            f"{_NOUNS.get(column, column)} {value}" for value in shared if not str(value).startswith("-")
        )
    return leaks
