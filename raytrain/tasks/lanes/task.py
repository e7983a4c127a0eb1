from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.decoders import IGNORE, Decoder
from raytrain.data.labels.lanes import LaneMaskDecoder, by_number
from raytrain.data.samples import Dataset, array_of
from raytrain.data.split import Split
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError
from raytrain.tasks import drawing, pixels, tables
from raytrain.tasks.base import Diagnostics, Look, Outputs, Tally, Task, declared
from raytrain.tasks.lanes import official, points
from raytrain.tasks.lanes.head import Head
from raytrain.tasks.lanes.reporter import LaneReporter
from raytrain.tasks.lanes.spec import LanesSpec

_CULANE = ("f1", "precision", "recall", "true_positives", "false_positives", "false_negatives")
_TUSIMPLE = ("accuracy", "fp", "fn")
_TRUTH = ("frame", "points", "lane_count", "category", "rows")


class LaneDiagnostics(Diagnostics):
    def class_counts(self, split: Split) -> dict[str, int]:
        return tables.counted(split.targets(np.arange(len(split)))["flags"].nonzero()[1], self.classes)

    def empty_rows(self, split: Split) -> np.ndarray:
        return np.asarray(~split.targets(np.arange(len(split)))["flags"].any(1))

    def confusion(self, tally: Tally) -> tuple[list[str], Tensor]:
        return ["background", *self.classes], tally.sums["confusion"]


