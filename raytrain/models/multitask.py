"""One encoder and a head per task. Its parts are named `encoder` and `heads.<task>`."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.data.batch import Batch
from raytrain.devices import seed_device
from raytrain.encoders.base import NO_ENCODER, Encoder, Maps
from raytrain.encoders.catalogue import build_encoder
from raytrain.encoders.narrow_conv import use_narrow_convolutions
from raytrain.encoders.quick_elu import use_quick_elus
from raytrain.errors import InputError, suggest
from raytrain.models.norm_stats import NormStats
from raytrain.plan.seeds import key_of
from raytrain.recipe.schema import Recipe
from raytrain.tasks.base import Outputs, Task

CPU = torch.device("cpu")
FEATURES = "stored features"


class Model:
    def __init__(
        self,
        recipe: Recipe,
        tasks: Mapping[str, Task],
        device: torch.device = CPU,
        precision: str = "float32",
        pretrained: bool = False,
    ) -> None:
        self.tasks, self.device, self.dtype = tasks, device, getattr(torch, precision)
        seed_device(CPU, key_of(recipe.seed, "encoder"))
        self.encoder = encoder_for(recipe, tasks.values(), pretrained)
        self.parts = {"encoder": self.encoder.network}
        self.features = {name: self.encoder.features.until(task.spec.tap) for name, task in tasks.items()}
        for name, task in tasks.items():
            seed_device(CPU, key_of(recipe.seed, "head", name))  # a head starts the same whatever stands beside it
            self.parts[f"heads.{name}"] = task.head(self.features[name])
        for part in self.parts.values():
            speed_up(part.to(device), device)
        self._frozen = self._freeze(
            [*recipe.freeze, *(f"heads.{name}.{each}" for name in tasks for each in tasks[name].frozen())]
        )
        self._owner = {name: spec.statistics or name for name, spec in recipe.tasks.items()}
        self._statistics = {
            name: NormStats(part, self._owner.values() if name == "encoder" else [name], self._frozen, device)
            for name, part in self.parts.items()
        }
        self.trainable = {
            name: {key: value for key, value in part.named_parameters(name) if value.requires_grad}
            for name, part in self.parts.items()
        }
        self._training: bool | None = None
        self._encoder_in_training = self.encoder

    def compile_encoder(self, **options: Any) -> None:
        """For training alone: other passes come in many shapes, and each would be compiled anew."""
        compiled: Any = torch.compile(self.encoder.network, dynamic=False, **options)
        self._encoder_in_training = dataclasses.replace(self.encoder, network=compiled)

    def begin(self, task: str, training: bool) -> None:
        """Get ready for forward passes of one task."""
        if training != self._training:
            self._training = training
            for part in self.parts.values():
                part.train(training)
            for module in self._frozen:
                module.training = False
        for statistics, owner in self.statistics_of(task):
            statistics.use(owner)

    def __call__(self, task: str, batch: Batch) -> Outputs:
        with self.autocast():
            is_stored = FEATURES in batch
            maps = Maps([batch[FEATURES][:, :, None, None]], (1, 1)) if is_stored else self.maps(task, batch["image"])
            outputs = self.tasks[task].outputs(self.parts[f"heads.{task}"], maps, batch)
        return {name: value.float() if value.is_floating_point() else value for name, value in outputs.items()}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def maps(self, task: str, images: Tensor) -> Maps:
        encoder = self._encoder_in_training if self._training else self.encoder
        return (encoder if self.tasks[task].uses_encoder else NO_ENCODER)(images, len(self.features[task].channels))

    def parts_of(self, tasks: Collection[str]) -> list[str]:
        uses_encoder = any(self.tasks[task].uses_encoder for task in tasks)
        return ["encoder"] * uses_encoder + [f"heads.{task}" for task in tasks]

    @property
    def statistics_owners(self) -> list[str]:
        """The first one's statistics are the encoder's own tensors."""
        return list(self._statistics["encoder"].kept)

    def statistics_of(self, task: str) -> list[tuple[NormStats, str]]:
        """The batch-norm statistics that a task's forward pass uses, each with the owner it is kept under."""
        return [
            (self._statistics[part], self._owner[task] if part == "encoder" else part) for part in self.parts_of([task])
        ]

    def trains_batch_norm(self, task: str) -> bool:
        """Whether a sample's outputs depend on the others in its forward pass."""
        layers = (layer for part in self.parts_of([task]) for layer in self.parts[part].modules())
        return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer not in self._frozen for layer in layers)

    def changing(self, tasks: Collection[str]) -> list[Tensor]:
        """Every tensor that a step of these tasks may change, once."""
        kept = dict.fromkeys(pair for task in tasks for pair in self.statistics_of(task))
        parameters = [value.detach() for part in self.parts_of(tasks) for value in self.trainable[part].values()]
        return parameters + [statistics.kept[owner] for statistics, owner in kept]

    def weights(self) -> dict[str, Tensor]:
        """Views of the whole model, by name.

        `encoder.*` is a complete state for the timm network, with the first task's statistics. Where tasks keep
        several sets, each is also under `statistics.<owner>.*`.
        """
        named: dict[str, Tensor] = {}
        for name, part in self.parts.items():
            statistics = self._statistics[name]
            state = part.state_dict() | statistics.named(next(iter(statistics.kept)))
            named |= {f"{name}.{key}": value for key, value in state.items()}
        shared = self._statistics["encoder"]
        for owner in shared.kept if len(shared.kept) > 1 else ():
            named |= {f"statistics.{owner}.{key}": value for key, value in shared.named(owner).items()}
        return named

    def fill(self, weights: Mapping[str, Tensor]) -> None:
        for name, target in self.weights().items():
            target.copy_(weights[name])

    def matching(self, pattern: str, key: str) -> list[str]:
        """The modules and tensors that a name in the recipe stands for. `key` is where it was written."""
        modules = [name for prefix, part in self.parts.items() for name, _ in part.named_modules(prefix=prefix)]
        tensors = [name for prefix, part in self.parts.items() for name, _ in part.named_parameters(prefix)]
        if found := [name for name in modules + tensors if is_within(name, [pattern])]:
            return found
        raise InputError(f"{key}: the model has no module '{pattern}'; {suggest(pattern, modules)}")

    def _freeze(self, patterns: list[str]) -> set[nn.Module]:
        names = {name for pattern in patterns for name in self.matching(pattern, "freeze")}
        modules = set()
        for prefix, part in self.parts.items():
            modules |= {module for name, module in part.named_modules(prefix=prefix) if name in names}
            for name, parameter in part.named_parameters(prefix):
                parameter.requires_grad &= name not in names
        return modules


def encoder_for(recipe: Recipe, tasks: Iterable[Task], pretrained: bool) -> Encoder:
    if not any(task.uses_encoder for task in tasks):
        return NO_ENCODER
    return build_encoder(recipe.encoder, recipe.input_sizes(), pretrained)


def is_within(name: str, patterns: Iterable[str]) -> bool:
    """Whether a dotted name is one of the modules that `patterns` name, or inside one. `*` is a wildcard."""
    return any(fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)


def speed_up(part: nn.Module, device: torch.device) -> None:
    if device == CPU:
        use_narrow_convolutions(part)
        use_quick_elus(part)
    for parameter in part.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
