from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain.data.batch import Batch
from raytrain.data.labels.objects import Objects, Role
from raytrain.data.mixing import Mix
from raytrain.data.parts import MergedDataset
from raytrain.data.samples import Dataset, array_column, array_of, with_incidental_column
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError
from raytrain.tasks import drawing, tables
from raytrain.tasks.base import Look, Outputs, Tally, Task, declared
from raytrain.tasks.detection import aligned, anchor_free, fastbox, geometry, precision
from raytrain.tasks.detection.diagnostics import BoxDiagnostics
from raytrain.tasks.detection.kitti_ap import KITTI_METRICS, kitti_scores
from raytrain.tasks.detection.matching import Detections
from raytrain.tasks.detection.nms import box_limit, merged
from raytrain.tasks.detection.reporter import THRESHOLD, BoxReporter
from raytrain.tasks.detection.spec import DetectionSpec
from raytrain.tasks.partial_labels import LABELLED_CLASSES, labelled_classes

_HEADS = {"aligned": aligned, "pyramid": anchor_free, "fastbox": fastbox}
_MIN_SHARE_IN_VIEW = 0.3
_MAX_IMBALANCE = 50  # beyond this, one object would outweigh its batch
_TRUTH = ("true_boxes", "classes", "roles", "difficulties", "areas")


class Detection(Task):
    """A batch has its objects' `boxes` in the model's pixels, `classes` from 1, and `roles`, padded with zeros."""

    Spec = DetectionSpec
    Diagnostics = BoxDiagnostics
    Reporter = BoxReporter
    spec: DetectionSpec
    replayable = True
    columns = ("image", "frame", "boxes", "labels", "roles", "difficulties")
    geometry = {"boxes": "boxes"}  # noqa: RUF012
    remembered = ("classes", "class_ids", "most_objects")
    readings = ("accuracy",)

    def __init__(self, spec: DetectionSpec) -> None:
        super().__init__(spec)
        self._is_kitti = spec.data.format == "kitti_object"
        names = (spec.headline, *precision.COCO_METRICS, *KITTI_METRICS * self._is_kitti)
        self.metric_names = tuple(dict.fromkeys(names))
        self.directions = declared(self.metric_names)
        self.most_objects = 0
        """In one image, of all the tables that were built: so a fuller dataset can be scored too."""

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict({"most_objects": 0, **saved})  # format 1 states its max_boxes instead

    def learn(self, dataset: Dataset) -> None:
        self.classes, self.class_ids = list(dataset.classes), list(dataset.classes.values())
        self.input.keep_class_names_true(self.classes)
        for name, samples in (("training", dataset.train), ("validation", dataset.val)):
            if samples and Role.COUNTED not in pc.list_flatten(samples["roles"]).to_numpy():
                raise InputError(f"the {name} split has no object of the classes {', '.join(self.classes)}")

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        labels, boxes = (samples[name].combine_chunks() for name in ("labels", "boxes"))
        names = ["", *self.classes]
        tables.refuse_unknown(pc.unique(labels.flatten()).to_pylist(), names)
        self.most_objects = max(self.most_objects, int(np.max(boxes.value_lengths(), initial=0)))
        frames = array_of(samples, "frame").repeat(boxes.value_lengths(), 0)
        scaled = array_column(self.input.canvas.boxes_from(frames, boxes.flatten().flatten().to_numpy().reshape(-1, 4)))
        ends = np.append(0, np.cumsum(boxes.value_lengths())).astype(np.int32)
        columns = {
            "boxes": pa.ListArray.from_arrays(ends, scaled),
            "classes": pa.ListArray.from_arrays(ends, pc.index_in(labels.flatten(), pa.array(names))),
            **{name: samples[name] for name in ("image", "roles")},
        }
        if isinstance(dataset, MergedDataset):
            by_part = [part.header.classes for part in dataset.parts]
            for index, classes in enumerate(by_part):
                found = pc.list_flatten(dataset.rows_of(index, samples)["labels"])
                tables.refuse_unknown(found.unique().to_pylist(), ["", *classes])
            columns |= labelled_classes(samples, self.classes, by_part)
        if training and self.spec.head == "aligned":
            columns["rarities"] = pa.ListArray.from_arrays(
                ends, _rarities(columns["classes"], columns["roles"], self.spec.balance)
            )
        if training:
            return pa.table(columns)
        scored = {"true_boxes": boxes, "frame": samples["frame"], "difficulties": samples["difficulties"]}
        areas = pa.ListArray.from_arrays(ends, _stated_areas(samples))
        return with_incidental_column(pa.table(columns | scored), "areas", areas)

    def mixed(self, by_image: Batch, mix: Mix) -> Batch:
        boxes, shares_in_view = mix.boxes(by_image["boxes"])
        objects = {name: by_image[name].flatten(1) for name in by_image.keys() & {"classes", "roles", "rarities"}}
        return objects | {"boxes": boxes, "roles": _roles_in_view(objects["roles"], shares_in_view)}

    def augmented(self, batch: Batch) -> Batch:
        """Cut the boxes to the image."""
        whole, (height, width) = batch["boxes"], batch["image"].shape[2:]
        boxes = torch.stack([whole[..., 0::2].clamp(0, width), whole[..., 1::2].clamp(0, height)], -1).flatten(-2)
        in_view, before = (geometry.area(box[..., 2:] - box[..., :2]) for box in (boxes, whole))
        return batch | {"boxes": boxes, "roles": _roles_in_view(batch["roles"], in_view / before.clamp(min=1e-9))}

    def head(self, features: Features) -> nn.Module:
        head: nn.Module = _HEADS[self.spec.head].Head(self.spec, features, len(self.classes))
        return head

    def outputs(self, head: nn.Module, maps: Maps, batch: Batch) -> Outputs:
        return dict(head(maps, batch) if self.spec.head == "aligned" else head(maps))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        return self._as_served(head(maps))

    def _as_served(self, outputs: Outputs) -> Outputs:
        """Boxes as shares of the image's width and height."""
        (height, width), boxes = self.spec.size, outputs["boxes"]
        shares = torch.stack([boxes[..., 0::2] / width, boxes[..., 1::2] / height], -1).flatten(-2)
        return {"boxes": shares.clamp(0, 1), "scores": outputs["scores"]}

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return dict(_HEADS[self.spec.head].losses(self.spec, outputs, batch))

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return dict(_HEADS[self.spec.head].counts(self.spec, batch))

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        boxes, scores = (output.cpu().numpy() for output in self._as_served(outputs).values())
        if LABELLED_CLASSES in batch:  # before NMS, so that they take no place among the image's best boxes
            scores = scores * batch[LABELLED_CLASSES].cpu().numpy()[:, None]
        limit = box_limit(self.spec, self.most_objects)
        found = np.zeros((len(boxes), limit, 6), np.float32)
        for index, frame in enumerate(batch["frame"].tolist()):
            kept = merged(self.spec, boxes[index], scores[index], frame, self.most_objects)
            found[index, : len(kept.scores)] = np.column_stack([kept.boxes, kept.scores, kept.classes])[:limit]
        loss = sum(values for term, values in self.losses(outputs, batch).items() if term not in self.readings)
        truth = {name: batch[name] for name in _TRUTH}
        return Tally(rows={"found": torch.from_numpy(found), "loss": torch.as_tensor(loss), **truth})

    def metrics(self, tally: Tally) -> dict[str, float]:
        evaluation = tally.derived(self.evaluation)
        kitti = kitti_scores(*tally.derived(_by_image), self.classes) if self._is_kitti else {}
        thresholds = {THRESHOLD.format(name): value for name, value in evaluation.best_thresholds().items()}
        return evaluation.scores() | kitti | thresholds

    def evaluation(self, tally: Tally) -> precision.CocoEvaluation:
        """COCO's limit on detections holds, unless the recipe has its own, or the objects themselves exceed it."""
        (truths, found), limit = tally.derived(_by_image), precision.COCO_MAX_DETECTIONS
        counts_all = self.spec.max_boxes or precision.most_of_one_class(truths) > limit
        return precision.CocoEvaluation(truths, found, self.classes, None if counts_all else limit)

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        batch, outputs = look(tally.shown(6))
        reporter, outputs, tiles = BoxReporter(self), self._as_served(outputs), []
        best = tally.derived(self.evaluation).best_thresholds()
        for index, pixels in enumerate(batch["image"].numpy()):
            objects = zip(*(batch[name][index].tolist() for name in ("classes", "boxes", "roles")), strict=True)
            truth = [(-1 if role == Role.REGION else label - 1, box, "") for label, box, role in objects if role]
            found = reporter.prediction({name: outputs[name][index].numpy() for name in outputs}, self.spec.size)
            tiles.append(drawing.tile(np.asarray(drawing.outlined(Image.fromarray(pixels), truth)), "truth"))
            drawn = reporter.draw_with(Image.fromarray(pixels), found, best)
            tiles.append(drawing.tile(np.asarray(drawn), "prediction"))
        return drawing.sheet(tiles, 4)


