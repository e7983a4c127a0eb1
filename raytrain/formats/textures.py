"""Generated textures, seen as `photos` are: local features to try things on without a download."""

import io
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import Field

from raytrain.data.samples import Dataset
from raytrain.formats.base import Format
from raytrain.formats.keypoints import keypoint_table
from raytrain.formats.photos import Views
from raytrain.storage import StoragePath

_SIDE = 192


class Textures(Views, Format):
    is_generated = True

    photos: Annotated[int, Field(ge=2, le=1000)] = 40
    """How many there are."""

    def read(self) -> Dataset:
        contents = [texture([self.split_seed, number]) for number in range(self.photos)]
        photos = (self.sightings(image, image, number, self.split_seed) for number, image in enumerate(contents))
        return Dataset(StoragePath("/"), keypoint_table([view for views in photos for view in views]))


def texture(seed: list[int], side: int = _SIDE) -> bytes:
    """Blobs of three sizes, with calm stretches between them."""
    rng = np.random.default_rng(seed)

    def noise(cell: int) -> np.ndarray:
        coarse = Image.fromarray(rng.standard_normal((side // cell,) * 2, np.float32))
        return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))

    values = 128 + 25 * noise(24) + (noise(48) + 0.7).clip(0, 1) * (30 * noise(5) + 30 * noise(10))
    buffer = io.BytesIO()
    Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
