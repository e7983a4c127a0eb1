from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from raytrain.data.samples import array_of
from raytrain.recipe.fields import Amount, Count, Fraction, Positive, Section, Size
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Defaults, TaskSpec

_IMAGES_MEASURED = 2000
_SMALL_OBJECT_SIDE, _FEWEST_PIXELS = 20, 224 * 224
_LARGE_OBJECT, _MOSAIC = 0.35, 0.5  # a mosaic would cut most objects whose side is above this share of the image's


class FastBoxSpec(Section):
    width: Count = 500
    """The channels of its hidden layer."""
    input_scale: Positive = 0.1
    """Multiplies the encoder's deepest feature map."""
    focus: Positive = 1.8
    """A cell can be assigned a box whose centre is fewer than this many cells away."""
    biggest_box: Positive = 10000.0
    """Boxes larger than this count as background."""
    weights: tuple[Amount, Amount] = (1.0, 0.1)
    """The weights of the confidence loss and the box loss."""
    dont_care: bool = True
    """Give the cells under a DontCare region no confidence loss."""
    rezoom: bool = True
    """Refine each box with finer features from within it."""
    rezoom_x: list[float] = Field(default_factory=lambda: [-0.25, 0.0, 0.25], min_length=1)
    """Where those are sampled, as fractions of the box's width from its centre."""
    rezoom_y: list[float] = Field(default_factory=lambda: [-0.25, 0.0, 0.25], min_length=1)
    """The same for its height."""
    rezoom_channels: Count = 256
    """How many channels of the finer feature map are sampled."""
    rezoom_scale: Positive = 50.0
    """Multiplies the refined logits."""
    rezoom_positive: Literal["center", "iou", "cell"] = "center"
    """The refined score's target is positive if the first box has the right centre, or IoU over 0.5, or always."""


class DetectionSpec(TaskSpec):
    why_one_dataset = None
    can_letterbox = can_mix = True
    defaults = Defaults(
        400 * 400, keeps_shapes=True, batch=8, epochs=40, fewest_steps=1000, lr=8e-3, encoder_rate=0.25, mosaic=0
    )
    default_augment = Augment(
        flip=AUTO_FLIP, scale=(0.6, 1.7), shift=0.15, brightness=0.12, contrast=0.3, saturation=0.5, hue=0.1
    )

    size: Size = (320, 320)
    batch: Count = 8
    head: Literal["aligned", "pyramid", "fastbox"] = "aligned"
    """`aligned` has task-aligned assignment, a distribution loss and a two-way pyramid. `pyramid` is a lighter head
    with fixed assignment, and `fastbox` is MultiNet's."""
    balance: Fraction = 0.5
    """For `aligned`: an object's loss is divided by its class's frequency to this power."""
    width: Count = 64
    """The channels of the pyramid."""
    finest_stride: Count = 8
    """The stride of the finest feature map that the pyramid uses."""
    fastbox: FastBoxSpec = Field(default_factory=FastBoxSpec)
    merge: Literal["nms", "stitch"] | None = None
    """How duplicate boxes of a class are removed: by default `stitch` for `fastbox`, and otherwise `nms`."""
    merge_iou: Fraction | None = None
    """The IoU threshold of that: by default 0.35 for `stitch`, 0.6 for the head `aligned`, and otherwise 0.5."""
    min_score: Fraction = 0.001
    """The confidence threshold: boxes up to this score are dropped."""
    max_boxes: Annotated[Count, Field(le=5000)] | None = None
    """The maximum detections per image. By default 100, or twice the objects of the most crowded image if that is
    more; and every box that scores above 0.25 is then kept."""
    shown_score: Fraction | None = None
    """Previews and overlays show the boxes above this score. By default each class has the threshold that gave its
    best F1 in validation."""
    headline: Literal["ap", "ap50"] = "ap"
    """The metric that stands for the task in `val/score`, and so chooses the checkpoint."""

    def defaults_for(self, dataset: Any, is_frozen: bool) -> Defaults:
        """Enough pixels for all but the smallest twentieth of the objects."""
        if not ({"boxes", "frame"} <= set(dataset.train.column_names) and len(sides := _object_sides(dataset.train))):
            return self.defaults
        small, usual = np.quantile(sides, [0.05, 0.5]).clip(min=1e-3)
        pixels = np.clip((_SMALL_OBJECT_SIDE / small) ** 2, _FEWEST_PIXELS, self.defaults.pixels)
        wants_mosaic = self.head == "aligned" and usual < _LARGE_OBJECT
        return replace(self.defaults, pixels=round(pixels), mosaic=_MOSAIC if wants_mosaic else None)


def _object_sides(samples: Any) -> np.ndarray:
    """The square root of each box's share of its image."""
    samples = samples.take(np.arange(0, len(samples), 1 + len(samples) // _IMAGES_MEASURED))
    samples = samples.filter(samples["frame"].is_valid())  # a dataset without boxes is refused later, by name
    boxes = samples["boxes"].combine_chunks()
    corners = boxes.flatten().flatten().to_numpy().reshape(-1, 2, 2)
    image_areas = array_of(samples, "frame").prod(1).repeat(boxes.value_lengths())
    return np.sqrt((corners[:, 1] - corners[:, 0]).prod(1).clip(min=0) / image_areas)
