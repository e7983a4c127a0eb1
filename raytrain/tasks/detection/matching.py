"""Matches detections to ground truth by COCO's rules, for all images and IoU thresholds at once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from raytrain.data.labels.objects import Objects, Role

UNMATCHED = -1


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    """From 1."""


@dataclass(frozen=True)
class Pairs:
    """Detections and truths that overlap, by their indices among those of all images."""

    detections: np.ndarray
    truths: np.ndarray
    overlaps: np.ndarray
    """The IoU or, with a region such as a crowd, the fraction of the detection that lies in it."""
    images: np.ndarray


Rows = TypeVar("Rows", Objects, Detections, Pairs)


def joined(by_image: Sequence[Rows]) -> Rows:
    columns = zip(*(vars(rows).values() for rows in by_image), strict=True)
    return type(by_image[0])(*map(np.concatenate, columns))


def selected(rows: Rows, index: np.ndarray) -> Rows:
    return type(rows)(*(column[index] for column in vars(rows).values()))


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def overlaps(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the IoU, and the intersection as a fraction of the second box."""
    sides = (np.minimum(one[:, None, 2:], other[:, 2:]) - np.maximum(one[:, None, :2], other[:, :2])).clip(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    area, other_area = box_areas(one), box_areas(other)
    union = area[:, None] + other_area - intersection
    return intersection / np.maximum(union, 1e-9), intersection / np.maximum(other_area, 1e-9)


def overlapping_pairs(truths: Sequence[Objects], found: Sequence[Detections], min_overlap: float) -> Pairs:
    """Of any classes."""
    pieces, first_truth, first_detection = [], 0, 0
    for image, (truth, detections) in enumerate(zip(truths, found, strict=True)):
        ious, covered = overlaps(truth.boxes.astype(float), detections.boxes.astype(float))
        overlap = np.where((truth.roles == Role.REGION)[:, None], covered, ious)
        rows, columns = np.nonzero(overlap >= min_overlap)
        images = np.full(len(rows), image)
        pieces.append(Pairs(columns + first_detection, rows + first_truth, overlap[rows, columns], images))
        first_truth, first_detection = first_truth + len(truth.boxes), first_detection + len(detections.boxes)
    return joined(pieces)


def greedy_matches(
    pairs: Pairs, min_overlaps: np.ndarray, priorities: np.ndarray, is_shared: np.ndarray, detection_count: int
) -> np.ndarray:
    """Detections x thresholds: the truth that each detection takes, or `UNMATCHED`.

    An image's detections choose in the order of their indices. Each takes a free truth of the highest priority, and of
    those the one that it overlaps most. A truth that `is_shared` stays free.
    """
    # Images do not compete, so the n-th detections of all images choose in one round.
    _, firsts, detection_of_pair = np.unique(pairs.detections, return_index=True, return_inverse=True)
    rounds = ranks_within(pairs.images[firsts])[detection_of_pair]
    order = np.lexsort((pairs.truths, pairs.overlaps, priorities[pairs.truths], pairs.detections, rounds))
    pairs, rounds = selected(pairs, order), rounds[order]  # now a detection likes its later pairs better

    matches = np.full((detection_count, len(min_overlaps)), UNMATCHED, np.int32)
    is_free = np.ones((len(priorities), len(min_overlaps)), bool)
    for start, stop in itertools.pairwise([*_run_starts(rounds), len(rounds)]):
        fits = (pairs.overlaps[start:stop, None] >= min_overlaps) & is_free[pairs.truths[start:stop]]
        candidates = np.where(fits, np.arange(start, stop)[:, None], UNMATCHED)
        best = np.maximum.reduceat(candidates, _run_starts(pairs.detections[start:stop]))
        rows, thresholds = np.nonzero(best != UNMATCHED)
        chosen = best[rows, thresholds]
        matches[pairs.detections[chosen], thresholds] = pairs.truths[chosen]
        is_free[pairs.truths[chosen], thresholds] = is_shared[pairs.truths[chosen]]
    return matches


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones are of its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _run_starts(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(values, prepend=-1))
