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
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError, some
from raytrain.plan.samplers import Sampler
from raytrain.tasks import drawing, sides, tables
from raytrain.tasks.base import Look, Outputs, Tally, declared
from raytrain.tasks.clips import frames, sampling
from raytrain.tasks.clips.base import ClipTask
from raytrain.tasks.labels import LabelReporter, confusion_of
from raytrain.tasks.reporting import Prediction
from raytrain.tasks.video import fusion
from raytrain.tasks.video.head import Head
from raytrain.tasks.video.spec import VideoSpec

_PREVIEW_CLIPS, _PREVIEW_FRAMES = 6, 4


class VideoReporter(LabelReporter):
    def of_clips(self, outputs: Mapping[str, np.ndarray]) -> Prediction:
        logits = fusion.fused_clips(outputs["logits"], self.spec.clip_fusion)
        return self.prediction({"logits": logits, "probabilities": fusion.softmax(logits)}, (0, 0))


class Video(ClipTask):
    Spec = VideoSpec
    Reporter = VideoReporter
    spec: VideoSpec
    replayable = True
    columns = ("image", "label", "frames")
    readings = ("accuracy", "loss_over_chance")
    metric_names = ("accuracy", "top5", "clip_accuracy", "loss")
    directions = declared(metric_names, falling=["loss"])

    def __init__(self, spec: VideoSpec) -> None:
        super().__init__(spec, spec.streams)
        self.crops = spec.eval_crops if self.uses_encoder else 1
        self.scored_count = 0 if spec.eval_clips == "all" else spec.eval_clips

    def learn(self, dataset: Dataset) -> None:
        self.classes = tables.label_names(_singly_labelled(dataset.train))
        if len(self.classes) < 2:
            raise InputError(f"video needs at least 2 classes, but the data has only {some(self.classes)}")
        self.spec = sides.settled(self.spec, self.classes)
        super().learn(dataset)

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        labels = tables.encoded(_singly_labelled(samples), self.classes)["label"]
        table = super().table(dataset, samples, training).drop_columns("captions")
        return table.append_column("label", labels.take(table["video"]))

    def order(self, table: pa.Table, key: int) -> Sampler:
        return sampling.Clips(self.spec, frames.lengths_of(table), key)

    def census(self, split: Split) -> dict[str, int]:
        return tables.counted(split.table["label"].filter(split.table["name"].is_valid()), self.classes)

    def head(self, features: Features) -> nn.Module:
        return Head(self.spec, self.stream_widths(features), len(self.classes))

    def outputs(self, head: nn.Module, maps: Maps, batch: Batch) -> Outputs:
        crops = 1 if "draws" in batch else self.crops
        steps = head(self.sequences(maps, batch, crops)).unflatten(0, (-1, crops))
        every = steps.flatten(1, 2)
        is_of_chances = self.spec.clip_fusion == "probabilities"
        logits = every.softmax(2).mean(1).clamp(min=1e-30).log() if is_of_chances else every.mean(1)
        return {"logits": logits, "steps": every}

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        logits = self.outputs(head, maps, {})["logits"]
        return {"logits": logits, "probabilities": logits.softmax(1)}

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

    def _by_video(self, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        firsts = np.unique(tally.rows["video"].numpy(), return_index=True)[1]
        clips = np.split(tally.rows["logits"].numpy(), firsts[1:])
        labels = tally.rows["label"].numpy()[firsts]
        return np.stack([fusion.fused_clips(each, self.spec.clip_fusion) for each in clips]), labels

    def metrics(self, tally: Tally) -> dict[str, float]:
        logits, labels = self._by_video(tally)
        return {
            "accuracy": fusion.top_accuracy(logits, labels),
            "top5": fusion.top_accuracy(logits, labels, 5),
            "clip_accuracy": fusion.top_accuracy(tally.rows["logits"].numpy(), tally.rows["label"].numpy()),
            "loss": tally.rows["loss"].double().mean().item(),
            "samples": len(labels),
        }

    def confusion(self, tally: Tally) -> tuple[list[str], Tensor]:
        logits, labels = map(torch.tensor, self._by_video(tally))
        return confusion_of(labels, logits.argmax(1), self.classes)

    def files(self, tally: Tally, look: Look) -> Iterator[tuple[str, bytes]]:
        """What `raytrain score fusion` reads."""
        logits, labels = self._by_video(tally)
        columns = {
            "name": tally.split.table["name"].drop_null(),
            "label": [self.classes[each] for each in labels],
            "logits": list(logits),
        }
        pq.write_table(
            pa.table(columns, metadata={"classes": json.dumps(self.classes)}), sink := pa.BufferOutputStream()
        )
        yield "logits.parquet", sink.getvalue().to_pybytes()

    def preview(self, tally: Tally, look: Look) -> Image.Image | None:
        if not self.uses_encoder:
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
