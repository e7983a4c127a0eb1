"""Decodes masks to the model's class indices, whatever values or colours their dataset uses."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.data.decoders import IGNORE, MaskCoding, MaskDecoder, Pixels
from raytrain.data.parts import PART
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
