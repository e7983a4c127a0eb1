"""How a task holds out validation samples from data that has no such split."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raytrain.errors import InputError
from raytrain.plan.seeds import Indices, key_of, uniform
from raytrain.recipe.task_spec import DataSpec
from raytrain.tasks.tables import label_indices, label_names


@dataclass(frozen=True)
class Splitter:
    """File by file."""

    stratified: bool = False
    """Whether every class keeps samples to train on."""
    by: str = "image"
    """The column whose values stay on one side."""
    kept_apart: tuple[str, ...] = ("image",)
    """The format's columns in which training and validation should share no value."""

    def __call__(self, samples: pa.Table, spec: DataSpec) -> tuple[pa.Table, pa.Table]:
        return hold_out(samples, spec, label_indices(samples, label_names(samples)) if self.stratified else None)


@dataclass(frozen=True)
class GroupSplitter(Splitter):
    """The rows of a `group`, such as a recording, stay on one side."""

    by: str = "group"
    kept_apart: tuple[str, ...] = ("image", "group")

    def __call__(self, samples: pa.Table, spec: DataSpec) -> tuple[pa.Table, pa.Table]:
        _, firsts, group_of_row = np.unique(samples["group"].to_numpy(), return_index=True, return_inverse=True)
        strata = None
        if self.stratified:
            strata = np.unique(samples["label"].fill_null("").to_numpy()[firsts], return_inverse=True)[1]
        groups = pa.table({"index": np.arange(len(firsts)), "group": samples["group"].take(firsts)})
        is_held = np.isin(group_of_row, hold_out(groups, spec, strata, "group")[1]["index"])
        return samples.filter(~is_held), samples.filter(is_held)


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
