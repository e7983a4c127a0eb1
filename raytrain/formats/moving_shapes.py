"""Generated videos of a shape that grows or shrinks. Both have the same frames, so only their order tells the class."""

import io
from typing import Annotated

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw
from pydantic import Field

from raytrain.data.samples import Dataset
from raytrain.formats.base import Format
from raytrain.formats.videos import Clip, clip_table
from raytrain.recipe.fields import Count
from raytrain.storage import StoragePath

_SIDE, _FRAMES = 32, 8
_COLOURS, _CORNERS = ("red", "green", "blue"), {"disc": 32, "triangle": 3}


class MovingShapes(Format):
    is_generated = True

    """Each also has a caption, such as `a red disc grows`."""

    samples: Annotated[Count, Field(le=100_000)] = 400
    """Training videos."""
    val_samples: Annotated[Count, Field(le=100_000)] = 200
    """Validation videos."""

    def read(self) -> Dataset:
        return Dataset(StoragePath("/"), self._table(0, self.samples), self._table(1, self.val_samples))

    def _table(self, split: int, count: int) -> pa.Table:
        clips = []
        for index in range(count):
            rng = np.random.default_rng([self.split_seed, split, index // 2])
            label = ("grows", "shrinks")[index % 2]
            colour, shape = rng.choice(_COLOURS), rng.choice(list(_CORNERS))
            background = Image.fromarray(rng.integers(0, 60, (_SIDE, _SIDE, 3), np.uint8))
            x, y = rng.uniform(12, 20, 2)
            frames = [background.copy() for _ in range(_FRAMES)]
            for frame, radius in zip(frames, rng.uniform(4, 7) + 1.1 * np.arange(_FRAMES), strict=True):
                ImageDraw.Draw(frame).regular_polygon((x, y, radius), _CORNERS[shape], fill=str(colour))
            content = _encoded(frames if label == "grows" else frames[::-1])
            clips.append(Clip(content, f"{split}-{index}", label, [f"A {colour} {shape} {label}."], _FRAMES))
        return clip_table(clips)


def _encoded(frames: list[Image.Image]) -> bytes:
    """Lossless, or the first frame's quality would give the order away."""
    import av

    content = io.BytesIO()
    with av.open(content, "w", "mov", options={"fflags": "bitexact"}) as container:
        stream = container.add_stream("png", 10, width=_SIDE, height=_SIDE, pix_fmt="rgb24")
        stream.thread_count = 1
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return content.getvalue()
