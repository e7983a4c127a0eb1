"""The keys that decide how gradients become an update."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from raytrain.recipe.fields import Amount, BelowOne, Count, Fraction, Positive, Schedule, Section, flatten

RuleName = Literal["adamw", "adam", "sgd", "rmsprop"]
RATES = {"adamw": 3e-3, "adam": 3e-3, "sgd": 0.05, "rmsprop": 5e-4}
WEIGHT_DECAYS = {"adamw": 0.05, "adam": 0.0, "sgd": 1e-4, "rmsprop": 0.0}


class OptimizerSpec(Section):
    type: RuleName = "adamw"
    """The update rule."""
    lr: Schedule | None = None
    """The peak rate: by default 3e-3 (`sgd` 0.05, `rmsprop` 5e-4), or a tenth of that without batch norm."""
    weight_decay: Schedule | None = None
    """On kernels and matrices only. By default 0.05 for `adamw`, 1e-4 for `sgd`, and otherwise 0."""
    momentum: BelowOne = 0.9
    """For `sgd`."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """For `adam` and `adamw`."""
    alpha: BelowOne = 0.9
    """For `rmsprop`: the decay of its mean square."""
    eps: Positive = 1e-8
    """Added to the denominator, except in `sgd`."""
    clip: Positive | None = None
    """The largest norm of all gradients together."""
    clip_each: bool = False
    """Apply `clip` to each tensor's gradient by itself."""
    multipliers: dict[str, Amount] = Field(default_factory=dict)
    """Rate factors by module, such as `{encoder: 0.1, heads.road: 2}`. The longest matching name wins."""
    penalties: dict[str, Amount] = Field(default_factory=dict)
    """Weight decay as a loss term, by module: `{encoder: 5.0e-4}` adds 5e-4 times half its kernels' sum of squares."""
    max_skipped: Count = 20
    """The run ends after this many non-finite steps of a task in a row."""

    @field_validator("multipliers", "penalties", mode="before")
    @classmethod
    def _join_nested_names(cls, given: Any) -> Any:
        return flatten(given) if isinstance(given, dict) else given


class RateSpec(Section):
    decay: Literal["cosine", "constant", "step", "polynomial", "exponential", "staircase"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: Amount = 0.25
    """Steps of linear warm-up or, below 1, their share of the run."""
    hold: Amount = 0.0
    """Steps at the peak before the decay or, below 1, their share of the run."""
    floor: Fraction = 0.0
    """The lowest rate, as a share of the peak."""
    power: Positive = 0.9
    """For `polynomial`."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    """`step` multiplies the rate by this at each of `at`, `staircase` after each `period`, and `exponential`
    smoothly over each `period`."""
    at: list[Positive] = Field(default_factory=lambda: [0.6, 0.85])
    """For `step`: steps or, below 1, shares of the run."""
    period: Count | None = None
    """For `exponential` and `staircase`, in steps. By default the decay's length divided by `drops`."""
    drops: Count = 1
    """How many periods the decay has."""


class OwnOptimizer(Section):
    """What is left out here is as under `optimizer`."""

    type: RuleName | None = None
    """The update rule."""
    lr: Schedule | None = None
    """The peak rate."""
    weight_decay: Schedule | None = None
    """By default `optimizer.weight_decay` if that is given, and else the default of this rule."""
    eps: Positive | None = None
    """Added to the denominator."""
    clip: Amount | None = None
    """The largest norm of the gradients; 0 for no limit."""
    schedule: RateSpec | None = None
    """Takes the place of the recipe's `schedule`."""

    def over(self, shared: OptimizerSpec) -> OptimizerSpec:
        given = self.model_dump(exclude={"schedule"}, exclude_none=True)
        return shared.model_copy(update=given)


class Balance(Section):
    method: Literal["equal", "uncertainty", "dwa", "gradnorm", "pcgrad", "cagrad", "famo"] = "equal"
    """How the tasks' gradients are combined."""
    lr: Positive = 0.025
    """The Adam rate of the weights that `uncertainty`, `gradnorm` and `famo` learn."""
    temperature: Positive = 2.0
    """For `dwa`: higher keeps the weights nearer to 1."""
    period: Count = 20
    """For `dwa`: how many of a task's steps its loss is averaged over."""
    alpha: Amount = 1.5
    """For `gradnorm`: how strongly it favours tasks that learn slowly."""
    c: BelowOne = 0.4
    """For `cagrad`: how far the update may leave the mean gradient, as a share of that gradient's length."""
    log_conflicts: bool = False
    """Log each task's gradient norm in the encoder, and the cosine between each two tasks."""
