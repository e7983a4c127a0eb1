from pydantic import Field

from raytrain.recipe.fields import Fraction
from raytrain.recipe.task_spec import Augment, TaskSpec


class ClassificationSpec(TaskSpec):
    default_augment = Augment(flip=0.5, scale=(0.9, 1.3), shift=0.08, brightness=0.1, contrast=0.2)

    label_smoothing: Fraction = 0.1
    """The share of the target spread over all classes."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Before the last layer."""
