"""Captions as words, and words as vectors. It needs no torch."""

import collections
import io
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from raytrain.errors import InputError, some
from raytrain.storage import StoragePath

SPECIAL = ("UNK", "EOS", "BOS")
"""They end the vocabulary. Words are in lower case, so none is one of these."""


def words_of(caption: str, replace: Mapping[str, str] | None = None) -> list[str]:
    lowered = unicodedata.normalize("NFC", caption).lower()
    kept = "".join(char for char in lowered if unicodedata.category(char)[0] not in "PS")
    return " ".join((replace or {}).get(word, word) for word in kept.split()).lower().split()


def vocabulary_of(captions: Iterable[Sequence[str]], rare: int) -> list[str]:
    counts = collections.Counter(word for words in captions for word in words)
    return [*sorted(word for word, count in counts.items() if count > rare), *SPECIAL]


def read_word_vectors(file: StoragePath, vocabulary: Sequence[str], refuses_missing: bool) -> np.ndarray:
    wanted, vectors = set(vocabulary), {}
    width, number = None, 1
    with io.TextIOWrapper(file.open(), "utf-8-sig") as lines:
        try:
            for number, line in enumerate(lines, 1):
                word, *rest = line.split(maxsplit=1) or [""]
                is_word2vec_header = number == 1 and word.isdecimal() and len(line.split()) == 2
                if word in wanted and not is_word2vec_header:
                    vector = vectors[word] = np.array("".join(rest).split(), np.float32)
                    width = width or len(vector)
                    if len(vector) != width or not np.isfinite(vector).all():
                        raise ValueError(f"expected {width} finite numbers, as on the lines before")
        except ValueError as error:
            raise InputError(f"{file}, line {number}: {error}") from None
    missing = [word for word in vocabulary if word not in vectors and word not in SPECIAL]
    if not width or (missing and refuses_missing):
        raise InputError(f"{file} has no vectors for {some(missing)}")
    known = np.stack(list(vectors.values()))
    random_vectors = np.random.RandomState(0).uniform(known.min(), known.max(), (len(vocabulary), width))
    return np.array([vectors.get(word, random_vectors[index]) for index, word in enumerate(vocabulary)], np.float32)
