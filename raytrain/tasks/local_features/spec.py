from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytrain.recipe.fields import Amount, Count, Size
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.task_spec import Defaults, TaskSpec

Module = Literal["kp", "ori", "desc"]
_USED = {"desc": ("desc",), "ori": ("ori", "desc"), "kp": ("kp",), "joint": ("kp", "ori", "desc")}
_JITTER = {"scale", "shift", "rotate"}


class LocalFeaturesSpec(TaskSpec):
    defaults = Defaults(batch=128, epochs=4, lr=1e-2)

    size: Size = (64, 64)
    """The size of a stored patch, 24 keypoint scales wide. The orientation and the descriptor see its central half."""
    batch: Count = 128
    subtask: Literal["desc", "ori", "kp", "joint"] = "desc"
    """What is trained: the descriptor, the orientation estimator, the detector, or all three end to end."""
    finetune: Annotated[
        list[Module], BeforeValidator(lambda given: given.split("+") if isinstance(given, str) else given)
    ] = Field(["kp"], min_length=1)
    """The networks that `joint` trains."""
    keypoint_networks: Literal["lift", "keynet"] = "lift"
    """The detector and the orientation estimator. `keynet` has small ones, which are quicker and more repeatable."""
    descriptor: Literal["lift", "l2net"] = "l2net"
    """`l2net` is a deeper network on 32 x 32 pixels, with L2-normalised descriptors."""
    width: Count = 16
    """For `l2net`: the channels of its first layers."""
    activation: Literal["relu", "tanh"] = "relu"
    """The activation function in LIFT's descriptor."""
    pooling: Literal["average", "max", "l2"] = "average"
    """The pooling in LIFT's descriptor."""
    batch_norm: bool = True
    """Use batch norm in LIFT's orientation estimator and descriptor."""
    input_norm: Literal["fixed", "dataset", "patch", "batch", "legacy"] = "fixed"
    """Normalise pixels by 128, by the training patches, by each patch, by batch norm, or as LIFT did in 2016."""
    softargmax: float = 10.0
    """The sharpness of LIFT's soft-argmax, for position and score. Below 0, the score is the plain maximum."""
    loss: Literal["triplet", "pair", "hardest"] = "hardest"
    """The descriptor loss. `hardest` is a triplet loss with the hardest negative in the global batch."""
    margin: Amount | None = None
    """The margin of that loss: by default 5 for `triplet`, 4 for `pair` and 1 for `hardest`."""
    anchor_swap: bool = True
    """The negative is measured from whichever of the two matching patches it is nearer to."""
    stored_angle: Literal["detector", "upright"] = "detector"
    """Where the orientation network is not used, patches are rotated by the data's angles, or not at all."""
    rotation: bool = False
    """Rotate each patch by a random angle. Not for `desc`."""
    keypoints: Annotated[Count, Field(le=100_000)] = 1000
    """The maximum number of keypoints per image."""
    detector: Literal["learned", "sift"] | None = None
    """The keypoint detector: by default the trained one after `kp` or `joint`, and otherwise SIFT's."""
    longest_side: Count = 640
    """For the metrics of the whole pipeline, images are shrunk to this size on their longest side."""
    equal_counts: bool = False
    """For those metrics, the model and SIFT keep equally many keypoints of an image, since more repeat more easily."""

    @property
    def uses_encoder(self) -> bool:
        return False

    @property
    def is_keynet(self) -> bool:
        return self.keypoint_networks == "keynet"

    @property
    def uses_background(self) -> bool:
        """LIFT's detector learns to tell keypoints from other places, and Key.Net from pairs of views alone."""
        return "kp" in self.used and not self.is_keynet

    @property
    def trained(self) -> list[Module]:
        return self.finetune if self.subtask == "joint" else [self.subtask]

    @property
    def used(self) -> tuple[str, ...]:
        return _USED[self.subtask]

    @property
    def frozen_modules(self) -> dict[str, bool]:
        return {name: name in self.used for name in _USED["joint"] if name not in self.trained}

    @property
    def compares_batch(self) -> bool:
        return self.loss == "hardest" and self.subtask in ("desc", "joint")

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
