"""Reporting for task types that give each input one class."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from raytrain.storage import StoragePath
from raytrain.tasks import drawing
from raytrain.tasks.reporting import Collected, Prediction, Reporter, write_lines

_MOST_CONFUSED = 1000


def confusion_of(labels: Tensor, guesses: Tensor, classes: Sequence[str]) -> tuple[list[str], Tensor]:
    """Of thousands of classes, those that are missed most."""
    missed = torch.bincount(labels[labels != guesses], minlength=len(classes))
    kept = missed.argsort(descending=True, stable=True)[:_MOST_CONFUSED].sort().values
    among = torch.isin(labels, kept) & torch.isin(guesses, kept)
    rows, columns = (torch.searchsorted(kept, each[among]) for each in (labels, guesses))
    counts = torch.bincount(rows * len(kept) + columns, minlength=len(kept) ** 2).view(len(kept), -1)
    return [classes[each] for each in kept.tolist()], counts


class LabelReporter(Reporter):
    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        best = int(outputs["probabilities"].argmax())
        return {"label": self.classes[best], "score": float(outputs["probabilities"][best]), **outputs}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return {"label": pa.string(), "score": pa.float32(), **super().columns(outputs)}

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        """As the format `image_list` reads it."""
        write_lines(folder / "labels.txt", (f"{row['input']}\t{row['label']}" for row in predictions.rows()))

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        return drawing.write(image, f"{prediction['label']} {prediction['score']:.2f}")
