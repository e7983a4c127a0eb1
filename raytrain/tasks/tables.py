"""Steps that task types share in preparing their tables."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from raytrain.errors import InputError, some
from raytrain.plan.seeds import Indices, key_of, uniform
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


def value_keys(column: pa.ChunkedArray) -> np.ndarray:
    """A 64-bit hash of each value, the same on every machine."""
    encoded = column.combine_chunks().dictionary_encode("encode")
    contents = (value if isinstance(value, bytes) else str(value).encode() for value in encoded.dictionary.to_pylist())
    digests = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.frombuffer(digests, "<u8")[encoded.indices.to_numpy()]


def hold_out(
    table: pa.Table, spec: DataSpec, strata: Indices | None = None, column: str = "image", least: int = 1
) -> tuple[pa.Table, pa.Table]:
    """A seeded split. Every stratum keeps a sample to train on, and at least `least` values of `column` are held."""
    strata = np.zeros(len(table), np.int64) if strata is None else strata
    if spec.hold_out == "shuffled":
        held = _shuffled_share(strata, spec)
    else:
        held = _drawn_by_name(uniform(value_keys(table[column]), key_of(spec.split_seed, "split")), strata, spec, least)
    if not held.any():
        raise InputError(f"{len(table)} samples are too few to hold any out for validation; add more")
    return table.filter(~held), table.filter(held)


def _drawn_by_name(draws: np.ndarray, strata: Indices, spec: DataSpec, least: int) -> np.ndarray:
    highest = np.zeros(strata.max() + 1)
    np.maximum.at(highest, strata, draws)
    may_go = draws < highest[strata]
    lowest = np.unique(draws[may_go])[:least]
    return np.asarray(may_go & ((draws < spec.val_fraction) | np.isin(draws, lowest)))


def _shuffled_share(strata: Indices, spec: DataSpec) -> np.ndarray:
    rows = shuffled(len(strata), spec)
    rows = rows[np.argsort(strata[rows], kind="stable")]
    spare = rows[1:][np.diff(strata[rows]) == 0]
    count = min(len(spare), max(1, round(len(strata) * spec.val_fraction)))
    held = np.zeros(len(strata), bool)
    held[spare[(2 * np.arange(count) + 1) * len(spare) // max(1, 2 * count)]] = True
    return held


def counted(indices: ArrayLike, names: Sequence[str]) -> dict[str, int]:
    """A negative index counts nowhere."""
    values = np.asarray(indices, np.int64)
    return dict(zip(names, np.bincount(values[values >= 0], minlength=len(names)).tolist(), strict=True))


def hold_out_groups(table: pa.Table, spec: DataSpec, by_label: bool = False) -> tuple[pa.Table, pa.Table]:
    """The rows of a `group` stay on one side."""
    _, firsts, which = np.unique(table["group"].to_numpy(), return_index=True, return_inverse=True)
    strata = np.unique(table["label"].fill_null("").to_numpy()[firsts], return_inverse=True)[1] if by_label else None
    groups = pa.table({"at": np.arange(len(firsts)), "group": table["group"].take(firsts)})
    held = np.isin(which, hold_out(groups, spec, strata, "group")[1]["at"])
    return table.filter(~held), table.filter(held)
