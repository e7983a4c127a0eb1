"""The keys of a recipe, apart from those of its tasks."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, SerializeAsAny, model_validator

from raytrain import registry
from raytrain.errors import suggest
from raytrain.recipe import yaml_text
from raytrain.recipe.fields import (
    Amount,
    Cadence,
    Count,
    FolderName,
    Fraction,
    Location,
    OneOrMore,
    Positive,
    Schedule,
    Section,
    values_of,
)
from raytrain.recipe.input_spec import InputSpec, Mining
from raytrain.recipe.open_keys import KeyPath, with_open_keys, without_open_keys
from raytrain.recipe.sharing import INPUT_KEYS, settle_sharing, with_input_keys
from raytrain.recipe.task_spec import TaskSpec
from raytrain.recipe.updating import Balance, OptimizerSpec, RateSpec

JOINT = "joint"
_MAX_TASKS_FOR_CAGRAD = 12  # it tries every subset of them
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Modules = Annotated[list[str], OneOrMore]


class EncoderSpec(Section):
    model: str = "resnet18"
    """Any timm name, `module:Class` for your own, or `caffe_alexnet`, `deepsort`, `multinet_vgg16`, `scnn_vgg16`."""
    pretrained: bool | None = None
    """Download timm's pretrained weights. By default, only if the name has a weights tag, like `resnet18.a1_in1k`."""
    last_stride: Literal[1, 2] = 2
    """With 1, the last stage of a timm network does not downsample."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed to `timm.create_model`, such as `drop_path_rate`. `multinet_vgg16` has `fc`, for fc6 and fc7, and
    `scnn_vgg16` has the `momentum` of its batch norm."""

    @model_validator(mode="after")
    def _download_named_weights(self) -> Self:
        if self.pretrained is None:
            self.pretrained = "." in self.model or registry.is_users(self.model)
        return self


class SelectionSpec(Section):
    policy: Literal["joint", "round_robin", "cycle", "random"] = "joint"
    """`joint` trains every task in each step. The others train one task: in turn, in a weighted cycle, or sampled."""
    weights: dict[str, Schedule] = Field(default_factory=dict)
    """Each task's share of the steps under `cycle` (whole numbers) and `random`. A task left out has 1.
    The name `joint` stands for steps of all tasks together. On a shared input, under any policy, they are the shares
    of each batch that are drawn from each task's images."""
    joint_weights: dict[str, Amount] = Field(default_factory=dict)
    """Extra loss weights per task, applied in joint steps only."""

    @property
    def is_weighted(self) -> bool:
        return self.policy in ("cycle", "random")

    @property
    def has_joint_steps(self) -> bool:
        return self.policy == JOINT or (self.is_weighted and JOINT in self.weights)

    @model_validator(mode="after")
    def _weights_fit_policy(self) -> Self:
        values = [value for weight in self.weights.values() for value in values_of(weight)]
        if self.policy == "cycle" and any(value % 1 for value in values):
            raise ValueError("the weights of a cycle are whole numbers; use policy: random for fractions")
        return self


class Every(Section):
    log: Cadence = 10
    """Steps between rows of `metrics.jsonl`. This key and the next two also take epochs: `2 epochs`, `1/3 epoch`."""
    validation: Cadence | None = Field(None, alias="validate")
    """Steps between validations: by default a tenth of the run, and at least 200."""
    checkpoint: Cadence | None = None
    """Steps between checkpoints: by default as `validate`."""
    checkpoint_seconds: Positive | None = 600.0
    """Also save a checkpoint when the last one is this many seconds old."""


TIME_TO_TARGET = "seconds_to_target"


