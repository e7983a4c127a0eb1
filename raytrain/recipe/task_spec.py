"""The recipe keys that every task has. A task type adds its own in a subclass of `TaskSpec`."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    SerializeAsAny,
    WrapValidator,
    field_validator,
    model_validator,
)

from raytrain import registry
from raytrain.recipe.fields import Amount, Count, Fraction, OneOrTwo, Positive, Schedule, Section, Size, values_of
from raytrain.recipe.updating import OwnOptimizer


class DataSpec(Section):
    opens_files: ClassVar[bool] = False
    """Whether reading the layout opens every file, and so finds the unreadable ones itself."""

    format: str
    """The layout of the files, or `package.module:Class` for your own."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share held out for validation when the data has no such split."""
    split_seed: int = 0
    """Chooses that share. It is apart from `seed`, so that runs of several seeds are scored on the same samples."""
    hold_out: Literal["by_name", "shuffled"] = "by_name"
    """`by_name` draws each file's, identity's or recording's side from its own name, so that new data moves no other.
    `shuffled` takes an exact share of each class, but any new sample moves many."""
    exact_labels: bool = False
    """Take labels as they are written, even `cat` beside `Cat`, or `#N/A`."""
    skip_unreadable: bool = False
    """Name and leave out unreadable files instead of stopping."""


def _as_its_format(given: Any) -> Any:
    if isinstance(given, dict) and isinstance(given.get("format"), str):
        return registry.format_class(given["format"]).model_validate(given)
    if isinstance(given, dict):
        raise ValueError(f"give a format: {', '.join(registry.FORMATS)}")
    return given


Data = Annotated[SerializeAsAny[DataSpec], BeforeValidator(_as_its_format)]


class AutoFlip(float):
    """A chance that the data may overrule. It is written as `auto`, so that a stored recipe keeps that meaning."""


AUTO_FLIP = AutoFlip(0.5)


def _chance_or_auto(given: Any, as_chance: Callable[[Any], float]) -> float:
    return AUTO_FLIP if given == "auto" or isinstance(given, AutoFlip) else as_chance(given)


Flip = Annotated[
    Fraction,
    WrapValidator(_chance_or_auto, json_schema_input_type=Fraction | Literal["auto"]),
    PlainSerializer(lambda chance: "auto" if isinstance(chance, AutoFlip) else chance),
]


class Augment(Section):
    flip: Flip = 0.0
    """The chance of a left-right mirror. `auto` is 0.5, or 0 if a class is named for a side, such as `turn_left`."""
    upside_down: Fraction = 0.0
    """The chance of a top-bottom mirror."""
    scale: tuple[Positive, Positive] = (1.0, 1.0)
    """The range of zoom factors; above 1 enlarges."""
    scale_chance: Fraction = 1.0
    """The chance of a zoom."""
    scale_sigma: Positive | None = None
    """Draw the zoom from a normal distribution about 1, cut to `scale`. By default its logarithm is uniform."""
    narrowest_box: Amount = 0.0
    """A zoom never shrinks a box to under this width, in pixels."""
    trim: Annotated[int, Field(ge=0)] = 0
    """Cut 1 to this many rows and columns from the top left or the bottom right, and stretch the rest."""
    trim_chance: Fraction = 1.0
    """The chance of that."""
    shift: Annotated[tuple[Fraction, Fraction], OneOrTwo] = (0.0, 0.0)
    """The largest shift, as a share of the height and of the width; one number serves for both."""
    rotate: Amount = 0.0
    """The largest rotation, in degrees."""
    brightness: Fraction = 0.0
    """The largest offset, as a share of the full range."""
    contrast: Fraction = 0.0
    """Contrast is multiplied by 1 plus or minus up to this."""
    saturation: Annotated[tuple[Fraction, Amount], OneOrTwo] = (0.0, 0.0)
    """Saturation is multiplied by 1 minus up to the first or plus up to the second; one number serves for both."""
    hue: Fraction = 0.0
    """The largest hue rotation, as a share of the colour circle."""
    erase: Fraction = 0.0
    """The chance that a random rectangle is blanked."""


