"""A task type of your own: depth from one picture. Resuming, workers, mining, sweeps and export need nothing more."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import nn
from torch.nn import functional

from raytrain.tasks import drawing
from raytrain.tasks.base import Tally, Task
from raytrain.tasks.pyramid import Pyramid


@dataclass(frozen=True)
class DepthDecoder:
    """A 16-bit PNG of millimetres becomes metres. A depth of 0 is unknown, and becomes NaN."""

    shape: tuple[int, int]
    dtype = np.float32
    covers = "image"  # a depth map of other proportions than its image is refused

    def __call__(self, content):
        millimetres = np.asarray(Image.open(io.BytesIO(content)).resize(self.shape[::-1], Image.Resampling.NEAREST))
        return np.where(millimetres > 0, millimetres / 1000, np.nan)


class Head(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.pyramid, self.last = Pyramid(features, finest=4, width=32), nn.Conv2d(32, 1, 1)

    def forward(self, maps):
        coarse = self.last(self.pyramid(maps)[-1]).float()
        return {"metres": functional.interpolate(coarse + 1, maps.size, mode="bilinear")[:, 0].exp()}


class Depth(Task):
    columns = ("image", "depth")
    geometry = {"depth": "mask"}  # it moves with the image, and is NaN outside it  # noqa: RUF012
    metric_names = ("log_error",)
    directions = {"log_error": "min"}  # noqa: RUF012

    def decoders(self, dataset):
        return {**super().decoders(dataset), "depth": DepthDecoder(self.spec.size)}

    def head(self, features):
        return Head(features)

    def losses(self, outputs, batch):
        """A sum per sample, which the engine divides by the `counts` of all workers' samples."""
        errors = (outputs["metres"].log() - batch["depth"].nan_to_num(1).log()).abs()
        return {"error": (errors * batch["depth"].isfinite()).sum((1, 2))}

    def counts(self, batch):
        return {"error": batch["depth"].isfinite().sum((1, 2))}

    def tally(self, outputs, batch):
        errors, pixels = self.losses(outputs, batch)["error"], self.counts(batch)["error"]
        return Tally({"errors": errors.sum(), "pixels": pixels.sum()}, {"loss": errors / pixels.clamp(min=1)})

    def metrics(self, tally):
        return {"log_error": (tally.sums["errors"] / tally.sums["pixels"]).item()}

    def preview(self, tally, look):
        batch, outputs = look(tally.shown(4))
        truths, guesses = (255 / (1 + metres.nan_to_num(np.inf)) for metres in (batch["depth"], outputs["metres"]))
        tiles = []
        for image, truth, guess in zip(batch["image"], truths, guesses, strict=True):
            tiles += [drawing.tile(image, "image"), drawing.tile(truth, "truth"), drawing.tile(guess, "prediction")]
        return drawing.sheet(tiles, 6)
