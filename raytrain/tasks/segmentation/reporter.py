import posixpath
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain.tasks import drawing
from raytrain.tasks.reporting import Prediction, Reporter, png, resized


class MaskReporter(Reporter):
    """A palette PNG of class numbers or, for KITTI road, the benchmark's grey picture of the road's probability."""

    extras = {"probabilities": "a grey PNG of the probability of anything but the first class"}  # noqa: RUF012

    def prediction(self, outputs: Mapping[str, np.ndarray], frame: tuple[int, int]) -> Prediction:
        first, *others = outputs["probabilities"]
        best = background = resized(first[None], frame)[0]
        mask = np.zeros(frame, np.uint8)
        for index, chances in enumerate(others, 1):  # class by class, since a photo can be large
            chances = resized(chances[None], frame)[0]
            mask[chances > best], best = index, np.maximum(best, chances)
        pixels = np.array(Image.fromarray(mask).histogram()[: len(self.classes)])
        return {"mask": mask, "foreground": 1 - background, "pixels": pixels}

    def columns(self, outputs: Mapping[str, np.ndarray]) -> dict[str, pa.DataType]:
        return {"pixels": pa.list_(pa.int64())}

    def files(self, name: str, prediction: Prediction, extras: Collection[str]) -> dict[str, bytes]:
        def grey() -> bytes:
            return png(Image.fromarray((255 * prediction["foreground"].clip(0, 1)).astype(np.uint8)))

        if self.spec.data.format == "kitti_road":
            folder, own = posixpath.split(name)
            is_frame = own.partition("_")[0] in ("um", "umm", "uu")
            return {posixpath.join(folder, f"{own.replace('_', '_road_', is_frame)}.png"): grey()}
        mask = Image.fromarray(prediction["mask"])
        mask.putpalette(bytes(3) + drawing.class_colours(256)[1:].astype(np.uint8).tobytes())
        return {f"{name}.png": png(mask)} | ({f"{name}.foreground.png": grey()} if "probabilities" in extras else {})

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        return Image.fromarray(drawing.tinted(np.asarray(image), prediction["mask"], len(self.classes)))
