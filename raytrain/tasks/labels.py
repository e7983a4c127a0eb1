"""Reporting for task types that give each input one class."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.storage import Place
from raytrain.tasks import drawing
from raytrain.tasks.reporting import Collected, Prediction, Reporter, write_lines


class LabelReporter(Reporter):
    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        best = int(outputs["probabilities"].argmax())
        return {"label": self.classes[best], "score": float(outputs["probabilities"][best]), **outputs}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return {"label": pa.string(), "score": pa.float32(), **super().columns(outputs)}

    def collect(self, predictions: Collected, folder: Place, extras: Collection[str]) -> None:
        """As the format `image_list` reads it."""
        write_lines(folder / "labels.txt", (f"{row['input']}\t{row['label']}" for row in predictions.rows()))

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        return drawing.write(image, f"{prediction['label']} {prediction['score']:.2f}")
