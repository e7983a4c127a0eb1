"""The recipe keys that every task has. A task type adds its own in a subclass of `TaskSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from raytrain import registry
from raytrain.recipe.fields import Fraction, Schedule, Section
from raytrain.recipe.input_spec import InputSpec
from raytrain.recipe.updating import OwnOptimizer


class DataSpec(Section):
    is_generated: ClassVar[bool] = False
    """Whether the keys alone decide the samples. Their encoded bytes also depend on libraries and processors."""
    opens_files: ClassVar[bool] = False
    """Whether reading the layout opens every file, and so finds the unreadable ones itself."""
    use_by_task: ClassVar[Mapping[str, str]] = {}
    """For a layout with several kinds of label: the default of its key `use`, by the task's type."""

    format: str
    """The dataset format, or `package.module:Class` for your own."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The fraction held out for validation when the data has no validation split."""
    split_seed: int = 0
    """Seeds that split. It is separate from `seed`, so that runs with different seeds share a validation set."""
    hold_out: Literal["by_name", "shuffled"] = "by_name"
    """`by_name` draws the split of each file, identity or recording from its name, so adding data moves no sample.
    `shuffled` takes an exact, stratified fraction, but one new sample moves many."""
    legacy_layout: bool | None = None
    """Look for splits, masks and class names only where 0.1.0 did. Its runs have this, and so keep their samples."""
    exact_labels: bool = False
    """Take labels as they are written, even `cat` beside `Cat`, or `#N/A`."""
    skip_unlabelled: bool | None = None
    """Leave out images that have no mask or label file, instead of stopping. By default only on a shared input."""
    skip_unreadable: bool = False
    """Report and skip unreadable files, instead of stopping."""

    def for_task(self, task_type: str) -> Self:
        if task_type in self.use_by_task and vars(self)["use"] is None:
            return self.model_copy(update={"use": self.use_by_task[task_type]})
        return self


class PartKeys(Section):
    """What a dataset takes in a list, beside its format's keys."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)] | None = None
    """Its name in the scores, `val/<task>/<name>/<metric>`. By default its folder's."""
    rename: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """New names for its classes or attributes, such as `{automobile: car, van: car}`."""


def as_its_format(given: Any) -> Any:
    if isinstance(given, dict) and isinstance(given.get("format"), str):
        return registry.format_class(given["format"]).model_validate(given)
    if isinstance(given, dict):
        raise ValueError(f"give a format: {', '.join(registry.FORMATS)}")
    return given


Data = Annotated[SerializeAsAny[DataSpec], BeforeValidator(as_its_format)]


def _as_one_format(given: Any) -> Any:
    return registry.merged_format_class().of_list(given) if isinstance(given, list | tuple) else as_its_format(given)


@dataclass(frozen=True)
class Defaults:
    """What a task type trains well with. `runs/defaults.py` fits these to the data, for the keys that are left open."""

    pixels: int | None = None
    """Of an image, unless the files have fewer. None leaves `size` at its field's default."""
    keeps_shapes: bool = False
    """Whether images of different shapes are letterboxed."""
    batch: int = 32
    max_batch: int | None = None
    epochs: float = 10
    fewest_steps: int = 300
    lr: float = 3e-3
    """For AdamW."""
    encoder_rate: float = 1
    """What multiplies that in a pretrained encoder."""
    weight: float = 1
    """Beside other tasks, once each loss is relative to its own size."""
    mosaic: float | None = None
    """Its probability. With None, no input of this task has mosaics by default."""
    frozen_below: int = 0
    """With fewer samples, a pretrained encoder is frozen, and its features are computed once."""


class TaskSpec(InputSpec):
    """Without `input`, a task has one to itself, and so takes those keys too."""

    leads_input: ClassVar[bool] = False
    """Whether its sampler draws the whole batch of an input that it shares."""
    why_one_dataset: ClassVar[str | None] = "merging is not built for this type"
    """Why `data` cannot be a list, or None if it can."""
    can_letterbox: ClassVar[bool] = False
    """Whether its targets and predictions follow `fit: letterbox`."""
    can_mix: ClassVar[bool] = False
    """Whether its targets follow mosaic, mixup and CutMix."""
    defaults: ClassVar[Defaults] = Defaults()

    type: str
    """A task type, or `package.module:Class` for your own."""
    data: Annotated[SerializeAsAny[DataSpec], BeforeValidator(_as_one_format)]
    """The dataset's keys, or the name of a file in `datasets/` that holds them. A list of those
    [merges several datasets](several-datasets.md)."""
    input: str | None = None
    """The name of an entry of `inputs`, which then gives the task's size, batch, augmentation and mining."""
    tap: str | None = None
    """The deepest encoder feature map that the head takes, such as `layer3` or `pool5`. By default the last."""
    weight: Schedule = 1.0
    """The task's loss weight. Giving one makes `equal` the default `balance`."""
    optimizer: OwnOptimizer | None = None
    """A separate optimiser for the steps that train only this task. `{}` gives it just a separate state."""
    train_eval: Fraction = 0.0
    """Also evaluate this fraction of the training samples at each validation, as `train_eval/...`."""
    statistics: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """Tasks with the same name here share the encoder's batch-norm running statistics. By default none do."""

    @field_validator("data", mode="before")
    @classmethod
    def _refuse_list(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) and cls.why_one_dataset:
            raise ValueError(f"this task takes one dataset, because {cls.why_one_dataset}. Give each a task of its own")
        return given

    @field_validator("data")
    @classmethod
    def _choose_labels(cls, data: DataSpec, info: ValidationInfo) -> DataSpec:
        return data.for_task(info.data.get("type", ""))

    @model_validator(mode="after")
    def _type_takes_input_keys(self) -> Self:
        if self.fit == "letterbox" and not self.can_letterbox:
            raise ValueError(f"the type {self.type} cannot be letterboxed; set fit: stretch")
        if self.augment.mixes and not self.can_mix:
            raise ValueError(f"the labels of {self.type} cannot be mixed; set augment.mosaic, mixup and cutmix to 0")
        return self

    def defaults_for(self, dataset: Any, is_frozen: bool) -> Defaults:
        """Given the task's `Dataset`, and whether the encoder is frozen by default."""
        return self.defaults

    @property
    def uses_encoder(self) -> bool:
        """Otherwise the head is given the normalised input as its only map."""
        return True

    @property
    def frozen_modules(self) -> dict[str, bool]:
        """The head's modules that are not to change, and for each whether training needs it to be trained already."""
        return {}