class Lanes(Task):
    Spec = LanesSpec
    Diagnostics = LaneDiagnostics
    Reporter = LaneReporter
    spec: LanesSpec
    replayable = True
    columns = ("image", "mask", "flags", *_TRUTH)
    geometry = {"mask": "mask"}  # noqa: RUF012
    remembered = ("classes", "rows_with_lanes")
    readings = ("lane_accuracy", "background_accuracy")

    def __init__(self, spec: LanesSpec) -> None:
        super().__init__(spec)
        self.is_tusimple = spec.data.format == "tusimple"
        self.metric_names = (*_TUSIMPLE * self.is_tusimple, *_CULANE, *self.readings, "miou", "loss")
        self.directions = declared(
            self.metric_names, falling=["fp", "fn", "false_positives", "false_negatives", "loss"]
        )

    def learn(self, dataset: Dataset) -> None:
        self.classes, lanes = list(dataset.classes), dataset.train["points"].combine_chunks()
        ys = lanes.flatten().flatten().to_numpy()[2::3]
        if not len(ys):
            raise InputError("no training image has a lane")
        heights = array_of(dataset.train, "frame")[:, 0].repeat(lanes.value_lengths())
        self.rows_with_lanes = 2 + int(np.clip(1 - (ys / heights).min(), 0, 1 - 2 * points.GAP) / points.GAP)

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        if len(dataset.classes) != len(self.classes):
            raise InputError(
                f"the data has {len(dataset.classes)} lane slots and the model {len(self.classes)}; set slots"
            )
        return samples.drop_columns(list(_TRUTH)) if training else samples

    def decoders(self, dataset: Dataset) -> dict[str, Decoder]:
        return {**super().decoders(dataset), "mask": LaneMaskDecoder(self.spec.size, len(dataset.classes))}

    def augmented(self, batch: Batch) -> Batch:
        """In a mirror, the leftmost lane is the rightmost."""
        mirrored, mask, flags = batch["mirrored"][:, None], batch["mask"], batch["flags"]
        changes = mirrored[..., None] & (mask > 0) & (mask != IGNORE)
        mask = torch.where(changes, len(self.classes) + 1 - mask, mask)
        return batch | {"mask": mask, "flags": torch.where(mirrored, flags.flip(1), flags)}

    def head(self, features: Features) -> nn.Module:
        return Head(self.spec, features, len(self.classes))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        return _as_served(head(maps))

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """The segmentation loss is divided by all pixels, and not by the sum of their weights."""
        logits, mask = outputs["logits"], batch["mask"]
        weights = logits.new_ones(logits.shape[1])
        weights[:1].fill_(self.spec.background_weight)
        pixel_losses = functional.cross_entropy(logits, mask.long(), weights, ignore_index=IGNORE, reduction="none")
        existence = functional.binary_cross_entropy_with_logits(
            outputs["existence"], batch["flags"].float(), reduction="none"
        )
        right = pixels.are_right(logits, mask)
        return {
            "segmentation": pixel_losses.mean((1, 2)),
            "existence": self.spec.existence_weight * existence.mean(1),
            "lane_accuracy": (right & (mask > 0)).sum((1, 2)),
            "background_accuracy": (right & (mask == 0)).sum((1, 2)),
        }

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        labelled, background = (batch["mask"] != IGNORE).sum((1, 2)), (batch["mask"] == 0).sum((1, 2))
        return {"lane_accuracy": labelled - background, "background_accuracy": background}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        served, terms, classes = _as_served(outputs), self.losses(outputs, batch), len(self.classes) + 1
        on_host = {name: (batch | served)[name].cpu().numpy() for name in (*served, *_TRUTH)}
        samples = [{name: values[index] for name, values in on_host.items()} for index in range(len(batch["row"]))]
        figures = list(map(self._figures, samples))
        rows = {"figures": torch.tensor(figures, dtype=torch.float64), "category": batch["category"]}
        confusion = pixels.count_pairs(batch["mask"], outputs["logits"].max(1).indices, classes, classes)
        return Tally({"confusion": confusion}, rows | {"loss": terms["segmentation"] + terms["existence"]})

    def _figures(self, sample: Mapping[str, np.ndarray]) -> list[float]:
        """CULane's three counts, and then TuSimple's three figures."""
        spec, frame, by_lane = self.spec, tuple(sample["frame"].tolist()), by_number(sample["points"])
        truths = [by_lane.get(number + 1, np.zeros((0, 2))) for number in range(sample["lane_count"])]
        maps, tusimple = points.smoothed(spec, sample["probabilities"]), ()
        if self.is_tusimple:
            ys = np.trim_zeros(sample["rows"], "b")
            xs = list(points.tusimple_lanes(spec, maps, sample["exists"], frame, ys).values())
            true_xs = [np.array([{y: x for x, y in lane}.get(y, points.ABSENT) for y in ys]) for lane in truths]
            found, tusimple = [points.as_points(lane, ys) for lane in xs], official.tusimple_metrics(true_xs, xs, ys)  # type: ignore[assignment]
        else:
            row_count = spec.points or self.rows_with_lanes
            found = list(points.culane_lanes(spec, maps, sample["exists"], frame, row_count).values())
        return [*official.culane_counts(truths, found, frame, official.stroke_width(frame), spec.iou), *tusimple]

    def metrics(self, tally: Tally) -> dict[str, float]:
        figures, confusion = tally.rows["figures"].numpy(), tally.sums["confusion"].double()
        return {
            **dict(zip(_TUSIMPLE, figures[:, 3:].mean(0).tolist(), strict=False)),
            **official.culane_scores(figures[:, :3].astype(int), tally.rows["category"].numpy()),
            "lane_accuracy": (confusion[1:, 1:].trace() / confusion[1:].sum()).item(),
            "background_accuracy": (confusion[0, 0] / confusion[0].sum()).item(),
            "miou": pixels.ious(confusion)[1:].nanmean().item(),
            "loss": tally.rows["loss"].double().mean().item(),
        }

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        batch, outputs = look(tally.shown(6))
        reporter, served, tiles = LaneReporter(self), _as_served(outputs), []
        for index, (image, mask) in enumerate(zip(batch["image"].numpy(), batch["mask"].numpy(), strict=True)):
            found = reporter.prediction({name: served[name][index].numpy() for name in served}, self.spec.size)
            tiles.append(drawing.tile(drawing.tinted(image, mask, len(self.classes) + 1), "truth"))
            tiles.append(drawing.tile(np.asarray(reporter.draw(Image.fromarray(image), found)), "prediction"))
        return drawing.sheet(tiles, 4)


def _as_served(outputs: Outputs) -> Outputs:
    return {"probabilities": outputs["logits"].softmax(1), "exists": outputs["existence"].sigmoid()}
