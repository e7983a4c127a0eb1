"""BLEU, ROUGE-L and CIDEr-D as the COCO benchmark defines them. Captions are lists of words."""

import math
from collections import Counter
from collections.abc import Sequence

Words = Sequence[str]
Grams = list[Counter[tuple[str, ...]]]
_ORDERS, _BETA, _SIGMA = 4, 1.2, 6.0


def caption_scores(references: Sequence[Sequence[Words]], candidates: Sequence[Words]) -> dict[str, float]:
    rouge = sum(rouge_l(*pair) for pair in zip(candidates, references, strict=True)) / len(candidates)
    return {"cider": Cider(references).mean(candidates), **bleu(references, candidates), "rouge_l": rouge}


def grams_of(words: Words) -> Grams:
    return [Counter(zip(*(words[start:] for start in range(order)), strict=False)) for order in range(1, _ORDERS + 1)]


def bleu_counts(references: Sequence[Sequence[Words]], candidates: Sequence[Words]) -> tuple[int, list[int], list[int]]:
    """The length of the nearest references, and for each order the matching n-grams and all of them."""
    length, matching, total = 0, [0] * _ORDERS, [0] * _ORDERS
    for candidate, truths in zip(candidates, references, strict=True):
        length += min((abs(len(truth) - len(candidate)), len(truth)) for truth in truths)[1]
        for order, (grams, *known) in enumerate(zip(grams_of(candidate), *map(grams_of, truths), strict=True)):
            matching[order] += sum(min(count, max(counts[gram] for counts in known)) for gram, count in grams.items())
            total[order] += grams.total()
    return length, matching, total


def bleu(references: Sequence[Sequence[Words]], candidates: Sequence[Words]) -> dict[str, float]:
    length, matching, total = bleu_counts(references, candidates)
    brevity = math.exp(min(0, 1 - length / max(total[0], 1e-9)))
    precisions = [(right + 1e-15) / (count + 1e-9) for right, count in zip(matching, total, strict=True)]
    return {f"bleu{order}": brevity * math.prod(precisions[:order]) ** (1 / order) for order in range(1, _ORDERS + 1)}


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    common = [_longest_common(candidate, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(length / max(1, len(reference)) for length, reference in zip(common, references, strict=True))
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)


def _longest_common(one: Words, other: Words) -> int:
    lengths = [0] * (len(other) + 1)
    for word in one:
        previous = list(lengths)
        for index, other_word in enumerate(other):
            lengths[index + 1] = previous[index] + 1 if word == other_word else max(previous[index + 1], lengths[index])
    return lengths[-1]


class Cider:
    """N-grams are weighted by TF-IDF, with each image's references as one document."""

    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        grams = [[grams_of(caption) for caption in captions] for captions in references]
        self._log_images = math.log(len(references))
        per_image = ({gram for caption in captions for order in caption for gram in order} for captions in grams)
        self._document_frequency = Counter(gram for unique in per_image for gram in unique)
        self._references = [[self._weighted(caption) for caption in captions] for captions in grams]

    def mean(self, candidates: Sequence[Words]) -> float:
        weighted = {words: self._weighted(grams_of(words)) for words in set(map(tuple, candidates))}
        total = 0.0
        for candidate, references in zip(candidates, self._references, strict=True):
            orders, length = weighted[tuple(candidate)]
            for known_orders, known_length in references:
                penalty = math.exp(-((length - known_length) ** 2) / (2 * _SIGMA**2))
                for (tfidf, norm), (known, known_norm) in zip(orders, known_orders, strict=True):
                    shared = sum(min(tfidf[gram], known[gram]) * known[gram] for gram in tfidf.keys() & known.keys())
                    total += shared and penalty * shared / (norm * known_norm) / len(references)
        return 10 * total / _ORDERS / len(candidates)

    def _weighted(self, grams: Grams) -> tuple[list[tuple[dict[tuple[str, ...], float], float]], int]:
        """Each order's weights with their norm, and the caption's length in bigrams."""

        def idf(gram: tuple[str, ...]) -> float:
            return self._log_images - math.log(self._document_frequency[gram] or 1)

        orders = [{gram: count * idf(gram) for gram, count in counts.items()} for counts in grams]
        return [(tfidf, math.hypot(*tfidf.values())) for tfidf in orders], grams[1].total()
