import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.device import Batch
from raytrain.data.samples import Dataset
from raytrain.encoders.base import Features
from raytrain.errors import InputError, some
from raytrain.tasks import drawing, tables
from raytrain.tasks.base import Look, Outputs, Tally, Task
from raytrain.tasks.classification.spec import ClassificationSpec


class Head(nn.Module):
    def __init__(self, channels: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)  # the scale of the last map differs widely among encoders
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(channels, classes)

    def forward(self, maps: list[Tensor]) -> Outputs:
        return {"logits": self.linear(self.dropout(self.norm(maps[-1].float().mean((2, 3)))))}


class Classification(Task):
    Spec = ClassificationSpec
    spec: ClassificationSpec
    columns = ("image", "label")
    metric_names = ("accuracy", "mean_class_accuracy", "loss")

    def prepare(self, dataset: Dataset) -> tuple[pa.Table, pa.Table]:
        self.classes = tables.label_names(dataset.train)
        if len(self.classes) < 2:
            raise InputError(f"classification needs at least 2 classes, but the data has only {some(self.classes)}")
        train = tables.encoded(dataset.train, self.classes)
        if not dataset.val:
            return tables.hold_out(train, self.spec.data, train["label"].to_numpy())
        if unseen := sorted(set(tables.label_names(dataset.val)) - set(self.classes)):
            raise InputError(f"the validation split has classes that the training split lacks: {some(unseen)}")
        return train, tables.encoded(dataset.val, self.classes)

    def head(self, features: Features) -> nn.Module:
        return Head(features.channels[-1], len(self.classes), self.spec.dropout)

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        smoothing = self.spec.label_smoothing
        loss = functional.cross_entropy(outputs["logits"], batch["label"], reduction="none", label_smoothing=smoothing)
        return {"cross_entropy": loss}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        right = outputs["logits"].argmax(1) == batch["label"]
        return Tally(
            rows={"label": batch["label"], "right": right, "loss": self.losses(outputs, batch)["cross_entropy"]}
        )

    def metrics(self, tally: Tally) -> dict[str, float]:
        labels, right = tally.rows["label"], tally.rows["right"].double()
        return {
            "accuracy": right.mean().item(),
            "mean_class_accuracy": (torch.bincount(labels, right) / torch.bincount(labels)).nanmean().item(),
            "loss": tally.rows["loss"].double().mean().item(),
        }

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        batch, outputs = look(drawing.spread(len(self.val), 18))
        tiles = []
        for image, label, chances in zip(batch["image"], batch["label"], outputs["logits"].softmax(1), strict=True):
            guess, truth = self.classes[int(chances.argmax())], self.classes[int(label)]
            if guess == truth:
                tiles.append(drawing.tile(image, f"{guess} {chances.max():.2f}", drawing.RIGHT))
            else:
                tiles.append(drawing.tile(image, f"{guess}, is {truth}", drawing.WRONG))
        return drawing.sheet(tiles, 6)
