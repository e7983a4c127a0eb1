from typing import Literal

from raytrain.recipe.fields import Amount, Count, Positive
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Starter, TaskSpec


class SegmentationSpec(TaskSpec):
    why_one_dataset = None
    starter = Starter(128 * 384, batch=8, epochs=12, weight=8)
    default_augment = Augment(
        flip=AUTO_FLIP, scale=(0.7, 1.6), shift=0.1, brightness=0.15, contrast=0.4, saturation=0.5, hue=0.1
    )

    head: Literal["pyramid", "fcn8s"] = "pyramid"
    """The decoder."""
    width: Count = 64
    """For `pyramid`: its channels."""
    finest_stride: Count = 8
    """For `pyramid`: the stride of the finest feature map that it uses."""
    scale_down: Positive | None = None
    """For `fcn8s`: each finer score layer is initialised with a further factor of this on its He variance."""
    loss: Literal["cross_entropy", "soft_f1", "soft_iou"] = "cross_entropy"
    """The soft losses are ratios of sums over the whole batch; `soft_f1` (Dice) is of all classes but the first."""
    class_weights: list[Amount] | None = None
    """For `cross_entropy`: the loss weight of each class, in class order."""
    divide_by: Literal["labelled", "all"] = "labelled"
    """For `cross_entropy`: average over the labelled pixels, or over all."""
