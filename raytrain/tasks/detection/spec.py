from typing import Annotated, Literal

from pydantic import Field

from raytrain.recipe.fields import Amount, Count, Fraction, Positive, Section, Size
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Starter, TaskSpec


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
    starter = Starter(192 * 624, batch=4, epochs=25)
    default_augment = Augment(
        flip=AUTO_FLIP, scale=(0.6, 1.7), shift=0.15, brightness=0.12, contrast=0.3, saturation=0.5, hue=0.1
    )

    size: Size = (320, 320)
    batch: Count = 8
    head: Literal["pyramid", "fastbox"] = "pyramid"
    """`pyramid` is an anchor-free head on a feature pyramid, and `fastbox` is MultiNet's."""
    width: Count = 64
    """For `pyramid`: its channels."""
    finest_stride: Count = 8
    """For `pyramid`: the stride of the finest feature map that it uses."""
    fastbox: FastBoxSpec = Field(default_factory=FastBoxSpec)
    merge: Literal["nms", "stitch"] | None = None
    """How duplicate boxes of a class are removed: by default `stitch` for `fastbox`, and otherwise `nms`."""
    merge_iou: Fraction | None = None
    """The IoU threshold of that: by default 0.35 for `stitch` and 0.5 for `nms`."""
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
