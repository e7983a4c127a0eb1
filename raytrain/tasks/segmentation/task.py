import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain.data.batch import Batch, select
from raytrain.data.decoders import IGNORE, Decoder, MaskCoding, MaskDecoder
from raytrain.data.parts import BACKGROUND, PART, MergedDataset
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError, some
from raytrain.tasks import drawing, pixels
from raytrain.tasks.base import LABELLED, Diagnostics, Look, Outputs, Tally, Task, declared
from raytrain.tasks.partial_labels import LABELLED_CLASSES, labelled_classes, marginal_logits
from raytrain.tasks.segmentation import losses, road_scores
from raytrain.tasks.segmentation.balancing import BIAS_TAKEN_BACK, balanced_weights
from raytrain.tasks.segmentation.class_values import values_by_recipe, values_in_masks
from raytrain.tasks.segmentation.decoding import MergedMaskDecoder, recoded, whole_masks
from raytrain.tasks.segmentation.heads import Fcn8s, PyramidDecoder
from raytrain.tasks.segmentation.reporter import MaskReporter
from raytrain.tasks.segmentation.resampling import strips
from raytrain.tasks.segmentation.spec import SegmentationSpec

_MASKS_PER_READ = 64
_METRICS: tuple[str, ...] = (
    *("miou", "max_f", "max_f_threshold", "average_precision", "precision", "recall"),
    *("false_positive_rate", "false_negative_rate", "pixel_accuracy", "loss"),
)
_FALLING, _UNDIRECTED = ("false_positive_rate", "false_negative_rate", "loss"), ("max_f_threshold",)


class MaskDiagnostics(Diagnostics):
    def class_counts(self, split: Split) -> dict[str, int]:
        """The images that show each."""
        shown = sum(np.bincount(mask.ravel(), minlength=IGNORE + 1) > 0 for mask in _masks(split))
        return dict(zip(self.classes, np.asarray(shown).tolist(), strict=False))

    def empty_rows(self, split: Split) -> np.ndarray:
        return np.array([((mask == 0) | (mask == IGNORE)).all() for mask in _masks(split)], bool)

    def confusion(self, tally: Tally) -> tuple[Sequence[str], Tensor]:
        return self.classes, tally.sums["confusion"]


