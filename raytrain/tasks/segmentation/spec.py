from typing import Literal

from raytrain.recipe.fields import Amount, Count, Fraction, Positive
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Defaults, TaskSpec


class SegmentationSpec(TaskSpec):
    why_one_dataset = None
    can_letterbox = can_mix = True
    defaults = Defaults(
        288 * 352, keeps_shapes=True, batch=8, epochs=12, fewest_steps=600, lr=1e-2, encoder_rate=0.2, mosaic=0
    )
    default_augment = Augment(
        flip=AUTO_FLIP, scale=(0.9, 1.3), shift=0.05, brightness=0.08, contrast=0.2, saturation=0.2, hue=0.02
    )

    head: Literal["pyramid", "fcn8s"] = "pyramid"
    """The decoder."""
    width: Count = 64
    """For `pyramid`: its channels."""
    finest_stride: Count = 4
    """For `pyramid`: the stride of the finest feature map that it uses."""
    loss_stride: Literal[1, 2] = 2
    """For `pyramid`: in training, one prediction stands for this many pixels each way. 2 is quicker."""
    scale_down: Positive | None = None
    """For `fcn8s`: each finer score layer is initialised with a further factor of this on its He variance."""
    loss: Literal["cross_entropy", "soft_f1", "soft_iou"] = "cross_entropy"
    """The soft losses are ratios of sums over the whole batch; `soft_f1` (Dice) is of all classes but the first."""
    class_weights: list[Amount] | Literal["balanced"] | None = "balanced"
    """For `cross_entropy`: the loss weight of each class, in class order, or `null` for equal ones. `balanced` falls
    with the square root of a class's share of the pixels."""
    dice: Amount = 1.0
    """The weight of a Dice loss per image and class, which is added to `cross_entropy`."""
    tversky: Amount = 0.0
    """The same for a Tversky loss, which favours recall, as for thin classes."""
    tversky_miss: Fraction = 0.7
    """What a missed pixel costs there. A false one costs 1 minus this."""
    divide_by: Literal["labelled", "all"] = "labelled"
    """For `cross_entropy`: average over the labelled pixels, or over all."""
    score_at: Literal["labels", "input"] = "labels"
    """Whether validation compares pixels at the resolution of each mask file, or at `size`."""
