"""Non-maximum suppression (NMS), or MultiNet's stitching: from a box at every cell to one per object."""

from collections.abc import Iterable

import numpy as np
import torch

from raytrain.data.canvas import Canvas
from raytrain.data.tiles import Tile
from raytrain.tasks.detection.matching import Detections, overlaps
from raytrain.tasks.detection.spec import DetectionSpec

_PASSES = (
    *((0.8, 1.0), (0.7, 0.9), (0.6, 0.8), (0.5, 0.7), (0.4, 0.6), (0.3, 0.5)),
    *((0.2, 0.4), (0.1, 0.3), (0.05, 0.2), (0.02, 0.1), (0.005, 0.4), (0.001, 0.01)),
)
_CANDIDATES_PER_BOX = 10
_USUAL_BOXES, _BOXES_PER_OBJECT = 100, 2
_CONFIDENT_SCORE = 0.25
_EDGE = 0.02  # of a tile


def box_limit(spec: DetectionSpec, most_objects: int) -> int:
    return spec.max_boxes or max(_USUAL_BOXES, _BOXES_PER_OBJECT * most_objects)


def merged(
    spec: DetectionSpec, boxes: np.ndarray, scores: np.ndarray, frame: tuple[int, int], most_objects: int = 0
) -> Detections:
    """`boxes` is cells x 4, as fractions of the model's input, and `scores` cells x classes. The result is in the
    pixels of the original image. `most_objects` are those of the fullest image in the data."""
    stitches = (spec.merge or ("stitch" if spec.head == "fastbox" else "nms")) == "stitch"
    input_size = np.tile(spec.size[::-1], 2)
    boxes = (np.trunc(boxes * input_size) if stitches else boxes * input_size).astype(np.float32)
    cells, classes = np.nonzero((scores > spec.min_score) & (boxes[:, 2:] > boxes[:, :2]).all(1, keepdims=True))
    max_boxes = box_limit(spec, most_objects)
    best = np.sort(_highest(spec, scores[cells, classes], _CANDIDATES_PER_BOX * max_boxes))
    boxes, scores, classes = boxes[cells[best]], scores[cells[best], classes[best]], classes[best]
    if stitches:
        kept, reported = stitch(boxes, scores, classes, 0.35 if spec.merge_iou is None else spec.merge_iou)
    else:
        kept = _unsuppressed(spec, boxes, scores, classes)
        reported = scores[kept]
    in_frame = Canvas(spec.size, spec.fit).boxes_to(frame, boxes[kept])
    return _best(spec, Detections(in_frame, reported, classes[kept] + 1), max_boxes)


def merged_tiles(
    spec: DetectionSpec, by_tile: Iterable[tuple[Tile, Detections]], frame: tuple[int, int], most_objects: int
) -> Detections:
    """A box that reaches an inner edge of its tile is cut off there, and is left to a tile that shows it whole."""
    whole = []
    for tile, found in by_tile:
        rows, columns = tile.window
        edges = np.array([columns.start, rows.start, columns.stop, rows.stop])
        moved = found.boxes + np.tile(edges[:2], 2).astype(np.float32)
        is_inner = edges != (0, 0, frame[1], frame[0])
        is_whole = ~((np.abs(moved - edges) < _EDGE * max(tile.frame)) & is_inner).any(1)
        whole.append((moved[is_whole], found.scores[is_whole], found.classes[is_whole]))
    boxes, scores, classes = map(np.concatenate, zip(*whole, strict=True))
    kept = _unsuppressed(spec, boxes, scores, classes)
    return _best(spec, Detections(boxes[kept], scores[kept], classes[kept]), box_limit(spec, most_objects))


def _unsuppressed(spec: DetectionSpec, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    from torchvision.ops import batched_nms

    iou = (0.6 if spec.head == "aligned" else 0.5) if spec.merge_iou is None else spec.merge_iou
    return np.asarray(batched_nms(*map(torch.from_numpy, (boxes, scores, classes)), iou).numpy())


def _best(spec: DetectionSpec, found: Detections, count: int) -> Detections:
    """Without those that lay wholly on a letterbox's padding."""
    shown = np.flatnonzero((found.boxes[:, 2:] > found.boxes[:, :2]).all(1))
    order = shown[_highest(spec, found.scores[shown], count)]
    return Detections(found.boxes[order], found.scores[order], found.classes[order])


def _highest(spec: DetectionSpec, scores: np.ndarray, count: int) -> np.ndarray:
    """A new image may be fuller than any in the data, so only the user's own limit drops a confident box."""
    confident = 0 if spec.max_boxes else np.count_nonzero(scores > _CONFIDENT_SCORE)
    return np.argsort(-scores, kind="stable")[: max(count, confident)]


def stitch(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, tau: float) -> tuple[np.ndarray, np.ndarray]:
    """MultiNet's merging, of candidates in cell order. Returns those that are kept, and the scores that they report."""
    shapes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    kept: dict[int, float] = {}
    ious: dict[int, np.ndarray] = {}
    # Per candidate, how many kept boxes overlap it, and how many of those it might replace.
    rivals, replaceable = np.zeros((2, len(boxes)), int)

    def count(index: int, change: int) -> None:
        if index not in ious:
            ious[index] = overlaps(boxes[index, None], boxes)[0][0] * (classes == classes[index])
        rivals[ious[index] > tau] += change
        replaceable[(ious[index] > max(tau, 0.7)) & (scores > scores[index])] += change

    for low, high in _PASSES:
        for index in np.flatnonzero(scores > low).tolist():
            if not rivals[index]:
                kept[index] = scores[index]
                count(index, 1)
            elif replaceable[index] and scores[index] <= high:
                near = [other for other in kept if ious[other][index] > tau]
                rival = near[np.abs(shapes[near] - shapes[index]).sum(1).argmin()]
                if scores[index] > scores[rival] and ious[rival][index] > 0.7:
                    del kept[rival]
                    kept[index] = scores[rival]
                    count(rival, -1)
                    count(index, 1)
    return np.array(list(kept), int), np.array(list(kept.values()), np.float32)
