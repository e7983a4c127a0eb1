from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytrain.recipe.fields import Amount, Count, Size
from raytrain.recipe.task_spec import Augment, TaskSpec

Module = Literal["kp", "ori", "desc"]
_JITTER = {"scale", "shift", "rotate"}


class LocalFeaturesSpec(TaskSpec):
    size: Size = (128, 128)
    """Of a stored patch, which is 24 scales wide. The orientation and the descriptor see its middle half."""
    batch: Count = 128
    subtask: Literal["desc", "ori", "kp", "joint"] = "desc"
    """What is trained: the descriptor, the orientation, the detector, or the chain of all three."""
    finetune: Annotated[
        list[Module], BeforeValidator(lambda given: given.split("+") if isinstance(given, str) else given)
    ] = Field(["kp"], min_length=1)
    """The modules that `joint` changes."""
    descriptor: Literal["lift", "l2net"] = "lift"
    """`l2net` is a deeper network on 32 x 32 pixels, whose descriptors have unit length."""
    width: Count = 32
    """For `l2net`: the channels of its first layers."""
    activation: Literal["relu", "tanh"] = "relu"
    """Of LIFT's descriptor."""
    pooling: Literal["average", "max", "l2"] = "average"
    """Of LIFT's descriptor."""
    batch_norm: bool = True
    """In LIFT's orientation and descriptor."""
    input_norm: Literal["fixed", "dataset", "patch", "batch", "legacy"] = "fixed"
    """Pixels are centred and scaled by 128, by the training patches, by each patch, by a batch norm, or as in 2016."""
    softargmax: float = 10.0
    """How sharply the detector's position and score follow its map's peak. Below 0, the score is the plain maximum."""
    loss: Literal["triplet", "pair", "hardest"] = "triplet"
    """Of descriptors. `hardest` is a triplet with the nearest other point of the global batch as its negative."""
    margin: Amount | None = None
    """By default 5, 4 and 1 for these three."""
    anchor_swap: bool = True
    """The negative is measured from whichever of the two matching patches it is nearer to."""
    stored_angle: Literal["detector", "upright"] = "detector"
    """Where the orientation network is not used, patches are turned by the data's angles, or not at all."""
    rotation: bool = False
    """Turn each patch by a random angle. Not for `desc`."""
    keypoints: Annotated[Count, Field(le=100_000)] = 1000
    """The most that are found in an image."""
    detector: Literal["learned", "sift"] | None = None
    """What finds them: by default the trained detector after `kp` or `joint`, and otherwise SIFT's."""
    longest_side: Count = 640
    """Sequences are shrunk to this for the figures of the whole pipeline."""

    @property
    def uses_encoder(self) -> bool:
        return False

    @property
    def trained(self) -> list[Module]:
        return self.finetune if self.subtask == "joint" else [self.subtask]

    @model_validator(mode="after")
    def _keys_fit_subtask(self) -> Self:
        if self.rotation and self.subtask == "desc":
            raise ValueError("rotation is for the subtasks that learn to undo it; the descriptor sees aligned patches")
        if self.size[0] != self.size[1] or self.size[0] < 16 or self.crop or self.resolution != 1:
            raise ValueError("patches are square, at least 16 wide, and take no crop or resolution")
        if other := [key for key, value in self.augment if key not in _JITTER and value != getattr(Augment(), key)]:
            raise ValueError(f"augment.{other[0]}: patches take only scale, shift and rotate; lighting is the format's")
        if self.loss == "hardest" and self.batch < 2:
            raise ValueError("the loss hardest needs a batch of 2 or more")
        return self
