from typing import Literal, Self

from pydantic import model_validator

from raytrain.recipe.fields import Amount, BelowOne, Count, Fraction, Size
from raytrain.recipe.task_spec import Augment, TaskSpec


class LanesSpec(TaskSpec):
    default_augment = Augment(flip=0.5, scale=(0.95, 1.1), shift=0.02, rotate=2, brightness=0.1, contrast=0.25)

    size: Size = (288, 800)
    batch: Count = 8
    neck: Literal["pyramid", "dilated"] = "pyramid"
    """What leads to the messages: a feature pyramid down to stride 8, or SCNN's two layers on the last map."""
    width: Count = 128
    """The channels in which messages pass."""
    messages: bool = True
    """Pass messages down, up, right and left."""
    kernel: Count = 9
    """How many cells wide a message is; an odd number."""
    upsample: Literal["learned", "bilinear"] = "learned"
    """`learned` predicts 4 x 4 places in each cell, and so locates lanes more finely. SCNN's is `bilinear`."""
    dropout: BelowOne = 0.1
    """Before the scores."""
    background_weight: Amount = 0.4
    """Of a background pixel in the loss, against 1 for a lane's."""
    existence_weight: Amount = 0.1
    """Of the loss for saying which lanes exist."""
    smoothing: Count | None = None
    """The side of the mean filter that points are sought under: by default 9 at a width of 800, and in proportion."""
    threshold: Fraction = 0.3
    """A point needs a smoothed probability above this."""
    points: Count | None = None
    """Rows in which points are sought, 20/590 of the height apart. By default up to the highest training label."""
    iou: Fraction = 0.5
    """F1 counts a lane as found above this overlap, of strokes 30/1640 of the image's width."""

    @model_validator(mode="after")
    def _has_a_middle(self) -> Self:
        if self.kernel % 2 == 0:
            raise ValueError(f"kernel {self.kernel} must be odd")
        if self.augment.upside_down:
            raise ValueError("augment.upside_down: lanes are found from the bottom up")
        return self
