"""Reporting for task types that give each input one class."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from raytrain.storage import StoragePath
from raytrain.tasks import drawing
from raytrain.tasks.reporting import Collected, Prediction, Reporter, write_lines


def confusion_matrix(labels: Tensor, guesses: Tensor, classes: int) -> Tensor:
    """Sparse, since there may be tens of thousands of classes."""
    pairs = torch.stack([labels, guesses])
    return torch.sparse_coo_tensor(pairs, torch.ones_like(labels), (classes, classes), check_invariants=True)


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
