"""The keys of the optimiser, the learning-rate schedule and task balancing."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from raytrain.recipe.fields import Amount, BelowOne, Count, Fraction, Positive, Schedule, Section, flatten

OptimizerName = Literal["adamw", "adam", "sgd", "rmsprop"]
RATES = {"adamw": 3e-3, "adam": 3e-3, "sgd": 0.05, "rmsprop": 5e-4}
WEIGHT_DECAYS = {"adamw": 0.05, "adam": 0.0, "sgd": 1e-4, "rmsprop": 0.0}


class OptimizerSpec(Section):
    type: OptimizerName = "adamw"
    """The optimiser."""
    lr: Schedule | None = None
    """The peak learning rate: by default [the task types'](defaults.md) (`sgd` 0.05, `rmsprop` 5e-4), or a tenth of
    that without batch norm."""
    weight_decay: Schedule | None = None
    """On convolution kernels and weight matrices only. By default 0.05 for `adamw`, 1e-4 for `sgd`, and otherwise 0."""
    momentum: BelowOne = 0.9
    """For `sgd`."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """For `adam` and `adamw`."""
    alpha: BelowOne = 0.9
    """For `rmsprop`: the decay of its running mean of squared gradients."""
    eps: Positive = 1e-8
    """Added to the denominator, except in `sgd`."""
    clip: Positive | None = None
    """Gradient clipping: the maximum global norm. By default 5 beside the default `lr` of `adamw` or `adam`."""
    clip_each: bool = False
    """Apply `clip` to each tensor's gradient separately."""
    multipliers: dict[str, Amount] = Field(default_factory=dict)
    """Learning-rate factors by module, such as `{encoder: 0.1, heads.road: 2}`. The longest matching name wins."""
    penalties: dict[str, Amount] = Field(default_factory=dict)
    """L2 regularisation as a loss, by module: `{encoder: 5.0e-4}` adds 5e-4 times half its kernels' sum of squares."""
    max_skipped: Count = 20
    """The run fails after this many steps in a row in which a task's loss or gradient is NaN or infinite."""

    @field_validator("multipliers", "penalties", mode="before")
    @classmethod
    def _join_nested_names(cls, given: Any) -> Any:
        return flatten(given) if isinstance(given, dict) else given


class RateSpec(Section):
    decay: Literal["cosine", "constant", "step", "polynomial", "exponential", "staircase"] = "cosine"
    """How the learning rate decays after the warm-up."""
    warmup: Amount = 0.25
    """Steps of linear warm-up; below 1, a fraction of the run."""
    hold: Amount = 0.0
    """Steps at the peak learning rate before the decay; below 1, a fraction of the run."""
    floor: Fraction = 0.0
    """The minimum learning rate, as a fraction of the peak."""
    power: Positive = 0.9
    """For `polynomial`: the exponent."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    """`step` multiplies the learning rate by this at each of `at`, `staircase` after each `period`, and `exponential`
    smoothly over each `period`."""
    at: list[Positive] = Field(default_factory=lambda: [0.6, 0.85])
    """For `step`: the milestones, in steps; below 1, fractions of the run."""
    period: Count | None = None
    """For `exponential` and `staircase`, in steps. By default the decay's length divided by `drops`."""
    drops: Count = 1
    """How many periods the decay has."""


class OwnOptimizer(Section):
    """One task's optimiser. A key that is left out is taken from `optimizer`."""

    type: OptimizerName | None = None
    """The optimiser."""
    lr: Schedule | None = None
    """The peak learning rate."""
    weight_decay: Schedule | None = None
    """By default `optimizer.weight_decay` if that is given, and else this optimiser's default."""
    eps: Positive | None = None
    """Added to the denominator."""
    clip: Amount | None = None
    """Gradient clipping: the maximum norm; 0 turns it off."""
    schedule: RateSpec | None = None
    """Replaces the recipe's `schedule`."""

    def over(self, shared: OptimizerSpec) -> OptimizerSpec:
        given = self.model_dump(exclude={"schedule"}, exclude_none=True)
        return shared.model_copy(update=given)


class Balance(Section):
    method: Literal["relative", "equal", "uncertainty", "dwa", "gradnorm", "pcgrad", "cagrad", "famo"] = "equal"
    """The multi-task balancing method, which combines the tasks' gradients. By default `relative`, unless a task has a
    `weight`, or the optimiser is `sgd` or has `penalties`."""
    lr: Positive = 0.025
    """Adam's learning rate for the weights that `uncertainty`, `gradnorm` and `famo` learn."""
    temperature: Positive = 2.0
    """For `dwa`: higher keeps the weights nearer to 1."""
    period: Count = 20
    """For `dwa`: how many of a task's steps its loss is averaged over."""
    alpha: Amount = 1.5
    """For `gradnorm`: how strongly it favours tasks that learn slowly."""
    c: BelowOne = 0.4
    """For `cagrad`: how far the update may be from the mean gradient, as a fraction of that gradient's norm."""
    log_conflicts: bool = False
    """Log each task's gradient norm in the encoder, and the cosine similarity of each pair of tasks."""
