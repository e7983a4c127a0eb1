from typing import Annotated, Literal

from raytrain.recipe.fields import Amount, BelowOne, Count, Fraction, OneOrMore
from raytrain.recipe.task_spec import AUTO_FLIP, Augment, TaskSpec


class ClassificationSpec(TaskSpec):
    default_augment = Augment(flip=AUTO_FLIP, scale=(0.9, 1.3), shift=0.08, brightness=0.1, contrast=0.2)

    head: Literal["pooled", "low_res", "high_res", "multiclass2"] = "pooled"
    """`pooled` averages the last map and normalises it. The others are MultiNet's."""
    width: Count | None = None
    """The channels of the inner layers: by default 30 for `high_res` and 100 for `multiclass2`."""
    kernel: Count = 3
    """For `high_res`: its convolution's size."""
    drop_border: bool = False
    """For `high_res`: leave out the outermost cells, and two on the right."""
    depth: Count = 1
    """For `multiclass2`: how many 1x1 convolutions it has."""
    input_scale: Amount = 1.0
    """For `multiclass2`: multiplies the encoder's map."""
    dropout: BelowOne | None = None
    """Before the last layer: by default 0.5 for `high_res` and `multiclass2`, and otherwise 0."""
    label_smoothing: Fraction = 0.1
    """The share of the target spread over all classes."""
    balanced: bool = False
    """Draw every class equally often."""
    positive: Annotated[list[str], OneOrMore] | None = None
    """Makes two classes: `positive` for these labels, and `negative` for all others."""
