import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.data.labels.attributes import NO_TAGS
from raytrain.storage import StoragePath
from raytrain.tasks import drawing
from raytrain.tasks.attributes.layout import Value, in_words
from raytrain.tasks.reporting import Collected, Prediction, Reporter, write_lines

_DTYPES = {"flag": pa.bool_(), "category": pa.string(), "number": pa.float32(), "tags": pa.list_(pa.string())}


class AttributeReporter(Reporter):
    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        return {"attributes": self.task.layout.guesses(np.concatenate(list(outputs.values()))), **outputs}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        fields = {column.name: _DTYPES[column.kind] for column in self.task.layout.columns}
        return {"attributes": pa.struct(fields), **super().columns(outputs)}

    def collect(self, predictions: Collected, folder: StoragePath, extras: Collection[str]) -> None:
        """As the format `table` reads it."""

        def line(*cells: Value) -> str:
            csv.writer(text := io.StringIO()).writerow(map(_as_cell, cells))
            return text.getvalue().removesuffix("\r\n")

        def lines() -> Iterator[str]:
            yield line("image", *(column.name for column in self.task.layout.columns))
            yield from (line(row["input"], *row["attributes"].values()) for row in predictions.rows())

        write_lines(folder / "attributes.csv", lines())

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        shown = {name: value for name, value in prediction["attributes"].items() if value is not False}
        height = round(1.25 * max(10, min(image.size) // 30))
        for index, (name, value) in enumerate(shown.items(), 1):  # from the bottom, since a class is at the top
            text = name if value is True else f"{name}: {in_words(value)}"
            drawing.write(image, text, (0, image.height - index * height))
        return image


def _as_cell(value: Value) -> str:
    if isinstance(value, bool | float):
        return f"{value:.7g}"
    if isinstance(value, list):
        value = json.dumps(value) if re.search(r"[|;,]", "".join(value)) else "|".join(value) or NO_TAGS
    return f"'{value}" if value.startswith(("=", "+", "-", "@")) else value  # a spreadsheet would run it
