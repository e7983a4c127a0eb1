import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.mixing import Mix, by_share, of_each_image
from raytrain.data.parts import PART
from raytrain.data.samples import Dataset, array_column
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError, some
from raytrain.tasks import drawing
from raytrain.tasks.attributes import scores
from raytrain.tasks.attributes.cells import Cells
from raytrain.tasks.attributes.columns import Column, learned_columns, negated_names
from raytrain.tasks.attributes.diagnostics import AttributeDiagnostics
from raytrain.tasks.attributes.head import AttributeHead
from raytrain.tasks.attributes.layout import Layout
from raytrain.tasks.attributes.preview import card
from raytrain.tasks.attributes.reporter import AttributeReporter
from raytrain.tasks.attributes.spec import AttributesSpec
from raytrain.tasks.base import Look, Outputs, Tally, Task, declared

_HUBER_BETA = 0.5
_DTYPES = {"flags": np.uint8, "categories": np.int64, "numbers": np.float32}


class Attributes(Task):
    """A batch has the targets of each group of columns, and their weights in the loss, which are 0 where unknown."""

    Spec = AttributesSpec
    Diagnostics = AttributeDiagnostics
    Reporter = AttributeReporter
    spec: AttributesSpec
    replayable = True
    reads_only_pooled = True
    remembered = ("classes", "attributes")
    attributes: list[dict[str, Any]]
    """The columns, as JSON. `classes` names the head's outputs."""
    metric_names: tuple[str, ...] = ("score",)
    directions = declared(metric_names)

    def learn(self, dataset: Dataset) -> None:
        columns, negated = learned_columns(self.spec, dataset.train, dataset.val), negated_names(self.spec)
        if others := [column.name for column in columns if column.name in negated and column.kind != "number"]:
            raise InputError(f"mirror_negates is for numbers, not {some(others)}; columns sets a column's kind")
        self.attributes = [dataclasses.asdict(column) for column in columns]
        self._lay_out()
        kept = [column for column in columns if column.name not in negated]
        self.input.keep_class_names_true([name for column in kept for name in (column.name, *column.values)])

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        self._lay_out()

    def _lay_out(self) -> None:
        self.layout = Layout([Column(**column) for column in self.attributes])
        self.classes = [name for column in self.layout.columns for name in column.outputs]
        self.metric_names = scores.metric_names(self.layout.columns)
        falling = [name for name in self.metric_names if name.partition("/")[0] in ("mae", "loss")]
        self.directions = declared(self.metric_names, falling)

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        arrays, known_cells = {}, np.zeros(len(samples), np.float32)
        for group, columns in self.layout.groups.items():
            targets, weights = zip(*(self._encoded(column, samples) for column in columns), strict=True)
            arrays[group], arrays[f"{group}_weights"] = np.hstack(targets).astype(_DTYPES[group]), np.hstack(weights)
            known_cells += sum(column_weights[:, 0] > 0 for column_weights in weights)
        if not known_cells.any():
            raise InputError(f"no sample to score has any of {some([column.name for column in self.layout.columns])}")
        if training and (negated := negated_names(self.spec)) and "numbers" in arrays:  # their means are 0
            signs = [-1 if column.name in negated else 1 for column in self.layout.groups["numbers"]]
            arrays["mirrored_numbers"] = arrays["numbers"] * np.array(signs, np.float32)
        encoded = {name: array_column(values) for name, values in arrays.items()}
        encoded |= {PART: samples[PART]} if PART in samples.column_names else {}  # since rows are dropped
        return pa.table({"image": samples["image"], **encoded, "known_cells": known_cells}).filter(known_cells > 0)

    def _encoded(self, column: Column, samples: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        cells = Cells(column.name, [samples])
        targets, is_known = column.targets(cells, self.spec.tag_separator), cells.codes[:, None] >= 0
        if column.kind == "number":
            return is_known * (targets - column.mean) / column.std, is_known.astype(np.float32)
        # A list of tags weighs as much as any other cell.
        weights = (column.class_weights(self.spec.balance) / targets.shape[1]).astype(np.float32)
        by_cell = weights[targets, 0] if column.kind == "category" else np.where(targets, weights[1], weights[0])
        return targets, by_cell * is_known

    def mixed(self, by_image: Batch, mix: Mix) -> Batch:
        names = [key for group in self.layout.groups for key in (group, f"{group}_weights")]
        return mix.labels(by_image, by_image.keys() & {*names, "mirrored_numbers", "known_cells"})

    def augmented(self, batch: Batch) -> Batch:
        if "mirrored_numbers" not in batch or "mirrored" not in batch:
            return batch
        for name in batch.keys() & {"numbers", of_each_image("numbers")}:
            is_mirrored = batch["mirrored"].view(-1, *[1] * (batch[name].ndim - 1))
            batch = batch | {name: torch.where(is_mirrored, batch[f"mirrored_{name}"], batch[name])}
        return batch

    def head(self, features: Features) -> nn.Module:
        return AttributeHead(self.spec, features.channels[-1], len(self.classes), self.layout)

    def outputs(self, head: Any, maps: Maps, batch: Batch) -> Outputs:
        outputs: Outputs = head(maps)
        raw = outputs.pop("raw")
        return outputs if head.training else outputs | {"values": torch.cat(list(head.calibrated(raw).values()), 1)}

    def served(self, head: Any, maps: Maps) -> Outputs:
        return dict(head.calibrated(head(maps)["raw"]))

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return by_share(lambda labelled: self._terms(outputs, labelled), batch)

    def _terms(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        sums = [
            (_cell_losses(group, outputs[group], batch[group]) * batch[f"{group}_weights"]).sum(1)
            for group in self.layout.groups
        ]
        return {"loss": sum(sums[1:], sums[0])}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return by_share(lambda labelled: {"loss": labelled["known_cells"]}, batch)

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        targets = {key: batch[key] for group in self.layout.groups for key in (group, f"{group}_weights")}
        loss = self.losses(outputs, batch)["loss"] / batch["known_cells"]
        return Tally(rows={**targets, "values": outputs["values"], "loss": loss, "known_cells": batch["known_cells"]})

    def metrics(self, tally: Tally) -> dict[str, float]:
        loss = np.average(tally.rows["loss"].double().numpy(), weights=tally.rows["known_cells"].numpy())
        return scores.scores(self.layout, tally.rows["values"].numpy(), tally.rows) | {"loss": float(loss)}

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        batch, outputs = look(tally.shown(12))
        cards = []
        for index, values in enumerate(outputs["values"].numpy()):
            truths = self.layout.truths({key: column[index] for key, column in batch.items()})
            cards.append(card(self.layout, batch["image"][index], self.layout.guesses(values), truths))
        return drawing.sheet(cards, 6 if cards[0].width < 300 else 4)


def _cell_losses(group: str, outputs: Tensor, targets: Tensor) -> Tensor:
    if group == "flags":
        return functional.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none")
    if group == "categories":
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    return functional.smooth_l1_loss(outputs, targets, reduction="none", beta=_HUBER_BETA)
