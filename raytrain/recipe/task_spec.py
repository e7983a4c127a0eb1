"""The recipe keys that every task has. A task type adds its own in a subclass of `TaskSpec`."""

from collections.abc import Callable
from dataclasses import dataclass, field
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
    is_generated: ClassVar[bool] = False
    """Whether the keys alone decide the samples. Their encoded bytes also depend on libraries and processors."""
    opens_files: ClassVar[bool] = False
    """Whether reading the layout opens every file, and so finds the unreadable ones itself."""

    format: str
    """The dataset format, or `package.module:Class` for your own."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The fraction held out for validation when the data has no validation split."""
    split_seed: int = 0
    """Seeds that split. It is separate from `seed`, so that runs with different seeds share a validation set."""
    hold_out: Literal["by_name", "shuffled"] = "by_name"
    """`by_name` draws the split of each file, identity or recording from its name, so adding data moves no sample.
    `shuffled` takes an exact, stratified fraction, but one new sample moves many."""
    exact_labels: bool = False
    """Take labels as they are written, even `cat` beside `Cat`, or `#N/A`."""
    skip_unreadable: bool = False
    """Report and skip unreadable files, instead of stopping."""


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
    """The probability of a horizontal flip. `auto` is 0.5, or 0 if a class has a direction, such as `turn_left`."""
    upside_down: Fraction = 0.0
    """The probability of a vertical flip."""
    scale: tuple[Positive, Positive] = (1.0, 1.0)
    """The range of zoom factors; above 1 enlarges."""
    scale_chance: Fraction = 1.0
    """The probability of a zoom."""
    scale_sigma: Positive | None = None
    """Sample the zoom from a normal around 1 with this deviation, limited to `scale`. By default it is log-uniform."""
    narrowest_box: Amount = 0.0
    """A zoom never shrinks a box to under this width, in pixels."""
    trim: Annotated[int, Field(ge=0)] = 0
    """Crop 1 to this many rows and columns from the top left or the bottom right, and resize the rest."""
    trim_chance: Fraction = 1.0
    """The probability of `trim`."""
    shift: Annotated[tuple[Fraction, Fraction], OneOrTwo] = (0.0, 0.0)
    """The maximum translation, as a fraction of the height and of the width; one number sets both."""
    rotate: Amount = 0.0
    """The maximum rotation, in degrees."""
    brightness: Fraction = 0.0
    """Colour jitter: the maximum brightness offset, as a fraction of the full range."""
    contrast: Fraction = 0.0
    """Contrast is multiplied by 1 plus or minus up to this."""
    saturation: Annotated[tuple[Fraction, Amount], OneOrTwo] = (0.0, 0.0)
    """Saturation is multiplied by a factor from 1 minus the first value to 1 plus the second; one number sets both."""
    hue: Fraction = 0.0
    """The maximum hue shift, as a fraction of the colour circle."""
    erase: Fraction = 0.0
    """The probability of random erasing, which blanks a rectangle."""


class Mining(Section):
    schedule: Literal["none", "step", "smooth"] = "none"
    """How the number of candidates grows: by whole batches (`step`) or sample by sample (`smooth`)."""
    base: Schedule = 1.0
    """Candidates per trained sample at the start, 1 or more."""
    step: Schedule = 0.0
    """The number of steps in which that ratio grows by 1. 0 turns mining off."""
    ceil: Schedule = 0.0
    """The maximum ratio; 0 means 32."""
    skip_easy: Annotated[float, Field(ge=0, le=0.95)] = 0.0
    """Instead of a schedule: the probability of skipping a sample whose last loss was below the mean."""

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


@dataclass(frozen=True)
class Starter:
    """What `init` writes for a task type: settings that train well on a laptop."""

    pixels: int | None
    batch: int
    epochs: int
    lr: float = 3e-3
    weight: float = 1
    """Beside other tasks."""
    keys: dict[str, Any] = field(default_factory=dict)


class TaskSpec(Section):
    starter: ClassVar[Starter]
    default_augment: ClassVar[Augment] = Augment()

    type: str
    """A task type, or `package.module:Class` for your own."""
    data: Data
    """The dataset's keys, or the name of a file in `datasets/` that holds them."""
    size: Size = (224, 224)
    """Height and width that images are resized to."""
    crop: Size | None = None
    """Train on random crops of this size. Tasks with masks, boxes or points then validate on whole images, and
    others on a centre crop."""
    resolution: Schedule = 1.0
    """Train at this fraction of `size`. A schedule such as `{0: 0.5, 400: 1}` gives progressive resizing."""
    tap: str | None = None
    """The deepest encoder feature map that the head takes, such as `layer3` or `pool5`. By default the last."""
    batch: Annotated[Count, Field(le=1_000_000)] = 32
    """The global batch size: samples per step, over all workers."""
    micro_batch: Count | None = None
    """Samples per forward pass (gradient accumulation). It saves memory, and gives equal weights at any world size."""
    weight: Schedule = 1.0
    """The task's loss weight."""
    augment: Augment = Field(default_factory=dict, validate_default=True)
    """Changes to the task type's default augmentation; `false` turns it all off."""
    mining: Mining = Field(default_factory=Mining)
    """Online hard example mining."""
    optimizer: OwnOptimizer | None = None
    """A separate optimiser for the steps that train only this task. `{}` gives it just a separate state."""
    train_eval: Fraction = 0.0
    """Also evaluate this fraction of the training samples at each validation, as `train_eval/...`."""
    statistics: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """Tasks with the same name here share the encoder's batch-norm running statistics. By default none do."""

    @property
    def uses_encoder(self) -> bool:
        """Otherwise the head is given the normalised input as its only map."""
        return True

    @property
    def frozen_modules(self) -> dict[str, bool]:
        """The head's modules that are not to change, and for each whether training needs it to be trained already."""
        return {}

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
