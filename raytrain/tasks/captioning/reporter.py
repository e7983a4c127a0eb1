import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.storage import StoragePath
from raytrain.tasks import drawing
from raytrain.tasks.reporting import Collected, Prediction, Reporter, write_json_list


def spelled(tokens: Sequence[int], vocabulary: Sequence[str]) -> list[str]:
    return list(itertools.takewhile("EOS".__ne__, (vocabulary[token] for token in tokens)))


class CaptionReporter(Reporter):
    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        return {"caption": " ".join(spelled(outputs["tokens"].tolist(), self.classes))}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return {"caption": pa.string()}

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        """COCO's result format. Other data's images go by their names."""
        records = (
            {"image_id": predictions.image_id(row["name"]), "caption": row["caption"]} for row in predictions.rows()
        )
        write_json_list(folder / "results.json", records)

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        return drawing.write(image, prediction["caption"])
