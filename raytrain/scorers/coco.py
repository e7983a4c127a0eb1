from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from raytrain.data.labels.objects import Objects, Role
from raytrain.errors import InputError, some
from raytrain.formats.labels.documents import read_json
from raytrain.recipe.fields import Count
from raytrain.scorers.base import Say, Scorer
from raytrain.storage import StoragePath
from raytrain.tasks.detection.matching import Detections
from raytrain.tasks.detection.precision import COCO_MAX_DETECTIONS, CocoEvaluation, most_of_one_class

_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # so that 12, 12.0 and "12" are one id
_Side = Annotated[FiniteFloat, Field(ge=0)]


@dataclass
class _Box:
    image_id: _Id
    category_id: _Id
    bbox: tuple[FiniteFloat, FiniteFloat, _Side, _Side]


@dataclass
class _Annotation(_Box):
    iscrowd: bool | None = None
    area: FiniteFloat | None = None


@dataclass
class _Result(_Box):
    score: FiniteFloat


@dataclass
class _Image:
    id: _Id


@dataclass
class _Category:
    id: _Id
    name: str | int


@dataclass
class _Truth:
    images: Annotated[list[_Image], Field(min_length=1)]
    annotations: list[_Annotation]
    categories: list[_Category]


class Coco(Scorer):
    """COCO's AP of boxes, from its JSON of annotations and its JSON of results."""

    max_detections: Count = COCO_MAX_DETECTIONS
    """How many of an image's detections of one class count."""
    missing: Literal["empty", "skip"] = "empty"
    """An image that no result names counts as having no detections, as in COCO's evaluator, or is left out."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        predictions = predictions / "results.json" if predictions.is_folder() else predictions
        labels = _read(truth, _Truth, "COCO's images, annotations and categories")
        results = _read(predictions, list[_Result], "COCO's results, a list of image_id, category_id, bbox and score")
        # COCO's evaluator breaks ties of score by the image's id.
        images = sorted({image.id for image in labels.images}, key=lambda key: (isinstance(key, str), key))
        names = _class_names(labels.categories)
        numbers = {key: number for number, key in enumerate(names, 1)}
        annotated = _by_image(labels.annotations, truth, images, numbers, truth)
        predicted = _by_image(results, predictions, images, numbers, truth)
        images = self._scored_images(predicted, predictions, say)

        truths = [_objects(annotated[image], numbers) for image in images]
        if not (most := most_of_one_class(truths)):
            raise InputError(f"{truth} has no objects in the images that are scored")
        if most > self.max_detections:
            say(f"An image has {most:,} objects of a class, so not all can be found; raise max_detections for that.")
        found = [_detections(predicted[image], numbers) for image in images]
        evaluation = CocoEvaluation(truths, found, list(names.values()), self.max_detections)
        return evaluation.scores() | {"images": len(images)}

    def _scored_images(self, predicted: Mapping[_Id, Sequence[Any]], file: StoragePath, say: Say) -> list[_Id]:
        lacking = [image for image, results in predicted.items() if not results]
        if len(lacking) == len(predicted):
            raise InputError(f"{file} holds no results")
        if lacking:
            fate = "left out" if self.missing == "skip" else "taken to have none (missing=skip leaves them out)"
            say(f"{len(lacking):,} of {len(predicted):,} images have no results and are {fate}: {some(lacking)}")
        return [image for image, results in predicted.items() if results or self.missing == "empty"]


def _read(file: StoragePath, schema: Any, expected: str) -> Any:
    if not file.is_file():
        raise InputError(f"{file} is not a file; expected the JSON with {expected}")
    try:
        return TypeAdapter(schema).validate_python(read_json(file))
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f"[{part!r}]" for part in fault["loc"]) or "its top level"
        reason = "expected an object" if fault["type"] == "dataclass_type" else fault["msg"].lower()
        raise InputError(f"{file}, at {where}: {reason}. It should hold {expected}") from None


def _class_names(categories: Sequence[_Category]) -> dict[_Id, str]:
    """Categories that share a name are scored apart all the same."""
    names = {category.id: str(category.name) for category in categories}
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def _by_image(
    boxes: Sequence[_Box], file: StoragePath, images: Sequence[_Id], numbers: Mapping[_Id, int], truth: StoragePath
) -> dict[_Id, list[Any]]:
    by_image: dict[_Id, list[Any]] = {image: [] for image in images}
    for position, box in enumerate(boxes, 1):
        for kind, key, known in (("image", box.image_id, by_image), ("category", box.category_id, numbers)):
            if key not in known:
                raise InputError(
                    f"{file}, box {position}: no {kind} has the id {key!r}; those of {truth.name} are {some([*known])}"
                )
        by_image[box.image_id].append(box)
    return by_image


def _corners_and_classes(boxes: Sequence[_Box], numbers: Mapping[_Id, int]) -> tuple[np.ndarray, np.ndarray]:
    corners = np.array([box.bbox for box in boxes]).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    return corners, np.array([numbers[box.category_id] for box in boxes], int)


def _objects(annotations: Sequence[_Annotation], numbers: Mapping[_Id, int]) -> Objects:
    roles = np.array([Role.REGION if box.iscrowd else Role.COUNTED for box in annotations], int)
    areas = np.array([box.area or 0 for box in annotations], float)
    return Objects(*_corners_and_classes(annotations, numbers), roles, np.zeros_like(roles), areas)


def _detections(results: Sequence[_Result], numbers: Mapping[_Id, int]) -> Detections:
    corners, classes = _corners_and_classes(results, numbers)
    return Detections(corners, np.array([result.score for result in results], float), classes)
