import posixpath
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from raytrain.data.tiles import Tile
from raytrain.tasks import drawing
from raytrain.tasks.reporting import Prediction, Reporter, png
from raytrain.tasks.segmentation.resampling import strips


class MaskReporter(Reporter):
    """A PNG in the training masks' values or colours or, for KITTI road, the benchmark's grey picture of the road's
    probability. A prediction's `mask` has those values, and its `indices` are indices into `classes`."""

    tiling = "finest"
    extras = {"probabilities": "a grey PNG of the probability of anything but the first class"}  # noqa: RUF012

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        count, stored = len(self.classes), np.array(getattr(task, "class_values", ()))
        is_by_colour = stored.ndim == 2
        values = stored if len(stored) and not is_by_colour else np.arange(count)
        self._values: np.ndarray = values.astype(np.uint8 if 0 <= values.min() <= values.max() <= 255 else np.int32)
        self._colours = stored if is_by_colour else np.vstack([[0, 0, 0], drawing.class_colours(count)[1:]])

    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        return self._described(*self._classified(outputs, frame))

    def of_tiles(self, tiles: Iterable[tuple[Tile, Mapping[str, np.ndarray]]], frame: tuple[int, int]) -> Prediction:
        """Each pixel is taken from the tile in which it is furthest from the edge."""
        indices, foreground = np.zeros(frame, np.uint8), np.zeros(frame, np.float32)
        for tile, outputs in tiles:
            cores = (values[tile.core] for values in self._classified(outputs, tile.frame))
            indices[tile.window][tile.core], foreground[tile.window][tile.core] = cores
        return self._described(indices, foreground)

    def _classified(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's class, and its probability of any but the first."""
        indices, foreground = np.zeros(frame, np.uint8), np.zeros(frame, np.float32)
        for rows, probabilities in strips(torch.from_numpy(outputs["probabilities"]), self.task.input.canvas, frame):
            indices[rows], foreground[rows] = probabilities.max(0).indices.numpy(), 1 - probabilities[0].numpy()
        return indices, foreground

    def _described(self, indices: np.ndarray, foreground: np.ndarray) -> Prediction:
        pixels = np.array(Image.fromarray(indices).histogram()[: len(self.classes)])
        return {"mask": self._values[indices], "indices": indices, "foreground": foreground, "pixels": pixels}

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