class Validation(Section):
    metric: str = "val/score"
    """The metric for early stopping and for the best checkpoint: the last, unless one beats it by more than noise.
    `val/score` is the mean of the tasks' headline metrics."""
    mode: Literal["max", "min"] | None = None
    """Whether to maximise or minimise it: by default as the metric's task declares."""
    smoothing: Count = 5
    """The `smoothed/` metrics are the median of this many validations."""
    patience: Count | None = None
    """Early stopping: stop after this many validations without improvement."""
    min_delta: Amount = 0.0
    """The minimum improvement that resets the patience."""
    target: float | None = None
    """Stop at the first validation whose metric reaches this, and log `seconds_to_target`, which a sweep can lower."""
    watcher: bool = False
    """Validate only the last step, and keep each checkpoint until `raytrain eval --watch` has scored it."""

    @model_validator(mode="after")
    def _stopping_has_validations(self) -> Self:
        if self.watcher and self.stopping_key:
            raise ValueError(f"{self.stopping_key} needs training to validate, which watcher: true turns off")
        return self

    @property
    def stopping_key(self) -> str | None:
        """The key that may end a run early, if any."""
        return "patience" if self.patience else None if self.target is None else "target"

    def reaches_target(self, metrics: Mapping[str, float]) -> bool:
        value = metrics.get(self.metric)
        return self.target is not None and value is not None and not self.is_better(self.target, value)

    def is_better(self, value: float, than: float | None, by: float = 0.0) -> bool:
        sign = -1 if self.mode == "min" else 1
        return than is None or sign * (value - than) > by


class WarmStart(Section):
    source: Location
    """A run folder (its best checkpoint), a checkpoint folder, or a `.safetensors`, `.pt` or `.pth` file."""
    modules: Modules = Field(default_factory=list)
    """Load only these modules, such as `encoder` or `heads.road`. By default all."""
    exclude: Modules = Field(default_factory=list)
    """Do not load these modules."""


class Tracking(Section):
    mlflow: bool = True
    """Record the run in the store that `MLFLOW_TRACKING_URI` names, or else in `mlflow.db` beside the run folder."""
    experiment: str | None = None
    """The MLflow experiment: by default `MLFLOW_EXPERIMENT_ID`, `MLFLOW_EXPERIMENT_NAME` or the recipe's name."""


class Gpu(Section):
    graphs: bool = True
    """Capture each kind of step once as CUDA graphs, and replay them."""
    compile: bool | None = None
    """Train the encoder through `torch.compile`: by default in runs of 20,000 steps or more per input size."""
    cache_gb: Amount | None = None
    """GPU memory for caching the training images: by default a fifth of what is free."""


def _worker_range(given: Any) -> Any:
    parts = given if isinstance(given, list | tuple) else str(given).split(":")
    numbers = [int(part) for part in parts if str(part).strip().isdecimal()]
    if len(parts) == len(numbers) == 1:
        return numbers[0]
    if len(parts) == len(numbers) == 2 and 1 <= numbers[0] <= numbers[1]:
        return tuple(numbers)
    raise ValueError(f"expected a number of workers or a range such as 2:8, not {given!r}")


class Cluster(Section):
    workers: Annotated[int | tuple[int, int], BeforeValidator(_worker_range)] | None = None
    """The world size: a number, or `MIN:MAX` for elastic training. `--workers` overrides it."""
    gpus_per_worker: Fraction | None = None
    """By default 1 where there are GPUs, or an autoscaler can add them. With 0.5, two workers share each GPU."""
    cpus_per_worker: Count | None = None
    """By default the cores are divided among the workers."""
    max_restarts: Annotated[int, Field(ge=0)] = 3
    """The run fails after this many restarts of lost workers without a new checkpoint."""
    wait_seconds: Positive = 3600.0
    """How long to wait for room on a cluster that is busy or still growing."""

    def worker_range(self, default: int = 1) -> tuple[int, int]:
        workers = self.workers or default
        return workers if isinstance(workers, tuple) else (workers, workers)


def _as_its_type(given: Any) -> Any:
    if isinstance(given, dict) and isinstance(given.get("type"), str):
        return registry.task_spec_class(given["type"]).model_validate(given)
    return given


