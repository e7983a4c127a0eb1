"""Decodes masks to the model's class indices, whatever values or colours their dataset uses."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain.data import samples
from raytrain.data.decoders import IGNORE, UNREADABLE, MaskCoding, MaskDecoder, Pixels, context_of
from raytrain.data.parts import PART
from raytrain.data.split import Split
from raytrain.errors import InputError
from raytrain.host import core_count, on_all_cores
from raytrain.tasks import tables


def recoded(coding: MaskCoding, classes: Sequence[str]) -> MaskCoding:
    tables.refuse_unknown(coding.classes, classes)
    indices = {index: classes.index(name) for index, name in enumerate(coding.classes)}
    meanings = {value: indices.get(index, IGNORE) for value, index in coding.meanings.items()}
    return dataclasses.replace(coding, classes=tuple(classes), meanings=meanings)


@dataclass(frozen=True)
class MergedMaskDecoder:
    by_part: tuple[MaskDecoder, ...]
    context = (PART,)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.by_part[0].shape

    @property
    def covers(self) -> str | None:
        return "image" if all(decoder.covers for decoder in self.by_part) else None

    def __call__(self, content: bytes, *context: Any) -> Pixels:
        return self.by_part[context[0]](content)

    def whole(self, content: bytes, *context: Any) -> Pixels:
        return self.by_part[context[0]].whole(content)


def whole_masks(split: Split, rows: Sequence[int]) -> Iterator[Pixels]:
    """At their files' own sizes, which no cache holds."""
    decoder: Any = split.reader.decoders["mask"]

    def read(row: int) -> Pixels:
        reference, *context = (split.table[name][row].as_py() for name in ("mask", *context_of(decoder, "mask")))
        try:
            return np.asarray(decoder.whole(samples.load(split.reader.root, reference), *context))
        except UNREADABLE as error:
            raise InputError(f"the mask of {split.name_of(row)}: {error}") from None

    for start in range(0, len(rows), core_count()):
        yield from on_all_cores(read, rows[start : start + core_count()])
