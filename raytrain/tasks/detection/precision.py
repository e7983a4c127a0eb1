"""Average precision by COCO's and by KITTI's rules. It needs no torch, so that scoring a folder starts at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain.data.labels.objects import DIFFICULTIES, LEAST_HEIGHTS, Objects, Role

_SLOTS = 41


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    """From 1."""


@dataclass(frozen=True)
class Rendezvous:
    """One image's truths and detections of one class."""

    ious: np.ndarray
    """Truths x detections."""
    counted: np.ndarray
    difficulties: np.ndarray
    scores: np.ndarray
    heights: np.ndarray
    in_region: np.ndarray
    """The largest share of each detection that lies in one ignored region."""


def overlaps(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the IoU, and the intersection as a share of the second box."""
    sides = (np.minimum(one[:, None, 2:], other[:, 2:]) - np.maximum(one[:, None, :2], other[:, :2])).clip(min=0)
    both = sides[..., 0] * sides[..., 1]
    first, second = ((each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (one, other))
    return both / np.maximum(first[:, None] + second - both, 1e-9), both / np.maximum(second, 1e-9)


def detection_scores(
    truths: Sequence[Objects], found: Sequence[Detections], names: Sequence[str], kitti: bool, small_rule: bool = True
) -> dict[str, float]:
    """Means over the classes that have objects and, where there are several, each class's own figures."""
    by_class: dict[int, list[Rendezvous]] = {}
    for truth, detections in zip(truths, found, strict=True):
        for label in {*truth.classes.tolist(), *detections.classes.tolist()} - {0}:
            by_class.setdefault(label, []).append(_meeting(truth, detections, label))
    figures = {}
    for label, meetings in sorted(by_class.items()):
        if any(each.counted.any() for each in meetings):
            name = names[label - 1]
            figures[name] = {"ap50": coco_precision(meetings, 0.5)}
            figures[name] |= (
                _kitti_figures(meetings, 0.7 if name.lower() == "car" else 0.5, small_rule) if kitti else {}
            )
    means = {}
    for metric in metric_names(kitti):
        values = [each[metric] for each in figures.values() if metric in each]
        means[metric] = float(np.mean(values)) if values else float("nan")
    own = {f"{metric}/{name}": value for name, each in figures.items() for metric, value in each.items()}
    return means | (own if len(figures) > 1 else {})


def metric_names(kitti: bool) -> tuple[str, ...]:
    return ("ap50", *(f"ap{points}_{level}" for points in (40, 11, 41) for level in DIFFICULTIES if kitti))


def _meeting(truth: Objects, found: Detections, label: int) -> Rendezvous:
    own, ours = np.isin(truth.roles, (Role.COUNTED, Role.NEIGHBOUR)) & (truth.classes == label), found.classes == label
    regions = (truth.roles == Role.REGION) & ((truth.classes == 0) | (truth.classes == label))
    boxes = found.boxes[ours].astype(float)
    ious, shares = overlaps(truth.boxes.astype(float), boxes)
    counted, heights = truth.roles[own] == Role.COUNTED, boxes[:, 3] - boxes[:, 1]
    in_region = shares[regions].max(0, initial=0)
    return Rendezvous(ious[own], counted, truth.difficulties[own], found.scores[ours], heights, in_region)


def coco_precision(meetings: Sequence[Rendezvous], limit: float) -> float:
    """The mean over 101 recalls. In order of score, each detection takes the free truth that it overlaps most."""
    scores, hits = [], []
    for each in meetings:
        is_hit, ious = np.zeros(len(each.scores), bool), each.ious.copy()
        is_ignored = each.in_region >= limit
        close = np.flatnonzero((ious >= limit).any(0))
        for detection in close[np.argsort(-each.scores[close], kind="stable")]:
            fits = ious[:, detection] >= limit
            if fits.any():
                truth = ((ious[:, detection] + each.counted) * fits).argmax()
                is_hit[detection], is_ignored[detection] = each.counted[truth], not each.counted[truth]
                ious[truth] = 0
        scores.append(each.scores[~is_ignored])
        hits.append(is_hit[~is_ignored])
    true = np.concatenate(hits)[np.argsort(-np.concatenate(scores), kind="stable")].cumsum()
    precisions = _best_from_here(np.append(true / np.arange(1, len(true) + 1), 0))
    recalls = true / sum(each.counted.sum() for each in meetings)
    return float(precisions[np.searchsorted(recalls, np.linspace(0, 1, 101))].mean())


def _kitti_figures(meetings: Sequence[Rendezvous], limit: float, small_rule: bool) -> dict[str, float]:
    figures: dict[str, float] = {}
    for level, name in enumerate(DIFFICULTIES):
        slots = _kitti_slots(meetings, limit, level, LEAST_HEIGHTS[level] if small_rule else -np.inf)
        if slots is not None:
            parts = {40: slots[1:], 11: slots[::4], 41: slots}
            figures |= {f"ap{points}_{name}": float(part.mean()) for points, part in parts.items()}
    return figures


def _kitti_slots(meetings: Sequence[Rendezvous], limit: float, level: int, least_height: float) -> np.ndarray | None:
    """The precisions at 41 recalls.

    The rules match anew at each threshold. An image's matching changes only at the scores of its detections that fit
    a truth, so it is matched once at each of those, and the changes are added up over the images.
    """
    total, matched_scores, changes = 0, [], []
    for each in meetings:
        valid = (each.counted & (each.difficulties <= level)).tolist()
        is_small, total = np.trunc(each.heights) < least_height, total + sum(valid)
        may_be_false = ~is_small & (each.in_region <= limit)
        changes += [(score, 0, 1) for score in each.scores[may_be_false].tolist()]
        scores, small = each.scores.tolist(), is_small.tolist()
        fitting = [{int(index): row[index] for index in np.flatnonzero(row > limit)} for row in each.ious]
        by_score = _match([sorted(own, key=lambda index: -scores[index]) for own in fitting])
        matched_scores += [scores[index] for index, truth in by_score.items() if valid[truth] and not small[index]]
        by_iou = [sorted(own, key=lambda index: 0 if small[index] else -own[index]) for own in fitting]
        before = (0, 0)
        for score in sorted({scores[index] for own in fitting for index in own}, reverse=True):
            pairs = _match([[index for index in own if scores[index] >= score] for own in by_iou])
            true = sum(valid[truth] and not small[index] for index, truth in pairs.items())
            excused = int(may_be_false[list(pairs)].sum())
            changes.append((score, true - before[0], before[1] - excused))
            before = (true, excused)
    if not total:
        return None
    slots, table = np.zeros(_SLOTS), np.array(changes).reshape(-1, 3)
    for slot, threshold in enumerate(_thresholds(sorted(matched_scores, reverse=True), total)[:_SLOTS]):
        true, false = table[table[:, 0] >= threshold, 1:].sum(0)
        slots[slot] = true / max(1, true + false)
    return _best_from_here(slots)


def _match(wishes: Sequence[Sequence[int]]) -> dict[int, int]:
    """Each truth in turn takes the first free detection that it wishes for. Returns the truth of each taken one."""
    taken: dict[int, int] = {}
    for truth, own in enumerate(wishes):
        if (index := next((each for each in own if each not in taken), None)) is not None:
            taken[index] = truth
    return taken


def _thresholds(scores: Sequence[float], total: int) -> list[float]:
    """The scores whose recalls are nearest to 0, 1/40, 2/40 and so on."""
    chosen, recall = [], 0.0
    for index, score in enumerate(scores):
        if index == len(scores) - 1 or (index + 2) / total - recall >= recall - (index + 1) / total:
            chosen.append(score)
            recall += 1 / (_SLOTS - 1)
    return chosen


def _best_from_here(values: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(values[::-1])[::-1]
