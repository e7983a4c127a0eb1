"""A task type of your own: depth from one picture. Resuming, workers, mining, sweeps and export need nothing more."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import nn
from torch.nn import functional

from raytrain.data.decoders import IGNORE
from raytrain.tasks import drawing
from raytrain.tasks.base import Tally, Task
from raytrain.tasks.pyramid import Pyramid

NEAREST, STEP = np.log(0.2), 0.025  # the 255 levels reach from 0.2 m to 114 m, each 2.5% beyond the last


@dataclass(frozen=True)
class DepthDecoder:
    """A 16-bit PNG of millimetres becomes levels, since the cache holds bytes. A depth of 0 is unknown."""

    shape: tuple[int, int]
    covers = "image"  # a depth map of other proportions than its image is refused

    def __call__(self, content):
        metres = np.asarray(Image.open(io.BytesIO(content)).resize(self.shape[::-1], Image.Resampling.NEAREST)) / 1000
        levels = ((np.log(metres.clip(min=1e-3)) - NEAREST) / STEP).round().clip(0, IGNORE - 1)
        return np.where(metres > 0, levels, IGNORE).astype(np.uint8)


class Head(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.pyramid, self.last = Pyramid(features, finest=4, width=32), nn.Conv2d(32, 1, 1)

    def forward(self, maps):
        coarse = self.last(self.pyramid(maps)[-1]).float()
        return {"metres": functional.interpolate(coarse + 1, maps.size, mode="bilinear")[:, 0].exp()}


class Depth(Task):
    columns = ("image", "depth")
    geometry = {"depth": "mask"}  # it is mirrored and moved with the image  # noqa: RUF012
    metric_names = ("log_error",)
    directions = {"log_error": "min"}  # noqa: RUF012

    def decoders(self, dataset):
        return {**super().decoders(dataset), "depth": DepthDecoder(self.spec.size)}

    def head(self, features):
        return Head(features)

    def losses(self, outputs, batch):
        """A sum per sample, which the engine divides by the `counts` of all workers' samples."""
        errors = (outputs["metres"].log() - (NEAREST + STEP * batch["depth"])).abs()
        return {"error": (errors * (batch["depth"] != IGNORE)).sum((1, 2))}

    def counts(self, batch):
        return {"error": (batch["depth"] != IGNORE).sum((1, 2))}

    def tally(self, outputs, batch):
        errors, pixels = self.losses(outputs, batch)["error"], self.counts(batch)["error"]
        return Tally({"errors": errors.sum(), "pixels": pixels.sum()}, {"loss": errors / pixels.clamp(min=1)})

    def metrics(self, tally):
        return {"log_error": (tally.sums["errors"] / tally.sums["pixels"]).item()}

    def preview(self, tally, look):
        batch, outputs = look(tally.shown(4))
        guesses, tiles = ((outputs["metres"].log() - NEAREST) / STEP).clamp(0, 255), []
        for image, truth, guess in zip(batch["image"], batch["depth"], guesses, strict=True):
            tiles += [drawing.tile(image, "image"), drawing.tile(truth, "truth"), drawing.tile(guess, "prediction")]
        return drawing.sheet(tiles, 6)
