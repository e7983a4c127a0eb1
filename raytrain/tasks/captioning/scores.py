"""BLEU, ROUGE-L and CIDEr-D as the COCO benchmark defines them. Captions are lists of words."""

import math
from collections import Counter
from collections.abc import Sequence

Words = Sequence[str]
Grams = list[Counter[tuple[str, ...]]]
_ORDERS, _BETA, _SIGMA = 4, 1.2, 6.0


def caption_scores(references: Sequence[Sequence[Words]], candidates: Sequence[Words]) -> dict[str, float]:
    cider, pairs = Cider(references), list(zip(candidates, references, strict=True))
    return {
        "cider": cider.mean(candidates),
        **bleu(references, candidates),
        "rouge_l": sum(rouge_l(*pair) for pair in pairs) / len(pairs),
    }


def grams_of(words: Words) -> Grams:
    return [Counter(zip(*(words[start:] for start in range(order)), strict=False)) for order in range(1, _ORDERS + 1)]


def bleu_counts(references: Sequence[Sequence[Words]], candidates: Sequence[Words]) -> tuple[int, list[int], list[int]]:
    """The length of the nearest references, and for each order the matching n-grams and all of them."""
    length, matching, total = 0, [0] * _ORDERS, [0] * _ORDERS
    for candidate, own in zip(candidates, references, strict=True):
        length += min((abs(len(each) - len(candidate)), len(each)) for each in own)[1]
        for order, (grams, *known) in enumerate(zip(grams_of(candidate), *map(grams_of, own), strict=True)):
            matching[order] += sum(min(count, max(each[gram] for each in known)) for gram, count in grams.items())
            total[order] += grams.total()
    return length, matching, total


def bleu(references: Sequence[Sequence[Words]], candidates: Sequence[Words]) -> dict[str, float]:
    length, matching, total = bleu_counts(references, candidates)
    brevity = math.exp(min(0, 1 - length / max(total[0], 1e-9)))
    precisions = [(right + 1e-15) / (count + 1e-9) for right, count in zip(matching, total, strict=True)]
    return {f"bleu{order}": brevity * math.prod(precisions[:order]) ** (1 / order) for order in range(1, _ORDERS + 1)}


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    common = [_longest_common(candidate, each) for each in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(length / max(1, len(each)) for length, each in zip(common, references, strict=True))
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)


def _longest_common(one: Words, other: Words) -> int:
    lengths = [0] * (len(other) + 1)
    for word in one:
        before = list(lengths)
        for index, each in enumerate(other):
            lengths[index + 1] = before[index] + 1 if word == each else max(before[index + 1], lengths[index])
    return lengths[-1]


class Cider:
    """N-grams weigh by how few images' references have them."""

    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        grams = [[grams_of(each) for each in own] for own in references]
        self._images = math.log(len(references))
        self._having = Counter(
            gram for own in grams for gram in {gram for each in own for order in each for gram in order}
        )
        self._references = [[self._weighted(each) for each in own] for own in grams]

    def mean(self, candidates: Sequence[Words]) -> float:
        weighted = {words: self._weighted(grams_of(words)) for words in set(map(tuple, candidates))}
        total = 0.0
        for candidate, references in zip(candidates, self._references, strict=True):
            orders, length = weighted[tuple(candidate)]
            for known_orders, known_length in references:
                penalty = math.exp(-((length - known_length) ** 2) / (2 * _SIGMA**2))
                for (own, norm), (known, known_norm) in zip(orders, known_orders, strict=True):
                    shared = sum(min(own[gram], known[gram]) * known[gram] for gram in own.keys() & known.keys())
                    total += shared and penalty * shared / (norm * known_norm) / len(references)
        return 10 * total / _ORDERS / len(candidates)

    def _weighted(self, grams: Grams) -> tuple[list[tuple[dict[tuple[str, ...], float], float]], int]:
        """Each order's weights with their norm, and the caption's length in bigrams."""
        orders = [
            {gram: count * (self._images - math.log(self._having[gram] or 1)) for gram, count in each.items()}
            for each in grams
        ]
        return [(each, math.hypot(*each.values())) for each in orders], grams[1].total()
