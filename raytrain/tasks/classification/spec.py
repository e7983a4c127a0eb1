from typing import Annotated, Literal

from raytrain.recipe.fields import Amount, BelowOne, Count, Fraction, OneOrMore
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Defaults, TaskSpec


class ClassificationSpec(TaskSpec):
    why_one_dataset = None
    can_letterbox = can_mix = True
    defaults = Defaults(160 * 160, weight=0.2)
    default_augment = Augment(flip=AUTO_FLIP, scale=(0.9, 1.3), shift=0.08, brightness=0.1, contrast=0.2)

    head: Literal["pooled", "low_res", "high_res", "multiclass2"] = "pooled"
    """`pooled` is global average pooling of the last feature map, then normalisation. The others are MultiNet's."""
    width: Count | None = None
    """The channels of the hidden layers: by default 30 for `high_res` and 100 for `multiclass2`."""
    kernel: Count = 3
    """For `high_res`: the kernel size of its convolution."""
    drop_border: bool = False
    """For `high_res`: crop one cell from each side of the feature map, and two from the right."""
    depth: Count = 1
    """For `multiclass2`: how many 1x1 convolutions it has."""
    input_scale: Amount = 1.0
    """For `multiclass2`: multiplies the encoder's feature map."""
    dropout: BelowOne | None = None
    """Dropout before the last layer: by default 0.5 for `high_res` and `multiclass2`, and otherwise 0."""
    label_smoothing: Fraction = 0.1
    """The fraction of the target that is spread over all classes."""
    balanced: bool = False
    """Class-balanced sampling: draw every class equally often."""
    positive: Annotated[list[str], OneOrMore] | None = None
    """Makes the task binary: `positive` for these labels, and `negative` for all others."""