class Recipe(Section):
    extends: str | None = Field(None, exclude=True)
    """Another recipe, by path or name, to inherit keys from."""
    name: FolderName = "run"
    """Names the run folder and the MLflow experiment. By default the file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds weight initialisation, task selection, the sampler, augmentation and dropout."""
    steps: Count | None = None
    """The length of the run, in optimiser steps. By default [chosen from the data](defaults.md)."""
    epochs: Positive | None = None
    """The length of the run, in epochs of the first task's data. Give this or `steps`."""
    encoder: EncoderSpec = Field(default_factory=EncoderSpec)
    """The shared backbone. A bare name stands for `{model: name}`."""
    inputs: dict[Name, InputSpec] = Field(default_factory=dict)
    """Streams of images that several tasks share, by name: one batch, one augmentation and one encoder pass each."""
    tasks: Annotated[dict[str, Annotated[SerializeAsAny[TaskSpec], BeforeValidator(_as_its_type)]], Field(min_length=1)]
    """Each task, by a name of letters, digits, `_` and `-`."""
    selection: SelectionSpec = Field(default_factory=SelectionSpec)
    optimizer: OptimizerSpec = Field(default_factory=OptimizerSpec)
    schedule: RateSpec = Field(default_factory=RateSpec)
    balance: Balance = Field(default_factory=Balance)
    """A bare name stands for `{method: name}`."""
    freeze: Modules = Field(default_factory=list)
    """Modules to freeze, batch-norm statistics included, such as `[encoder.conv1, encoder.layer1]`. By default
    none, except a pretrained encoder that would overfit few videos or captions."""
    reuse_features: bool = True
    """With `freeze: encoder` and `augment: false`, compute the training data's features once and cache them."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of an exponential moving average (EMA) of the weights, which is then validated and delivered."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Mixed precision. `auto` is bfloat16 where the CPU or GPU is fast at it, float16 on older GPUs, else float32."""
    every: Every = Field(default_factory=lambda: Every.model_validate({}))
    validation: Validation = Field(default_factory=Validation)
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep, besides the best."""
    warm_start: WarmStart | None = None
    """Weights to fine-tune from. A bare path stands for `{source: path}`."""
    stages: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """A list of changes to this recipe, each with a `name`. They run in order, each from the best weights before it."""
    cache_gb: Amount = 20.0
    """Disk space for the cache of decoded images on each node; 0 decodes at every use."""
    gpu: Gpu = Field(default_factory=Gpu)
    profile: bool = False
    """Print the step time by task and phase, and write `trace.json`. On a GPU this slows the run."""
    tracking: Tracking = Field(default_factory=Tracking)
    cluster: Cluster = Field(default_factory=Cluster)
    python_path: Annotated[list[Location], OneOrMore] = Field(default_factory=list)
    """Folders with your own classes. The recipe's folder and the current one are always searched."""

    _open_keys: frozenset[KeyPath] = frozenset()

    @model_validator(mode="wrap")
    @classmethod
    def _hand_out_input_keys(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        keys, open_keys = without_open_keys(given)
        recipe = validate(with_input_keys(keys))
        recipe._open_keys = open_keys
        return recipe

    @property
    def open_keys(self) -> set[str]:
        """The dotted keys that are still to be chosen from the data."""
        return {".".join(map(str, path)) for path in self._open_keys}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.extends:
            raise ValueError("extends stands at the top of a recipe, and cannot be an override")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give the length as either steps or epochs")
        for name in self.tasks:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
                raise ValueError(f"tasks: the name '{name}' may hold only letters, digits, _ and -, up to 64")
        selection = self.selection
        if JOINT in self.tasks:
            raise ValueError(f"tasks: the name '{JOINT}' stands for all tasks together; choose another")
        for key, names in (("weights", selection.weights.keys() - {JOINT}), ("joint_weights", selection.joint_weights)):
            for name in names - self.tasks.keys():
                raise ValueError(f"selection.{key}.{name}: no such task; {suggest(name, self.tasks)}")
        settle_sharing(self.tasks, self.tasks_by_input())
        if self._idle_weights() and "policy" not in selection.model_fields_set:
            raise ValueError(
                "selection: weights need policy: random or cycle. To weigh losses, set tasks.<name>.weight"
            )
        if selection.is_weighted:
            selection.weights = dict.fromkeys(self.tasks, 1.0) | selection.weights
        if self.balance.method == "cagrad" and len(self.tasks) > _MAX_TASKS_FOR_CAGRAD:
            raise ValueError(f"balance: cagrad takes at most {_MAX_TASKS_FOR_CAGRAD} tasks; try famo")
        return self

    def tasks_by_input(self) -> dict[str, list[str]]:
        """A task without `input` has one to itself, under its own name."""
        by_input: dict[str, list[str]] = {}
        for name, task in self.tasks.items():
            by_input.setdefault(task.input or name, []).append(name)
        return by_input

    def sharing_tasks(self) -> list[str]:
        """Those that are not alone on their input."""
        return [name for names in self.tasks_by_input().values() if len(names) > 1 for name in names]

    def input_key(self, task: str) -> str:
        """Where a task's size, batch, augmentation and mining are set."""
        return f"inputs.{self.tasks[task].input}" if self.tasks[task].input else f"tasks.{task}"

    def _idle_weights(self) -> list[str]:
        return [
            name
            for name in self.selection.weights
            if not self.selection.is_weighted and name not in self.sharing_tasks()
        ]

    def idle_keys(self, defaults_too: bool = False) -> dict[str, str]:
        """The keys that other keys leave without effect, each with the reason."""
        idle = {
            f"inputs.{name}": "no task names it as its input"
            for name in self.inputs.keys() - self.tasks_by_input().keys()
        }
        for name in self._idle_weights():
            key = f"selection.weights.{name}" if self.sharing_tasks() else "selection.weights"
            idle[key] = f"selection.policy is {self.selection.policy}, not random or cycle"
        if self.selection.joint_weights and not self.selection.has_joint_steps:
            idle["selection.joint_weights"] = "no step is a joint one"
        for name, task in self.tasks.items():
            if task.optimizer and self.selection.policy == JOINT:
                idle[f"tasks.{name}.optimizer"] = "selection.policy is joint, and joint steps use `optimizer`"
            mining, key = task.mining, f"{self.input_key(name)}.mining"
            if mining.schedule != "none" and mining.step == 0:
                idle[key] = f"{key}.step is 0; for a constant ratio, give any step and set base and ceil to it"
            elif mining.schedule == "none":
                for option in ("base", "step", "ceil"):
                    if defaults_too or getattr(mining, option) != getattr(Mining(), option):
                        idle[f"{key}.{option}"] = f"{key}.schedule is none, not step or smooth"
        return idle

    def input_sizes(self) -> list[tuple[int, int]]:
        """The image sizes that the encoder trains on."""
        return [task.crop or task.size for task in self.tasks.values() if task.uses_encoder]

    def as_dict(self) -> dict[str, Any]:
        """Plain values that load as this recipe again."""
        return with_open_keys(self.provisional_keys(), self._open_keys)

    def provisional_keys(self) -> dict[str, Any]:
        """The same, with the values that the open keys have for now."""
        keys = self.model_dump(by_alias=True, exclude=set() if self.inputs else {"inputs"})
        for name, task in keys["tasks"].items():
            keys["tasks"][name] = {key: task[key] for key in task if not (task["input"] and key in INPUT_KEYS)}
            if task["input"] and task["statistics"] == task["input"]:
                del keys["tasks"][name]["statistics"]
        return keys

    def as_yaml(self) -> str:
        return yaml_text.dump(self.as_dict())
