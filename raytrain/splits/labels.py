"""Labels as spreadsheets and typists leave them. Each slip would otherwise become a class of its own."""

import dataclasses
import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.samples import Dataset
from raytrain.errors import InputError

_NO_VALUE = re.compile(r"#(N/A|[A-Z/0]+[!?])|[nN]/[aA]|NA|NaN|nan|NULL|null|<NA>")
_WHOLE = re.compile(r"(-?\d+)(?:\.0+)?")
_REMEDY = "Mend that, or set exact_labels: true under data"


def with_tidy_labels(dataset: Dataset) -> Dataset:
    """Accents are composed, and `12.0` is 12. Labels that stand for no value, or for one class twice, are refused."""
    tables = {part: table for part in ("train", "val") if (table := getattr(dataset, part))}
    labels = [label for table in tables.values() for label in table["label"].unique().drop_null().to_pylist()]
    if not all(isinstance(label, str) for label in labels):  # a format of the user's own may have numbers
        return dataset
    tidy = {label: unicodedata.normalize("NFC", label) for label in labels}
    if all(map(_WHOLE.fullmatch, tidy)):
        tidy = {label: label.partition(".")[0] for label in tidy}

    def described(label: str) -> str:
        places = ((table, pc.index(table["label"], label).as_py()) for table in tables.values())
        file = next(table["image"][row].as_py() for table, row in places if row >= 0)
        return f"'{label}' (of {dataset.root / file})" if isinstance(file, str) else f"'{label}'"

    spellings: dict[str, str] = {}
    for label, name in tidy.items():
        if _NO_VALUE.fullmatch(name):
            raise InputError(f"the label {described(label)} looks like a missing value. {_REMEDY}")
        other = spellings.setdefault(_meaning(name), label)
        if tidy[other] != name:
            raise InputError(f"the labels {described(other)} and {described(label)} look like one class. {_REMEDY}")
    words = [label for label in tidy if not _WHOLE.fullmatch(label)]
    uses = (pc.sum(pc.equal(table["label"], word)).as_py() for table in tables.values() for word in words)
    if len(words) == 1 and len(tidy) > 2 and sum(uses) == 1:
        raise InputError(f"the label {described(words[0])} is the only one that is no whole number. {_REMEDY}")
    if all(label == name for label, name in tidy.items()):
        return dataset
    for part, table in tables.items():
        given, names = (pa.array(texts, table["label"].type) for texts in (list(tidy), list(tidy.values())))
        column = names.take(pc.index_in(table["label"], given))
        tables[part] = table.set_column(table.schema.get_field_index("label"), "label", column)
    return dataclasses.replace(dataset, **tables)


def _meaning(name: str) -> str:
    """Single letters keep their case, since they are classes in character recognition."""
    plain = " ".join(unicodedata.normalize("NFKC", name).split())
    return plain.casefold().rstrip(".") if len(plain) > 1 else plain
