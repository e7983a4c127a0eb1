from raytrain.recipe.fields import Amount
from raytrain.recipe.task_spec import Augment, TaskSpec


class SegmentationSpec(TaskSpec):
    default_augment = Augment(flip=0.5, scale=(0.9, 1.2), shift=0.05, brightness=0.12, contrast=0.25)

    class_weights: list[Amount] | None = None
    """A loss factor for the pixels of each class, in class order."""
