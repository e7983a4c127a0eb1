import math

import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.mixing import Mix, by_share
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError, some, suggest
from raytrain.inputs.base import Input
from raytrain.plan.samplers import ClassBalancedSampler, Sampler
from raytrain.tasks import drawing, tables
from raytrain.tasks.attributes.scores import average_precision
from raytrain.tasks.base import Diagnostics, Look, Outputs, Tally, Task, declared
from raytrain.tasks.classification.heads import Flattened, Pooled
from raytrain.tasks.classification.spec import ClassificationSpec
from raytrain.tasks.labels import LabelReporter, confusion_matrix
from raytrain.tasks.splitters import Splitter


class ClassInput(Input):
    def sampler(self, table: pa.Table, key: int) -> Sampler:
        return (
            ClassBalancedSampler(table["label"].to_numpy(), key) if self.spec.balanced else super().sampler(table, key)
        )


class ClassDiagnostics(Diagnostics):
    def unfit_keys(self, dataset: Dataset) -> list[str]:
        labels = _all_labels(dataset)
        return [
            f"positive: no sample in {dataset.root} has the label '{name}'; {suggest(name, labels)}"
            for name in self.spec.positive or ()
            if name not in labels
        ]

    def class_counts(self, split: Split) -> dict[str, int]:
        return tables.counted(split.table["label"], self.classes)

    def confusion(self, tally: Tally) -> tuple[list[str], Tensor]:
        return self.classes, confusion_matrix(tally.rows["label"], tally.rows["guess"], len(self.classes))


class Classification(Task):
    Spec = ClassificationSpec
    Input = ClassInput
    Diagnostics = ClassDiagnostics
    Reporter = LabelReporter
    splitter = Splitter(stratified=True)
    spec: ClassificationSpec
    replayable = True
    columns = ("image", "label")
    readings = ("accuracy",)
    metric_names = ("accuracy", "mean_class_accuracy", "precision", "recall", "average_precision", "loss")
    directions = declared(metric_names, falling=["loss"])

    def __init__(self, spec: ClassificationSpec) -> None:
        super().__init__(spec)
        self.reads_only_pooled = spec.head in ("pooled", "low_res")

    def learn(self, dataset: Dataset) -> None:
        self.input.keep_class_names_true(_all_labels(dataset))
        self.classes = tables.label_names(self._relabelled(dataset.train))
        if len(self.classes) < 2:
            raise InputError(f"classification needs at least 2 classes, but the data has only {some(self.classes)}")

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        return tables.encoded(self._relabelled(samples), self.classes)

    def _relabelled(self, samples: pa.Table) -> pa.Table:
        if not self.spec.positive:
            return samples
        is_positive = pc.is_in(samples["label"], pa.array(self.spec.positive))
        return pa.table({"image": samples["image"], "label": pc.if_else(is_positive, "positive", "negative")})

    def mixed(self, by_image: Batch, mix: Mix) -> Batch:
        return mix.labels(by_image, ["label"])

    def head(self, features: Features) -> nn.Module:
        kind = Pooled if self.reads_only_pooled else Flattened
        return kind(self.spec, features, len(self.classes))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        return {"probabilities": head(maps)["logits"].float().softmax(1)}

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return by_share(lambda labelled: self._terms(outputs["logits"], labelled["label"]), batch)

    def _terms(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        loss = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=self.spec.label_smoothing)
        return {"cross_entropy": loss, "accuracy": (logits.argmax(1) == labels).float()}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        loss = self.losses(outputs, batch)["cross_entropy"]
        rows = {"label": batch["label"], "guess": outputs["logits"].argmax(1), "loss": loss}
        return Tally(rows=rows | ({"margin": outputs["logits"].float().diff()[:, 0]} if len(self.classes) == 2 else {}))

    def metrics(self, tally: Tally) -> dict[str, float]:
        labels, guesses, classes = tally.rows["label"], tally.rows["guess"], len(self.classes)
        right = torch.bincount(labels, (labels == guesses).double(), classes)
        true, guessed = torch.bincount(labels, minlength=classes), torch.bincount(guesses, minlength=classes)
        recalls, precisions = right / true, right / guessed.clamp(min=1)
        scored = torch.arange(2) == 1 if classes == 2 else true > 0  # of two classes, the second is what is sought
        return {
            "accuracy": (right.sum() / len(labels)).item(),
            "mean_class_accuracy": recalls.nanmean().item(),
            "precision": precisions[scored].mean().item(),
            "recall": recalls[scored].nan_to_num().mean().item(),
            "average_precision": self._average_precision(tally),
            "loss": tally.rows["loss"].double().mean().item(),
        }

    def _average_precision(self, tally: Tally) -> float:
        """Of the second of two classes. It needs no threshold, which a rare class seldom has at a half."""
        if "margin" not in tally.rows:
            return math.nan
        return average_precision(tally.rows["margin"].double().sigmoid().numpy(), tally.rows["label"].numpy() == 1)

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        batch, outputs = look(tally.shown(18))
        tiles = []
        for image, label, chances in zip(batch["image"], batch["label"], outputs["logits"].softmax(1), strict=True):
            guess, truth = self.classes[int(chances.argmax())], self.classes[int(label)]
            if guess == truth:
                tiles.append(drawing.tile(image, f"{guess} {chances.max():.2f}", drawing.RIGHT))
            else:
                tiles.append(drawing.tile(image, f"{guess}, is {truth}", drawing.WRONG))
        return drawing.sheet(tiles, 6)


def _all_labels(dataset: Dataset) -> set[str]:
    return {name for samples in (dataset.train, dataset.val) if samples for name in tables.label_names(samples)}
