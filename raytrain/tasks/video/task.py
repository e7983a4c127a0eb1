import json
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.fields import Geometry
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError, some
from raytrain.inputs.clips.input import ClipInput
from raytrain.tasks import drawing, tables
from raytrain.tasks.base import Diagnostics, Look, Outputs, Tally, declared
from raytrain.tasks.clips.base import ClipTask
from raytrain.tasks.labels import LabelReporter, confusion_matrix
from raytrain.tasks.reporting import Prediction
from raytrain.tasks.splitters import GroupSplitter
from raytrain.tasks.video import fusion
from raytrain.tasks.video.head import Head
from raytrain.tasks.video.spec import VideoSpec

_PREVIEW_CLIPS, _PREVIEW_FRAMES = 6, 4


class VideoReporter(LabelReporter):
    def of_clips(self, outputs: Mapping[str, np.ndarray]) -> Prediction:
        logits = fusion.fused_clips(outputs["logits"], self.spec.clip_fusion)
        return self.prediction({"logits": logits, "probabilities": fusion.softmax(logits)}, (0, 0))


class VideoInput(ClipInput):
    def __init__(self, spec: VideoSpec, geometry: Mapping[str, Geometry]) -> None:
        super().__init__(spec, geometry)
        self.eval_crops = spec.eval_crops if self.uses_encoder else 1
        self.eval_clips = 0 if spec.eval_clips == "all" else spec.eval_clips


class VideoDiagnostics(Diagnostics):
    def class_counts(self, split: Split) -> dict[str, int]:
        return tables.counted(split.table["label"].filter(split.table["name"].is_valid()), self.classes)

    def confusion(self, tally: Tally) -> tuple[list[str], Tensor]:
        logits, labels = map(torch.tensor, tally.derived(self.task.by_video))
        return self.classes, confusion_matrix(labels, logits.argmax(1), len(self.classes))

    def files(self, tally: Tally, look: Look) -> Iterator[tuple[str, bytes]]:
        """What `raytrain score fusion` reads."""
        logits, labels = tally.derived(self.task.by_video)
        names, classes = tally.split.table["name"].drop_null(), [self.classes[label] for label in labels]
        columns, sink = {"name": names, "label": classes, "logits": list(logits)}, pa.BufferOutputStream()
        pq.write_table(pa.table(columns, metadata={"classes": json.dumps(self.classes)}), sink)
        yield "logits.parquet", sink.getvalue().to_pybytes()


class Video(ClipTask):
    Spec = VideoSpec
    Input = VideoInput
    Diagnostics = VideoDiagnostics
    Reporter = VideoReporter
    splitter = GroupSplitter(stratified=True)
    spec: VideoSpec
    replayable = True
    columns = ("image", "label", "frames")
    readings = ("accuracy", "loss_over_chance")
    metric_names = ("accuracy", "top5", "clip_accuracy", "loss")
    directions = declared(metric_names, falling=["loss"])

    def learn(self, dataset: Dataset) -> None:
        self.classes = tables.label_names(_singly_labelled(dataset.train))
        if len(self.classes) < 2:
            raise InputError(f"video needs at least 2 classes, but the data has only {some(self.classes)}")
        self.input.keep_class_names_true(self.classes)
        super().learn(dataset)

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        labels = tables.encoded(_singly_labelled(samples), self.classes)["label"]
        table = super().table(dataset, samples, training).drop_columns("captions")
        return table.append_column("label", labels.take(table["video"]))

    def head(self, features: Features) -> nn.Module:
        return Head(self.spec, self.stream_widths(features), len(self.classes))

    def outputs(self, head: nn.Module, maps: Maps, batch: Batch) -> Outputs:
        return self._outputs(head, maps, batch, self.input.crop_count(maps, len(batch["row"])))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        logits = self._outputs(head, maps, {}, self.input.eval_crops)["logits"]
        return {"logits": logits, "probabilities": logits.softmax(1)}

    def _outputs(self, head: nn.Module, maps: Maps, batch: Batch, crops: int) -> Outputs:
        steps = head(self.input.sequences(maps, batch, crops)).unflatten(0, (-1, crops)).flatten(1, 2)
        if self.spec.clip_fusion == "probabilities":
            return {"logits": steps.softmax(2).mean(1).clamp(min=1e-30).log(), "steps": steps}
        return {"logits": steps.mean(1), "steps": steps}

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        steps, labels = outputs["steps"].transpose(1, 2), batch["label"][:, :1]
        loss = functional.cross_entropy(
            steps, labels.expand(-1, steps.shape[2]), reduction="none", label_smoothing=self.spec.label_smoothing
        ).mean(1)
        right = (outputs["logits"].argmax(1) == labels[:, 0]).float()
        return {"cross_entropy": loss, "accuracy": right, "loss_over_chance": loss / np.log(len(self.classes))}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        rows = {name: batch[name][:, 0] for name in ("label", "video")}
        return Tally(rows=rows | {"logits": outputs["logits"], "loss": self.losses(outputs, batch)["cross_entropy"]})

    def by_video(self, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        firsts = np.unique(tally.rows["video"].numpy(), return_index=True)[1]
        clips = np.split(tally.rows["logits"].numpy(), firsts[1:])
        labels = tally.rows["label"].numpy()[firsts]
        return np.stack([fusion.fused_clips(logits, self.spec.clip_fusion) for logits in clips]), labels

    def metrics(self, tally: Tally) -> dict[str, float]:
        logits, labels = tally.derived(self.by_video)
        return {
            "accuracy": fusion.top_accuracy(logits, labels),
            "top5": fusion.top_accuracy(logits, labels, 5),
            "clip_accuracy": fusion.top_accuracy(tally.rows["logits"].numpy(), tally.rows["label"].numpy()),
            "loss": tally.rows["loss"].double().mean().item(),
            "samples": len(labels),
        }

    def preview(self, tally: Tally, look: Look) -> Image.Image | None:
        if not self.input.uses_encoder:
            return None
        batch, outputs = look(tally.shown(_PREVIEW_CLIPS))
        shown, tiles = drawing.spread(self.spec.clip, _PREVIEW_FRAMES), []
        for clip, label, guess in zip(
            batch["image"], batch["label"][:, 0].tolist(), outputs["logits"].argmax(1).tolist(), strict=True
        ):
            captions = [self.classes[guess], "" if guess == label else f"is {self.classes[label]}", "", ""]
            colour = drawing.RIGHT if guess == label else drawing.WRONG
            tiles += [
                drawing.tile(clip[frame], caption, colour) for frame, caption in zip(shown, captions, strict=False)
            ]
        return drawing.sheet(tiles, 2 * len(shown))


def _singly_labelled(samples: pa.Table) -> pa.Table:
    for name, label in zip(samples["name"].to_pylist(), samples["label"].to_pylist(), strict=True):
        if label is None or (len(label.split()) > 1 and all(map(str.isdecimal, label.split()))):
            raise InputError(f"{name} needs one label, but has {label or 'none, or several'}")
    return samples
