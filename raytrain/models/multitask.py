"""The model that training, evaluation and serving share: one encoder, and a head per task."""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from raytrain.checkpoint.stateful import copy_state
from raytrain.data.batch import Batch
from raytrain.data.columns import task_view
from raytrain.devices import CPU, seed_device
from raytrain.encoders.base import NO_ENCODER, Maps
from raytrain.encoders.catalogue import build_encoder
from raytrain.encoders.narrow_conv import use_narrow_convolutions
from raytrain.encoders.quick_elu import use_quick_elus
from raytrain.errors import InputError, suggest
from raytrain.models.norm_stats import NormStats, tracking_layers
from raytrain.plan.seeds import key_of
from raytrain.recipe.schema import Recipe
from raytrain.tasks.base import Outputs, Task

CACHED_FEATURES = "cached features"
Branch = Callable[[Maps, Sequence[str]], Mapping[str, Maps]]
"""Hands the encoder's maps to the heads. A balancer watches their gradients there."""


class MultiTaskModel(nn.Module):
    """Recipes and checkpoints name its `parts`: `encoder` and `heads.<task>`."""

    def __init__(self, recipe: Recipe, tasks: Mapping[str, Task], pretrained: bool = False) -> None:
        super().__init__()
        self.tasks, self.device, self.autocast_dtype = tasks, CPU, torch.float32
        seed_device(CPU, key_of(recipe.seed, "encoder"))
        has_encoder = any(task.input.uses_encoder for task in tasks.values())
        self.backbone = build_encoder(recipe.encoder, recipe.input_sizes(), pretrained) if has_encoder else NO_ENCODER
        self.features = {name: self.backbone.features.until(task.spec.tap) for name, task in tasks.items()}
        self.encoder, self.heads = self.backbone.network, nn.ModuleDict()
        self.parts = {"encoder": self.encoder}
        for name, task in tasks.items():
            seed_device(CPU, key_of(recipe.seed, "head", name))  # a head starts the same whatever stands beside it
            key = f"{name}_head+" if hasattr(self.heads, name) else name  # a task may be called `type` or `train`
            self.heads[key] = self.parts[f"heads.{name}"] = task.head(self.features[name])
        self._add_norm_stats({name: spec.statistics or name for name, spec in recipe.tasks.items()})
        self._frozen: set[nn.Module] = set()
        self._backbone_in_training = self.backbone
        super().train()

    def _add_norm_stats(self, set_names: Mapping[str, str]) -> None:
        """`encoder.*` is a whole state for the network, with the first set. Several are also `statistics.<set>.*`."""
        self.norm_set_names = list(dict.fromkeys(set_names.values()))
        in_encoder = {}
        for name in self.norm_set_names:
            prefixes = ["encoder"] if name == self.norm_set_names[0] else []
            prefixes += [f"statistics.{name}"] if len(self.norm_set_names) > 1 else []
            in_encoder[name] = NormStats(self.encoder, prefixes)
        in_heads = {name: NormStats(self.head(name), [f"heads.{name}"]) for name in self.tasks}
        self.norm_stats: Any = nn.ModuleList([*in_encoder.values(), *in_heads.values()])
        self._norm_stats_of = {
            name: [in_encoder[set_names[name]], in_heads[name]] if task.input.uses_encoder else [in_heads[name]]
            for name, task in self.tasks.items()
        }
        for layer in tracking_layers(self).values():
            layer.momentum, layer.num_batches_tracked = 1.0, None

    # Running it

    def forward(self, batch: Batch, tasks: Sequence[str], branch: Branch | None = None) -> dict[str, Outputs]:
        """One encoder pass over an input's batch, and the outputs of these heads. Call `use_norm_stats` first."""
        outputs = {}
        with self.autocast():
            if CACHED_FEATURES in batch:
                maps = Maps.of_pooled(batch[CACHED_FEATURES])
            else:
                maps = self.encode(batch["image"], tasks)
            for name, task_maps in (branch(maps, tasks) if branch else dict.fromkeys(tasks, maps)).items():
                task_maps = task_maps.first(self.depth(name))
                outputs[name] = self.tasks[name].outputs(self.head(name), task_maps, task_view(batch, name))
        return _in_float32(outputs)

    def serve(self, images: Tensor, tasks: Sequence[str]) -> dict[str, Outputs]:
        """As `forward`, but without targets, and with the outputs of predictions and exports."""
        maps = self.encode(images, tasks)
        served = {name: self.tasks[name].served(self.head(name), maps.first(self.depth(name))) for name in tasks}
        return _in_float32(served)

    def encode(self, images: Tensor, tasks: Sequence[str]) -> Maps:
        if not self.tasks[tasks[0]].input.uses_encoder:
            return NO_ENCODER(images)
        backbone = self._backbone_in_training if self.training else self.backbone
        return backbone(images, max(map(self.depth, tasks)))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype != torch.float32)

    def use_norm_stats(self, tasks: Collection[str]) -> Self:
        """Give the batch norms the running statistics of these tasks, which share an input."""
        for stats in self.norm_stats_of(tasks):
            stats.copy_to_layers()
        return self

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:  # each step asks, and the walk over all modules would show
            super().train(mode)
            for module in self._frozen:
                module.training = False
        return self

    # Setting it up

    def place(self, device: torch.device, precision: str = "float32") -> Self:
        """Move to `device`, with the memory format and kernels that are fastest there."""
        self.device, self.autocast_dtype = device, getattr(torch, precision)
        self.to(device)
        if device == CPU:
            use_narrow_convolutions(self)
            use_quick_elus(self)
        for parameter in self.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return self

    def freeze(self, patterns: Sequence[str]) -> Self:
        """Also freezes what the task types do not train. Frozen modules stay in eval mode."""
        of_heads = [f"heads.{name}.{key}" for name, task in self.tasks.items() for key in task.spec.frozen_modules]
        names = {name for pattern in (*patterns, *of_heads) for name in self.matching(pattern, "freeze")}
        for prefix, part in self.parts.items():
            self._frozen |= {module for name, module in part.named_modules(prefix=prefix) if name in names}
            for name, parameter in part.named_parameters(prefix):
                parameter.requires_grad &= name not in names
        for stats in self.norm_stats:
            stats.freeze(self._frozen)
        return self.eval().train()

    def compile_encoder(self, **options: Any) -> None:
        """For training alone: other passes come in many shapes, and each would be compiled anew."""
        compiled: Any = torch.compile(self.encoder, dynamic=False, **options)
        self._backbone_in_training = dataclasses.replace(self.backbone, network=compiled)

    def for_inference(self) -> Self:
        """For tasks that share an input: leave their statistics in the layers for good, as in any plain module."""
        self.use_norm_stats(self.tasks)
        self.norm_stats, self._norm_stats_of = nn.ModuleList(), {name: [] for name in self.tasks}
        return self.eval().requires_grad_(False)

    # Its parts

    def head(self, task: str) -> nn.Module:
        return self.parts[f"heads.{task}"]

    def depth(self, task: str) -> int:
        """How many of the encoder's maps a head is given."""
        return len(self.features[task].channels)

    def parts_of(self, tasks: Collection[str]) -> list[str]:
        heads = [f"heads.{task}" for task in tasks]
        return ["encoder", *heads] if any(self.tasks[task].input.uses_encoder for task in tasks) else heads

    def trainable_parameters(self, parts: Iterable[str]) -> dict[str, nn.Parameter]:
        named = (pair for part in parts for pair in self.parts[part].named_parameters(part))
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def no_weight_decay(self) -> set[str]:
        """The names of biases, of norms' gains, and of whatever else the encoder exempts."""
        vectors = {name for name, parameter in self.trainable_parameters(self.parts).items() if parameter.ndim <= 1}
        return vectors | {f"encoder.{name}" for name in self.backbone.no_weight_decay}

    def norm_stats_of(self, tasks: Collection[str]) -> list[NormStats]:
        return list(dict.fromkeys(stats for task in tasks for stats in self._norm_stats_of[task]))

    def head_norm_stats(self, task: str) -> NormStats:
        return self._norm_stats_of[task][-1]

    def trains_batch_norm(self, task: str) -> bool:
        """Whether a sample's outputs depend on the others in its micro-batch."""
        layers = (layer for part in self.parts_of([task]) for layer in self.parts[part].modules())
        return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer not in self._frozen for layer in layers)

    def matching(self, pattern: str, key: str) -> list[str]:
        """The modules and parameters that a name in the recipe stands for. `key` is where it was written."""
        modules = [name for prefix, part in self.parts.items() for name, _ in part.named_modules(prefix=prefix)]
        parameters = [name for prefix, part in self.parts.items() for name, _ in part.named_parameters(prefix)]
        if matches := [name for name in modules + parameters if is_within(name, [pattern])]:
            return matches
        raise InputError(f"{key}: the model has no module '{pattern}'; {suggest(pattern, modules)}")

    # Its state

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        state = {} if destination is None else destination
        for name, tensor in self.state_dict_with({}).items():
            state[prefix + name] = tensor if keep_vars else tensor.detach()
        return state

    def state_dict_with(self, replacements: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
        """With other tensors, such as moving averages, in place of some parameters and running statistics."""
        state = {}
        for prefix, part in self.parts.items():
            for name, tensor in part.state_dict(prefix=f"{prefix}.", keep_vars=True).items():
                state[name] = replacements.get(tensor, tensor)
        for stats in self.norm_stats:
            state |= stats.named_views(replacements.get(stats.running, stats.running))
        return state

    def load_state_dict(self, saved: dict[str, Tensor], /) -> None:  # type: ignore[override]
        """Raises `StateMismatch`. The tensors of other heads are passed over."""
        copy_state(self.state_dict(), saved)


def is_within(name: str, patterns: Iterable[str]) -> bool:
    """Whether a dotted name is one of the modules that `patterns` name, or inside one. `*` is a wildcard."""
    return any(fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)


def _in_float32(by_task: Mapping[str, Outputs]) -> dict[str, Outputs]:
    return {
        task: {name: output.float() if output.is_floating_point() else output for name, output in outputs.items()}
        for task, outputs in by_task.items()
    }
