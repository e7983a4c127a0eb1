from typing import Literal, Self

from pydantic import model_validator

from raytrain.recipe.fields import Amount, BelowOne, Count, Fraction, Size
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.task_spec import Defaults, TaskSpec


class LanesSpec(TaskSpec):
    defaults = Defaults(192 * 528, batch=8, epochs=12)
    default_augment = Augment(flip=0.5, scale=(0.95, 1.1), shift=0.02, rotate=2, brightness=0.1, contrast=0.25)

    size: Size = (288, 800)
    batch: Count = 8
    neck: Literal["pyramid", "dilated"] = "pyramid"
    """The layers before message passing: a feature pyramid down to stride 8, or SCNN's two on the last feature map."""
    width: Count = 64
    """The number of channels in message passing."""
    messages: bool = True
    """Pass messages down, up, right and left."""
    kernel: Count = 9
    """The kernel width of message passing; an odd number."""
    upsample: Literal["learned", "bilinear"] = "learned"
    """`learned` predicts 4 x 4 positions per cell, and so locates lanes more finely. SCNN's is `bilinear`."""
    dropout: BelowOne = 0.1
    """Dropout before the logits."""
    background_weight: Amount = 0.4
    """The loss weight of a background pixel, against 1 for a lane pixel."""
    existence_weight: Amount = 0.1
    """The weight of the lane existence loss."""
    smoothing: Count | None = None
    """The size of the mean filter applied before points are picked: by default 9 per 800 pixels of width."""
    threshold: Fraction = 0.3
    """A point needs a smoothed probability above this."""
    points: Count | None = None
    """The number of rows that get a point, 20/590 of the height apart. By default up to the highest training label."""
    iou: Fraction = 0.5
    """The IoU threshold of F1, for lanes drawn 30/1640 of the image's width thick."""

    @model_validator(mode="after")
    def _has_a_middle(self) -> Self:
        if self.kernel % 2 == 0:
            raise ValueError(f"kernel {self.kernel} must be odd")
        if self.augment.upside_down:
            raise ValueError("augment.upside_down: lanes are found from the bottom up")
        return self
