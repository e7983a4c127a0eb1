"""Steps that task types share in preparing their tables."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from raytrain.errors import InputError, some
from raytrain.plan.seeds import Indices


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


def counted(indices: ArrayLike, names: Sequence[str]) -> dict[str, int]:
    """A negative index counts nowhere."""
    values = np.asarray(indices, np.int64)
    return dict(zip(names, np.bincount(values[values >= 0], minlength=len(names)).tolist(), strict=True))
