"""Steps that task types share in preparing their tables."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from raytrain.errors import InputError, some
from raytrain.plan.seeds import Indices, key_of
from raytrain.recipe.task_spec import DataSpec


def label_names(table: pa.Table) -> list[str]:
    """The distinct labels: whole numbers by value, then names in order."""
    names: list[str] = pc.unique(table["label"]).to_pylist()
    return sorted(names, key=lambda name: (not name.isdecimal(), len(name) if name.isdecimal() else 0, name))


def label_indices(table: pa.Table, names: Sequence[str]) -> Indices:
    return np.asarray(pc.index_in(table["label"], pa.array(names, table["label"].type)).to_numpy(), np.int64)


def refuse_unknown(found: Iterable[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(found) - set(known)):
        raise InputError(f"the samples to score have classes that the training split lacks: {some(unknown)}")


def encoded(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """The images, with each label as its index in `names`."""
    refuse_unknown(label_names(table), names)
    return pa.table({"image": table["image"], "label": label_indices(table, names)})


def shuffled(count: int, spec: DataSpec) -> Indices:
    # numpy promises that this generator's stream never changes, and a stored run depends on its split.
    return np.random.RandomState(key_of(spec.split_seed, "split") % 2**32).permutation(count)


def hold_out(table: pa.Table, spec: DataSpec, strata: Indices | None = None) -> tuple[pa.Table, pa.Table]:
    """A seeded split. Every stratum gives about the same share, and keeps at least one sample to train on."""
    strata = np.zeros(len(table), np.int64) if strata is None else strata
    rows = shuffled(len(table), spec)
    rows = rows[np.argsort(strata[rows], kind="stable")]
    spare = rows[1:][np.diff(strata[rows]) == 0]
    if not len(spare):
        raise InputError(f"{len(table)} samples are too few to hold any out for validation; add more")
    count = min(len(spare), max(1, round(len(table) * spec.val_fraction)))
    held = np.zeros(len(table), bool)
    held[spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)]] = True
    return table.filter(~held), table.filter(held)


def counted(indices: ArrayLike, names: Sequence[str]) -> dict[str, int]:
    """A negative index counts nowhere."""
    values = np.asarray(indices, np.int64)
    return dict(zip(names, np.bincount(values[values >= 0], minlength=len(names)).tolist(), strict=True))


def hold_out_groups(table: pa.Table, spec: DataSpec, by_label: bool = False) -> tuple[pa.Table, pa.Table]:
    """The rows of a `group` stay on one side."""
    _, firsts, which = np.unique(table["group"].to_numpy(), return_index=True, return_inverse=True)
    strata = np.unique(table["label"].fill_null("").to_numpy()[firsts], return_inverse=True)[1] if by_label else None
    held = np.isin(which, hold_out(pa.table({"at": np.arange(len(firsts))}), spec, strata)[1]["at"])
    return table.filter(~held), table.filter(held)