class Mining(Section):
    schedule: Literal["none", "step", "smooth"] = "none"
    """How the candidates grow: by whole batches (`step`) or sample by sample (`smooth`)."""
    base: Schedule = 1.0
    """Candidates per trained sample at the start, 1 or more."""
    step: Schedule = 0.0
    """Steps after which that ratio has grown by 1. With 0 nothing is mined."""
    ceil: Schedule = 0.0
    """The highest ratio; 0 stands for 32."""
    skip_easy: Annotated[float, Field(ge=0, le=0.95)] = 0.0
    """Instead of a schedule: the chance of passing over a sample whose last loss was below the mean."""

    @property
    def is_on(self) -> bool:
        return self.schedule != "none" or self.skip_easy > 0

    @model_validator(mode="after")
    def _one_method(self) -> Self:
        if min(values_of(self.base)) < 1:
            raise ValueError("base must be 1 or more")
        if max(values_of(self.ceil)) > 1024:
            raise ValueError("ceil must be 1024 or less")
        if self.skip_easy and self.schedule != "none":
            raise ValueError("skip_easy replaces a schedule; give one or the other")
        return self


class TaskSpec(Section):
    default_augment: ClassVar[Augment] = Augment()

    type: str
    """A task type, or `package.module:Class` for your own."""
    data: Data
    """The dataset's keys, or the name of a file in `datasets/` that holds them."""
    size: Size = (224, 224)
    """Height and width that images are resized to."""
    crop: Size | None = None
    """Train on a random patch of this size. Tasks with masks, boxes or points then score whole images, and others
    the centre."""
    resolution: Schedule = 1.0
    """Train on images shrunk to this share of their size. A schedule such as `{0: 0.5, 400: 1}` lets them grow."""
    tap: str | None = None
    """The encoder's map that is the head's deepest, such as `layer3` or `pool5`. By default the last."""
    batch: Annotated[Count, Field(le=1_000_000)] = 32
    """Samples per step over all workers."""
    micro_batch: Count | None = None
    """Samples per forward pass. Set it to save memory, or to get the same weights on any number of workers."""
    weight: Schedule = 1.0
    """Multiplies the task's loss."""
    augment: Augment = Field(default_factory=dict, validate_default=True)
    """Changes to the task type's own augmentation; `false` turns it all off."""
    mining: Mining = Field(default_factory=Mining)
    """Train on hard samples."""
    optimizer: OwnOptimizer | None = None
    """Gives the steps that select this task alone an optimiser state of their own; `{}` is enough for that."""
    train_eval: Fraction = 0.0
    """Also score this share of the training samples at each validation, as `train_eval/...`."""
    statistics: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """Tasks that give the same name share the encoder's batch-norm statistics. By default each has its own."""

    @property
    def uses_encoder(self) -> bool:
        """Otherwise the head is given the normalised input as its only map."""
        return True

    @field_validator("augment", mode="before")
    @classmethod
    def _over_the_default(cls, given: Any) -> Any:
        return cls.default_augment.model_dump() | (given or {}) if isinstance(given, dict | None) else given

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.crop and any(patch > side for patch, side in zip(self.crop, self.size, strict=True)):
            raise ValueError(f"crop {list(self.crop)} is larger than size {list(self.size)}")
        if self.augment.trim >= min(self.size):
            raise ValueError(f"augment.trim {self.augment.trim} leaves nothing of size {list(self.size)}")
        if not all(0 < share <= 1 for share in values_of(self.resolution)):
            raise ValueError("resolution is a share of size: above 0, and at most 1")
        if self.micro_batch and self.batch % self.micro_batch:
            raise ValueError(f"micro_batch {self.micro_batch} does not divide batch {self.batch}")
        return self
