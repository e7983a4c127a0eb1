"""Label Studio's exports JSON and JSON-MIN: a list of tasks, with places in percent of the image's size."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from raytrain.data.decoders import MAX_PIXELS
from raytrain.data.labels.outlines import Outline, Runs
from raytrain.errors import InputError
from raytrain.formats.base import ANY_IMAGE_SUFFIX
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.labels.boxes import frame_of
from raytrain.formats.labels.documents import converted, read_json
from raytrain.formats.labels.drawn import Coordinate, Drawing, Shape, ellipse, polygon, rectangle
from raytrain.formats.labels.exports import Export, ExportFormat
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

_IMAGE = re.compile(rf"(?i)(?:{ANY_IMAGE_SUFFIX})(?:$|[?&#])")
_CHANNELS = 4


class _Value(msgspec.Struct, rename={"radius_x": "radiusX", "radius_y": "radiusY"}):
    x: Coordinate | None = None
    y: Coordinate | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None
    radius_x: float | None = None
    radius_y: float | None = None
    points: list[list[float]] | None = None
    rle: list[int] | None = None
    choices: list[str] = []
    labels: list[str] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    brushlabels: list[str] = []

    def names(self) -> list[str]:
        return self.rectanglelabels or self.polygonlabels or self.ellipselabels or self.brushlabels or self.labels

    def has_area(self) -> bool:
        return any(
            part is not None
            for part in (self.rectanglelabels or None, self.height, self.radius_x, self.points, self.rle)
        )


class _Result(msgspec.Struct):
    value: _Value | None = None
    id: str | int | None = None
    type: str = "region"
    from_name: str | None = None
    original_width: Coordinate = 0
    original_height: Coordinate = 0


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    updated_at: str | None = None


class LabelStudio(ExportFormat):
    suffix = ".json"
    signature = re.compile(r'"(?:from_name|was_cancelled|annotation_id|file_upload|total_annotations)"')
    expected = "Label Studio's JSON export and the images"

    def export(self, file: StoragePath, finder: ImageFinder, remarks: Remarks) -> Export:
        done: list[tuple[str, list[_Result], str]] = []
        for number, task in enumerate(read_json(file, list[dict[str, Any]], "a list of Label Studio's tasks"), 1):
            where = f"{file}, task {task.get('id', number)}"
            name = _image_name(task, where)
            if (results := _results(task, where, remarks)) is None:
                remarks.unlabelled.append(finder.named(name, file) or name)
            else:
                done.append((name, results, where))
        paths = finder.all_named([name for name, _, _ in done], file, self.skip_unreadable)
        drawings = [_drawing(file.at(path), *task[1:], remarks) for path, task in zip(paths, done, strict=True)]
        return Export(drawings, {}, [])


def _image_name(task: dict[str, Any], where: str) -> str:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    urls = [value for value in data.values() if isinstance(value, str) and _IMAGE.search(value)]
    if not urls or (len(urls) > 1 and data.get("image") not in urls):
        raise InputError(f"{where}: its data should name one image, but names {' and '.join(urls)[:400] or 'none'}")
    return str(urls[0] if len(urls) == 1 else data["image"])


def _results(task: dict[str, Any], where: str, remarks: Remarks) -> list[_Result] | None:
    """None for a task that was skipped or not yet done. A model's predictions are no labels."""
    if not isinstance(task.get("data"), dict):
        return list(_minimal_results(task, where)) if task.get("annotation_id") else None
    annotations = converted(task.get("annotations") or task.get("completions") or [], list[_Annotation], where)
    done = [annotation for annotation in annotations if not annotation.was_cancelled]
    if len(done) > 1:
        remarks.add("Images with several annotations, of which the ground truth or the latest is read", where)
    done.sort(key=lambda annotation: (bool(annotation.ground_truth), annotation.updated_at or ""))
    return done[-1].result if done else None


def _minimal_results(task: dict[str, Any], where: str) -> Iterator[_Result]:
    """JSON-MIN has each control's values under its name, among the task's data. `choice` is the templates' name."""
    for name, values in task.items():
        if name == "choice":
            yield converted({"value": values if isinstance(values, dict) else {"choices": [values]}}, _Result, where)
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict):
                yield converted(value | {"value": value, "from_name": name}, _Result, where)


def _drawing(image: StoragePath, results: Sequence[_Result], task: str, remarks: Remarks) -> Drawing:
    stated = ((result.original_height, result.original_width) for result in results)
    height, width = next(filter(all, stated), None) or frame_of(image) or (1, 1)
    drawing = Drawing(image.path, task, (height, width))
    # A region has a result for its shape, and one more for each control that says something of it.
    regions: dict[object, list[_Result]] = {}
    for number, result in enumerate(results):
        regions.setdefault(result.id or (number,), []).append(result)
    for number, region in enumerate(regions.values(), 1):
        where, values = f"{task}, region {number}", [result.value for result in region if result.value]
        if drawn := next((value for value in values if value.has_area()), None):
            names = next(filter(None, map(_Value.names, values)), None) or [region[0].from_name or ""]
            if len(names) > 1 or not names[0].strip() or (region[0].type.endswith("labels") and not values[0].names()):
                raise InputError(f"{where} should have one label")
            outline = _outline(drawn, width, height, where)
            drawing.shapes.append(Shape(where, names[0].strip(), outline, is_box=drawn.height is not None))
        elif tags := [choice.strip() for value in values for choice in value.choices]:
            drawing.tags.extend(tags)
        else:
            remarks.add(f"Results of the type {region[0].type}, left out", where)
    return drawing


def _outline(value: _Value, width: float, height: float, where: str) -> Outline:
    percent = np.array([width, height]) / 100
    if value.rle is not None:
        return _brushed(value.rle, int(width), int(height), where)
    if value.points is not None:
        return polygon((polygon(value.points, where).points() * percent).tolist(), where)
    is_ellipse = value.radius_x is not None
    place = [(value.x, value.y), (value.radius_x, value.radius_y) if is_ellipse else (value.width, value.height)]
    if any(None in pair for pair in place):
        raise InputError(f"{where} lacks its x, its y or one of its sides")
    start, sides = percent * np.array(place)
    if is_ellipse:
        return ellipse(start, sides, value.rotation or 0)
    return rectangle([*start, *(start + sides)], value.rotation or 0, pivot=start)


def _brushed(rle: Sequence[int], width: int, height: int, where: str) -> Runs:
    """A stream of bits that packs an RGBA picture, whose alpha is the stroke.

    Its head is the count of values, their width and four widths for lengths. Each block then says whether it repeats
    one value, which of the widths its length has, that length, and the value or values.
    """
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    try:
        bits = "".join(f"{byte:08b}" for byte in bytes(rle))
        total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
        if total != _CHANNELS * width * height or width * height > MAX_PIXELS:
            raise ValueError
        values = bytearray()
        while len(values) < total:
            repeats, length = take(1), take(length_bits[take(2)]) + 1
            values += bytes([take(value_bits)]) * length if repeats else bytes(take(value_bits) for _ in range(length))
    except ValueError:
        raise InputError(f"{where}: its rle is not that of a brush on {width} x {height} pixels") from None
    alpha = np.frombuffer(values, np.uint8, total)[_CHANNELS - 1 :: _CHANNELS].reshape(height, width)
    return Runs.of_pixels(alpha > alpha.max() / 2)