class Segmentation(Task):
    Spec = SegmentationSpec
    Diagnostics = MaskDiagnostics
    Reporter = MaskReporter
    spec: SegmentationSpec
    replayable = True
    compares_unlabelled = True
    columns = ("image", "mask")
    geometry = {"mask": "mask"}  # noqa: RUF012
    remembered = ("classes", "class_values", "balanced_weights")
    class_values: Sequence[Any] = ()
    """Each class's value or colour in the masks."""
    balanced_weights: Sequence[float] = ()
    readings = ("accuracy",)
    metric_names = _METRICS
    directions = declared(_METRICS, _FALLING, _UNDIRECTED)

    def __init__(self, spec: SegmentationSpec) -> None:
        super().__init__(spec)
        self.gathered = () if spec.loss == "cross_entropy" else ("overlaps",)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        class_values = values_by_recipe(self.spec.data, saved.get("classes", ()))
        super().load_state_dict({"class_values": class_values, "balanced_weights": (), **saved})
        self._name_metrics()

    def _name_metrics(self) -> None:
        self.metric_names = (*type(self).metric_names, *(f"iou/{name}" for name in self.classes))
        self.directions = declared(self.metric_names) | dict(type(self).directions)

    def learn(self, dataset: Dataset) -> None:
        self.classes = list(dataset.masks.classes if dataset.masks else ())
        self._name_metrics()
        self.input.keep_class_names_true(self.classes)
        self.class_values = values_in_masks(dataset.masks) if dataset.masks else []
        if len(self.classes) > IGNORE:
            raise InputError(f"there are {len(self.classes)} classes in all, but a mask holds at most {IGNORE}")
        if isinstance(self.spec.class_weights, list) and len(self.spec.class_weights) not in (0, len(self.classes)):
            raise InputError(f"class_weights needs one number for each of the classes {some(self.classes, 20)}")
        if self.spec.class_weights == "balanced" and not self.gathered:
            self.balanced_weights = balanced_weights(dataset, self.decoders(dataset)["mask"], len(self.classes))

    @property
    def _class_weights(self) -> Sequence[float]:
        return self.balanced_weights if self.spec.class_weights == "balanced" else self.spec.class_weights or ()

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        if not isinstance(dataset, MergedDataset):
            return samples.select(self.columns)
        by_part = [self._coding(part.header).classes for part in dataset.parts]
        columns = {name: samples[name] for name in (*self.columns, PART)}
        return pa.table(columns | labelled_classes(samples, self.classes, by_part))

    def decoders(self, dataset: Dataset) -> dict[str, Decoder]:
        if isinstance(dataset, MergedDataset):
            by_part = tuple(self._mask_decoder(part.header) for part in dataset.parts)
            return {**super().decoders(dataset), "mask": MergedMaskDecoder(by_part)}
        return {**super().decoders(dataset), "mask": self._mask_decoder(dataset)}

    def _mask_decoder(self, dataset: Dataset) -> MaskDecoder:
        coding = self._coding(dataset)  # the data may be other than what was trained on
        if coding.stretches and self.spec.fit == "letterbox":
            raise InputError("with stretch_masks a mask does not show its image's shape; set fit: stretch")
        return MaskDecoder(self.spec.size, recoded(coding, self.classes) if self.classes else coding, self.spec.fit)

    def _coding(self, dataset: Dataset) -> MaskCoding:
        if dataset.masks is None:
            raise InputError(f"the format {self.spec.data.format} does not say what its masks' values mean")
        return dataset.masks

    def head(self, features: Features) -> nn.Module:
        if self.spec.head == "fcn8s":
            return Fcn8s(features, len(self.classes), self.spec.scale_down)
        return PyramidDecoder(
            features, len(self.classes), self.spec.finest_stride, self.spec.width, self.spec.loss_stride
        )

    def outputs(self, head: nn.Module, maps: Maps, batch: Batch) -> Outputs:
        outputs: Outputs = head(maps)
        if not self.gathered:
            return outputs
        return outputs | {"overlaps": losses.overlaps(*self._compared(outputs, batch), batch.get(LABELLED_CLASSES))}

    def _compared(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """Log-probabilities and labels, as the losses take them."""
        if self.spec.class_weights == "balanced" and self.balanced_weights:
            weights = _on_device(tuple(self.balanced_weights), batch["mask"].device)
            outputs = {"logits": outputs["logits"] + BIAS_TAKEN_BACK * weights.log()[:, None, None]}
        logits = self._as_labelled(outputs, batch)
        return logits.float().log_softmax(1), losses.labels_by_cell(batch["mask"], logits.shape[2:])

    def _as_labelled(self, outputs: Outputs, batch: Batch) -> Tensor:
        """The logits, with the classes that a sample's dataset lacks counted as its background."""
        if LABELLED_CLASSES not in batch or BACKGROUND not in self.classes:
            return outputs["logits"]
        return marginal_logits(outputs["logits"], batch[LABELLED_CLASSES].bool(), self.classes.index(BACKGROUND))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        return {"probabilities": head(maps)["logits"].softmax(1)}

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        spec, compared = self.spec, self._compared(outputs, batch)
        terms = self._pixel_terms(*compared)
        if self.gathered:
            return {"accuracy": terms["accuracy"]}
        if spec.dice or spec.tversky:
            sums = losses.overlaps(*compared, batch.get(LABELLED_CLASSES))
            regions = {"dice": (spec.dice, 0.5), "tversky": (spec.tversky, spec.tversky_miss)}
            terms |= {name: weight * losses.tversky(sums, miss) for name, (weight, miss) in regions.items() if weight}
        return terms

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        labelled = (batch["mask"] != IGNORE).sum((1, 2))
        everything = torch.full_like(labelled, batch["mask"][0].numel())
        return {"accuracy": labelled, "cross_entropy": labelled if self.spec.divide_by == "labelled" else everything}

    def batch_losses(self, gathered: Batch) -> dict[str, Tensor]:
        return {self.spec.loss: losses.soft_loss(self.spec.loss, gathered["overlaps"], gathered.get(LABELLED))}

    def _pixel_terms(self, log_probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
        weights = _on_device(tuple(self._class_weights), labels.device) if self._class_weights else None
        return losses.pixel_terms(log_probabilities, labels, weights)

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        truth, classes = batch["mask"], len(self.classes)
        probability = outputs["logits"].softmax(1)
        guesses = probability.max(1).indices
        if LABELLED_CLASSES in batch:
            guesses = (
                self._scored_classes(batch[LABELLED_CLASSES].bool()).gather(1, guesses.flatten(1)).view_as(guesses)
            )
            probability = probability * batch[LABELLED_CLASSES][:, :, None, None]
        counts = pixels.count_pairs(truth, guesses, classes, classes + 1)
        sums = {
            "confusion": counts[:, :classes],
            "missed": counts[:, classes],
            "histogram": foreground_histogram(truth, probability[:, 1:].sum(1)),
        }
        return Tally(sums, {"loss": self._pixel_terms(*self._compared(outputs, batch))["cross_entropy"]})

    def tally_with_files(self, outputs: Outputs, batch: Batch, split: Split) -> Tally:
        if self.spec.score_at == "input" or not hasattr(split.reader.decoders["mask"], "whole"):  # a subclass's own
            return self.tally(outputs, batch)
        sums: Outputs = {}
        losses_by_image = outputs["logits"].new_zeros(len(batch["row"]))
        for index, mask in enumerate(whole_masks(split, batch["row"].tolist())):
            sample, truth = select(batch, slice(index, index + 1)), torch.from_numpy(mask).to(losses_by_image.device)
            for rows, probabilities in strips(outputs["logits"][index].softmax(0), self.input.canvas, mask.shape):
                tally = self.tally(
                    {"logits": probabilities[None].clamp(min=1e-30).log()}, sample | {"mask": truth[None, rows]}
                )
                sums = {name: sums.get(name, 0) + values for name, values in tally.sums.items()}
                losses_by_image[index] += tally.rows["loss"][0]
        return Tally(sums, {"loss": losses_by_image})

    def _scored_classes(self, is_labelled: Tensor) -> Tensor:
        """N x C: what each guess counts as. A class that the dataset lacks is its background or, if it has none, the
        index C: a miss of the true class, and no class's false positive."""
        count = len(self.classes)
        unlabelled = torch.full_like(is_labelled, count, dtype=torch.long)
        if BACKGROUND in self.classes:
            background = self.classes.index(BACKGROUND)
            unlabelled = unlabelled.masked_fill(is_labelled[:, background, None], background)
        return torch.where(is_labelled, torch.arange(count, device=is_labelled.device), unlabelled)

    def metrics(self, tally: Tally) -> dict[str, float]:
        confusion, missed = tally.sums["confusion"], tally.sums["missed"]
        scored_pixels = confusion.sum() + missed.sum()
        ious = pixels.ious(confusion, missed)
        return {
            "miou": ious.nanmean().item(),
            **{f"iou/{name}": iou for name, iou in zip(self.classes, ious.tolist(), strict=True)},
            **road_scores.kitti_scores(tally.sums["histogram"].numpy()),
            "pixel_accuracy": (confusion.trace().double() / scored_pixels).item(),
            "loss": (tally.rows["loss"].double().sum() / scored_pixels).item(),
        }

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        batch, outputs = look(tally.shown(6))
        tiles = []
        for image, truth, guess in zip(batch["image"], batch["mask"], outputs["logits"].argmax(1), strict=True):
            grey = image.numpy().mean(-1, keepdims=True)
            for caption, mask in (("truth", truth), ("prediction", guess)):
                tiles.append(drawing.tile(drawing.tinted(grey, mask.numpy(), len(self.classes)), caption))
        return drawing.sheet(tiles, 4)


def _masks(split: Split) -> Iterator[np.ndarray]:
    masks = split.without(["image"])
    for start in range(0, len(split), _MASKS_PER_READ):
        yield from masks.read(np.arange(start, min(start + _MASKS_PER_READ, len(split))))["mask"]


@functools.cache
def _on_device(weights: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept for good, since a CUDA graph reads it."""
    return torch.stack([torch.full((), float(weight), device=device) for weight in weights])


def foreground_histogram(truth: Tensor, probability: Tensor) -> Tensor:
    levels = road_scores.LEVELS
    level = (probability * (levels - 1)).nan_to_num().long().clamp(0, levels - 1)
    return pixels.count_pairs(torch.where(truth == IGNORE, truth, truth.clamp(max=1)), level, 2, levels)
