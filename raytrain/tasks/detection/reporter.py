import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.data.tiles import Tile
from raytrain.storage import StoragePath
from raytrain.tasks import drawing
from raytrain.tasks.detection.matching import Detections
from raytrain.tasks.detection.nms import merged, merged_tiles
from raytrain.tasks.reporting import Collected, Prediction, Reporter, nested, write_json_list

THRESHOLD = "threshold/{}"
"""The metric that holds a class's best threshold."""
_THRESHOLD_WITHOUT_VALIDATION = 0.4


class BoxReporter(Reporter):
    """Writes the predictions of the format that was trained on: KITTI's, COCO's, or otherwise YOLO's."""

    tiling = "pyramid"

    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        return self._described(self._detections(outputs, frame), frame)

    def of_tiles(self, tiles: Iterable[tuple[Tile, Mapping[str, np.ndarray]]], frame: tuple[int, int]) -> Prediction:
        by_tile = ((tile, self._detections(outputs, tile.frame)) for tile, outputs in tiles)
        return self._described(merged_tiles(self.spec, by_tile, frame, self.task.most_objects), frame)

    def _detections(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Detections:
        return merged(self.spec, outputs["boxes"], outputs["scores"], frame, self.task.most_objects)

    def _described(self, detections: Detections, frame: tuple[int, int]) -> Prediction:
        labels = [self.classes[label - 1] for label in detections.classes]
        return {"boxes": detections.boxes, "scores": detections.scores, "labels": labels, "frame": frame}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return {"boxes": nested(pa.float32(), 2), "scores": pa.list_(pa.float32()), "labels": pa.list_(pa.string())}

    def files(self, name: str, prediction: Prediction, extras: Collection[str]) -> dict[str, bytes]:
        if self.spec.data.format == "coco":
            return {}
        lines, (height, width) = [], prediction["frame"]
        for label, (x1, y1, x2, y2), score in _objects(prediction):
            if self.spec.data.format == "kitti_object":
                lines.append(f"{label} 0 1 0 {x1:.3f} {y1:.3f} {x2:.3f} {y2:.3f} 0 0 0 0 0 0 0 {score:.8f}\n")
            else:
                box = ((x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
                lines.append(f"{self.classes.index(label)} {' '.join(f'{value:.6f}' for value in (*box, score))}\n")
        return {f"{name}.txt": "".join(lines).encode()}

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        if self.spec.data.format == "coco":
            write_json_list(folder / "results.json", self._coco_records(predictions))

    def _coco_records(self, predictions: Collected) -> Iterator[object]:
        ids = dict(zip(self.classes, self.task.class_ids, strict=True))
        for row in predictions.rows():
            image = {"image_id": predictions.image_id(row["name"]), "file_name": row["input"]}
            for label, (x1, y1, x2, y2), score in _objects(row):
                yield image | {"category_id": ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}

    def thresholds(self, best: Mapping[str, float]) -> dict[str, float]:
        """Above which score each class is shown. One that validation has no `best` for gets the others' median."""
        if self.spec.shown_score is not None:
            return dict.fromkeys(self.classes, self.spec.shown_score)
        usual = statistics.median(best.values()) if best else _THRESHOLD_WITHOUT_VALIDATION
        return {name: best.get(name, usual) for name in self.classes}

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        stored = {name: self.task.stored_metrics.get(THRESHOLD.format(name)) for name in self.classes}
        return self.draw_with(image, prediction, {name: value for name, value in stored.items() if value is not None})

    def draw_with(self, image: Image.Image, prediction: Prediction, best: Mapping[str, float]) -> Image.Image:
        thresholds = self.thresholds(best)
        objects = [
            (self.classes.index(label), box, f"{label} {score:.2f}")
            for label, box, score in _objects(prediction)
            if score > thresholds[label]
        ]
        return drawing.outlined(image, objects)


def _objects(prediction: Prediction) -> Iterable[tuple[str, Sequence[float], float]]:
    return zip(prediction["labels"], prediction["boxes"], prediction["scores"], strict=True)
