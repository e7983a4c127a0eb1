from typing import Annotated, Literal

from pydantic import Field

from raytrain.recipe.fields import BelowOne, Fraction, OneOrMore
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Defaults, TaskSpec

Kind = Literal["flag", "category", "number", "tags"]


class AttributesSpec(TaskSpec):
    why_one_dataset = None
    can_letterbox = can_mix = True
    defaults = Defaults(160 * 160, weight=0.2)
    # No zoom or shift, which would make a number such as a size or a position untrue.
    default_augment = Augment(flip=AUTO_FLIP, brightness=0.1, contrast=0.2)

    columns: dict[str, Literal[Kind, "ignore"]] = Field(default_factory=dict)
    """The kinds of some columns, as in `{floor: category, notes: ignore}`. The others' are inferred."""
    mirror_negates: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """The numbers that change sign when the image is flipped, such as a steering angle."""
    tag_separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between tags, such as a space. By default a vertical bar, a semicolon or a comma."""
    balance: Fraction = 0.5
    """Weighs each value of a flag, tag or category by its rarity to this power. Probabilities are corrected for it."""
    dropout: BelowOne = 0.0
    """Dropout before the last layer."""
