import posixpath
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.tasks import drawing
from raytrain.tasks.reporting import Prediction, Reporter, png, resized


class MaskReporter(Reporter):
    """A PNG in the training masks' values or colours or, for KITTI road, the benchmark's grey picture of the road's
    probability. A prediction's `mask` has those values, and its `indices` are indices into `classes`."""

    extras = {"probabilities": "a grey PNG of the probability of anything but the first class"}  # noqa: RUF012

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        count, stored = len(self.classes), np.array(getattr(task, "class_values", ()))
        is_by_colour = stored.ndim == 2
        values = stored if len(stored) and not is_by_colour else np.arange(count)
        self._values: np.ndarray = values.astype(np.uint8 if 0 <= values.min() <= values.max() <= 255 else np.int32)
        self._colours = stored if is_by_colour else np.vstack([[0, 0, 0], drawing.class_colours(count)[1:]])

    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        first, *others = outputs["probabilities"]
        best = background = resized(first[None], frame)[0]
        indices = np.zeros(frame, np.uint8)
        for index, probabilities in enumerate(others, 1):  # class by class, since a photo can be large
            probabilities = resized(probabilities[None], frame)[0]
            indices[probabilities > best] = index
            best = np.maximum(best, probabilities)
        pixels = np.array(Image.fromarray(indices).histogram()[: len(self.classes)])
        return {"mask": self._values[indices], "indices": indices, "foreground": 1 - background, "pixels": pixels}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return {"pixels": pa.list_(pa.int64())}

    def files(self, name: str, prediction: Prediction, extras: Collection[str]) -> dict[str, bytes]:
        def grey() -> bytes:
            return png(Image.fromarray((255 * prediction["foreground"].clip(0, 1)).astype(np.uint8)))

        if self.spec.data.format == "kitti_road":
            folder, stem = posixpath.split(name)
            is_frame = stem.partition("_")[0] in ("um", "umm", "uu")
            return {posixpath.join(folder, f"{stem.replace('_', '_road_', is_frame)}.png"): grey()}
        files = {f"{name}.png": png(self._image(prediction["mask"]))}
        return files | ({f"{name}.foreground.png": grey()} if "probabilities" in extras else {})

    def _image(self, mask: np.ndarray) -> Image.Image:
        if mask.dtype != np.uint8:  # a palette ends at 255
            return Image.fromarray(mask.astype(np.uint16))
        palette, image = np.zeros((256, 3), np.uint8), Image.fromarray(mask)
        palette[self._values] = self._colours
        image.putpalette(palette.tobytes())
        return image

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        return Image.fromarray(drawing.tinted(np.asarray(image), prediction["indices"], len(self.classes)))
