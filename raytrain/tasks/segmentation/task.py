import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.decoders import IGNORE, Decoder, MaskDecoder
from raytrain.data.device import Batch
from raytrain.data.samples import Dataset
from raytrain.encoders.base import Features
from raytrain.errors import InputError, some
from raytrain.tasks import drawing
from raytrain.tasks.base import Look, Outputs, Tally, Task
from raytrain.tasks.segmentation import metrics
from raytrain.tasks.segmentation.head import Fcn8s
from raytrain.tasks.segmentation.spec import SegmentationSpec


class Segmentation(Task):
    Spec = SegmentationSpec
    spec: SegmentationSpec
    columns = ("image", "mask")
    geometry = {"mask": "mask"}  # noqa: RUF012
    metric_names = ("miou", "max_f", "max_f_threshold", "average_precision", "pixel_accuracy", "loss")

    def prepare(self, dataset: Dataset) -> tuple[pa.Table, pa.Table]:
        if dataset.masks is None:
            raise InputError(f"the format {self.spec.data.format} does not say what its masks' values mean")
        self.coding, self.classes = dataset.masks, dataset.masks.classes
        if self.spec.class_weights and len(self.spec.class_weights) != len(self.classes):
            raise InputError(f"class_weights needs one number for each of the classes {some(self.classes, 20)}")
        return super().prepare(dataset)

    def decoders(self) -> dict[str, Decoder]:
        return {**super().decoders(), "mask": MaskDecoder(self.spec.size, self.coding)}

    def head(self, features: Features) -> nn.Module:
        return Fcn8s(features, len(self.classes), self.spec.size)

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        logits, weights = outputs["logits"], self.spec.class_weights
        weight = torch.tensor(weights).to(logits.device, non_blocking=True) if weights else None
        loss = functional.cross_entropy(logits, batch["mask"].long(), weight, ignore_index=IGNORE, reduction="none")
        return {"cross_entropy": loss.sum((1, 2))}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"cross_entropy": (batch["mask"] != IGNORE).sum((1, 2))}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        truth, classes = batch["mask"], len(self.classes)
        probability = outputs["logits"].softmax(1)
        sums = {
            "confusion": metrics.count_pairs(truth, probability.max(1).indices, classes, classes),
            "histogram": metrics.foreground_histogram(truth, probability[:, 1:].sum(1)),
            "loss": self.losses(outputs, batch)["cross_entropy"].double().sum(),
        }
        return Tally(sums)

    def metrics(self, tally: Tally) -> dict[str, float]:
        confusion = tally.sums["confusion"]
        return {
            "miou": metrics.mean_iou(confusion),
            **metrics.kitti_scores(tally.sums["histogram"]),
            "pixel_accuracy": (confusion.trace().double() / confusion.sum()).item(),
            "loss": (tally.sums["loss"] / confusion.sum()).item(),
        }

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        batch, outputs = look(drawing.spread(len(self.val), 6))
        colours = np.zeros((IGNORE + 1, 3))  # ignored pixels darken
        colours[: len(self.classes)] = drawing.class_colours(len(self.classes))
        tiles = []
        for image, truth, guess in zip(batch["image"], batch["mask"], outputs["logits"].argmax(1), strict=True):
            for caption, mask in (("truth", truth.numpy()), ("prediction", guess.numpy())):
                grey = image.numpy().mean(-1, keepdims=True)
                tinted = np.where(mask[..., None] == 0, grey, 0.45 * grey + 0.55 * colours[mask])
                tiles.append(drawing.tile(tinted, caption))
        return drawing.sheet(tiles, 4)
