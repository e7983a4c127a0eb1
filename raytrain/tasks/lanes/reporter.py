import json
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from raytrain.data.labels.lanes import Lane
from raytrain.storage import StoragePath
from raytrain.tasks import drawing
from raytrain.tasks.lanes import points
from raytrain.tasks.reporting import Collected, Prediction, Reporter, nested, png, write_lines


class LaneReporter(Reporter):
    """TuSimple's JSON lines for a model trained on that format, and otherwise CULane's `.lines.txt`."""

    extras = {"probabilities": "each lane's smoothed map as <name>_<slot>_avg.png, and <name>.exist.txt"}  # noqa: RUF012

    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        maps, exists = points.smoothed(self.spec, outputs["probabilities"]), outputs["exists"]
        if self.task.is_tusimple:
            ys = points.tusimple_rows(frame)
            by_slot = points.tusimple_lanes(self.spec, maps, exists, frame, ys)
            lanes = {slot: points.as_points(xs, ys) for slot, xs in by_slot.items()}
        else:
            lanes = points.culane_lanes(self.spec, maps, exists, frame, self.spec.points or self.task.rows_with_lanes)
        polylines = [lane.tolist() for lane in lanes.values()]
        return {"lanes": polylines, "slots": list(lanes), "exists": exists, "maps": maps}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return {"lanes": nested(pa.float32(), 3), "slots": pa.list_(pa.int32()), "exists": pa.list_(pa.float32())}

    def files(self, name: str, prediction: Prediction, extras: Collection[str]) -> dict[str, bytes]:
        lines = "".join("".join(f"{x:.0f} {y:.0f} " for x, y in lane) + "\n" for lane in prediction["lanes"])
        files = {} if self.task.is_tusimple else {f"{name}.lines.txt": lines.encode()}
        if "probabilities" in extras:
            for slot, lane_map in enumerate(prediction["maps"], 1):
                files[f"{name}_{slot}_avg.png"] = png(Image.fromarray(lane_map))
            files[f"{name}.exist.txt"] = "".join(f"{int(score > 0.5)} " for score in prediction["exists"]).encode()
        return files

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        if self.task.is_tusimple:
            write_lines(folder / "predictions.json", _tusimple_lines(predictions))

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        return traced(image, dict(zip(prediction["slots"], prediction["lanes"], strict=True)))


def traced(image: Image.Image, lanes: Mapping[int, Lane | Sequence[Sequence[float]]]) -> Image.Image:
    """Draws in place, each slot in its colour."""
    for slot, lane in lanes.items():
        colour = tuple(drawing.class_colours(slot + 1)[slot].astype(int))
        ImageDraw.Draw(image).line([(x, y) for x, y in lane], colour, max(2, image.width // 250), "curve")
    return image


def _tusimple_lines(predictions: Collected) -> Iterator[str]:
    milliseconds = round(1000 * predictions.seconds / max(1, predictions.count), 3)
    for row in predictions.rows():
        rows = points.tusimple_rows((row["height"], row["width"])).tolist()
        suffix = posixpath.splitext(row["input"])[1]
        lanes = [{y: int(x) for x, y in lane} for lane in row["lanes"]]
        record = {"raw_file": row["name"].removesuffix(suffix) + suffix, "h_samples": rows, "run_time": milliseconds}
        yield json.dumps(record | {"lanes": [[lane.get(y, points.ABSENT) for y in rows] for lane in lanes]})