def _roles_in_view(roles: Tensor, shares: Tensor) -> Tensor:
    """An object that is mostly gone becomes a region to ignore."""
    is_there = (shares > 0) & (roles != Role.NONE)
    return torch.where(shares < _MIN_SHARE_IN_VIEW, Role.REGION, roles) * is_there


def _rarities(classes: pa.ListArray, roles: pa.ChunkedArray, power: float) -> np.ndarray:
    """Each object's loss weight, which is 1 on average and larger in a class with fewer objects."""
    numbers, is_object = classes.flatten().to_numpy(), pc.list_flatten(roles).to_numpy() != Role.REGION
    counts = np.bincount(numbers, is_object)
    weights = (counts.max() / counts.clip(min=1)).clip(max=_MAX_IMBALANCE)[numbers] ** power
    return np.asarray(weights / weights[is_object].mean())


def _stated_areas(samples: pa.Table) -> np.ndarray:
    """Of all objects, with 0 for those of a dataset that states none."""
    counts = pc.list_value_length(samples["boxes"]).to_numpy()
    areas = np.zeros(counts.sum())
    if "areas" in samples.column_names:
        areas[samples["areas"].is_valid().to_numpy().repeat(counts)] = pc.list_flatten(samples["areas"]).to_numpy()
    return areas


def _by_image(tally: Tally) -> tuple[list[Objects], list[Detections]]:
    truths = [Objects(*columns) for columns in zip(*(tally.rows[name].numpy() for name in _TRUTH), strict=True)]
    return truths, [Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)) for rows in tally.rows["found"].numpy()]
