"""The recipe keys that concern images. An entry of `inputs` has them for all its tasks."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainSerializer, WrapValidator, field_validator, model_validator

from raytrain.recipe.fields import Amount, Count, Fraction, OneOrTwo, Positive, Schedule, Section, Size, values_of


class AutoFlip(float):
    """A chance that the data may overrule. It is written as `auto`, so that a stored recipe keeps that meaning."""


AUTO_FLIP = AutoFlip(0.5)


def _chance_or_auto(given: Any, as_chance: Callable[[Any], float]) -> float:
    return AUTO_FLIP if given == "auto" or isinstance(given, AutoFlip) else as_chance(given)


Fit = Literal["stretch", "letterbox"]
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
    mosaic: Fraction = 0.0
    """The probability of a mosaic of four images. For detection the default is chosen from the data."""
    mixup: Fraction = 0.0
    """The probability of mixup, which blends another image in."""
    cutmix: Fraction = 0.0
    """The probability of CutMix, which pastes a rectangle of another image."""
    mix_until: Fraction = 0.8
    """The fraction of the run after which those three are turned off."""

    @property
    def mixes(self) -> bool:
        return bool(self.mosaic or self.mixup or self.cutmix)

    @model_validator(mode="after")
    def _one_mix_per_sample(self) -> Self:
        if round(self.mosaic + self.mixup + self.cutmix, 9) > 1:
            raise ValueError("a sample gets one of mosaic, mixup and cutmix, so they may add up to 1 at most")
        return self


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


class InputSpec(Section):
    default_augment: ClassVar[Augment] = Augment()

    size: Size = (224, 224)
    """Height and width that images are resized to. By default [chosen from the data](defaults.md)."""
    fit: Fit = "stretch"
    """`letterbox` keeps an image's proportions, and pads it to `size`. It is the default for masks and boxes where the
    images' shapes differ."""
    crop: Size | None = None
    """Train on random crops of this size. Tasks with masks, boxes or points then validate on whole images, and
    others on a centre crop."""
    resolution: Schedule = 1.0
    """Train at this fraction of `size`. A schedule such as `{0: 0.5, 400: 1}` gives progressive resizing."""
    batch: Annotated[Count, Field(le=1_000_000)] = 32
    """The global batch size: samples per step, over all workers. By default chosen from the data."""
    micro_batch: Count | None = None
    """Samples per forward pass (gradient accumulation). It saves memory, and gives equal weights at any world size."""
    augment: Augment = Field(default_factory=dict, validate_default=True)
    """Changes to the task type's default augmentation; `false` turns it all off."""
    mining: Mining = Field(default_factory=Mining)
    """Online hard example mining."""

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
