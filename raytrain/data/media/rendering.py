"""How 16-bit values and transparency become 8-bit RGB. A model stores it, so that it sees every image as it trained."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageStat

_MAX_BITS_THAT_LOOK_BLACK = 12
_PIXELS_PER_STUCK_ONE = 10_000
_NEARLY_WHITE = 224


@dataclass(frozen=True)
class Rendering:
    bits: int | None = None
    """Those that the 16-bit images use. Without it, an image that would look black is scaled by its own."""
    blends_alpha: bool = True

    @classmethod
    def recalled(cls, memory: Mapping[str, Any]) -> "Rendering":
        """From what a task stored with its weights."""
        return cls(**memory["rendering"]) if "rendering" in memory else AS_STORED

    def memory(self) -> dict[str, Any]:
        return {"rendering": dataclasses.asdict(self)}

    def narrowed(self, values: np.ndarray) -> Image.Image:
        """From 16 bits to 8. What lies beyond `bits` is white."""
        bits = self.bits or used_bits(values)
        if not self.bits and bits > _MAX_BITS_THAT_LOOK_BLACK:
            bits = 16
        return Image.fromarray(np.minimum(values >> (bits - 8), 255).astype(np.uint8))

    def flattened(self, rgba: Image.Image) -> Image.Image:
        """On white, as on paper, unless what shows is white itself."""
        alpha = rgba.getchannel("A")
        if not self.blends_alpha or alpha.getextrema() == (255, 255):
            return rgba.convert("RGB")
        shown = ImageStat.Stat(rgba.convert("L"), alpha)
        is_white = shown.count[0] and shown.mean[0] > _NEARLY_WHITE
        background = Image.new("RGB", rgba.size, "black" if is_white else "white")
        background.paste(rgba, mask=alpha)
        return background


DEFAULT = Rendering()
AS_STORED = Rendering(16, blends_alpha=False)
"""The high bytes, and the colours under the transparency. A model that stores no rendering was trained on these."""


def used_bits(values: np.ndarray) -> int:
    """8 or more. A sensor's few stuck pixels do not count."""
    rank = values.size - 1 - values.size // _PIXELS_PER_STUCK_ONE
    return max(8, int(np.partition(values, rank, axis=None)[rank]).bit_length())
