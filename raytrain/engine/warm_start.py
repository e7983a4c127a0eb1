"""Starts a model from another run's or a file's weights. Only weights come along: no step and no optimiser state."""

import io
import pickle
import re
from dataclasses import dataclass, field

import safetensors.torch
import torch

from raytrain.engine.checkpoints import MANIFEST, WEIGHTS, Checkpoint, Checkpoints, Damaged, Tensors
from raytrain.engine.model import Model, is_within
from raytrain.errors import InputError, some
from raytrain.recipe.schema import WarmStart
from raytrain.storage import Place

_OUR_PARTS = ("encoder", "heads", "statistics")


@dataclass
class Report:
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshaped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        kinds = {"missing": self.missing, "unexpected": self.unexpected, "mis-shaped": self.misshaped}
        lines = [f"  {kind}: {some(names, 30) or 'none'}" for kind, names in kinds.items()]
        return "\n".join([f"{len(self.loaded)} tensors loaded", *lines])


def warm_start(model: Model, spec: WarmStart) -> Report:
    for key, patterns in (("modules", spec.modules), ("exclude", spec.exclude)):
        for pattern in patterns:
            model.matching(pattern, f"warm_start.{key}")

    def is_wanted(name: str) -> bool:
        return is_within(_in_encoder(name), spec.modules or ["*"]) and not is_within(_in_encoder(name), spec.exclude)

    source, targets, report = _read(Place.parse(spec.source)), model.weights(), Report()
    for name, target in targets.items():
        if not is_wanted(name):
            continue
        # A task that the source has no statistics for starts from those stored with the encoder.
        found = source.get(name, source.get(_in_encoder(name)))
        if found is None:
            report.missing.append(name)
        elif found.shape != target.shape:
            report.misshaped.append(f"{name} is {list(found.shape)}, not {list(target.shape)}")
        else:
            target.copy_(found)
            report.loaded.append(name)
    report.unexpected = [name for name in sorted(source) if _in_encoder(name) not in targets and is_wanted(name)]
    if not report.loaded:
        raise InputError(f"warm_start: nothing in {spec.source} fits this model: {report}")
    return report


def _in_encoder(name: str) -> str:
    return re.sub(r"^statistics\.[^.]+\.", "encoder.", name)


def _read(place: Place) -> Tensors:
    try:
        if place.is_file():
            return _as_ours(_read_file(place))
        if (place / "stages.json").is_file():
            raise InputError(f"warm_start: {place} holds stages; name the folder of one of them")
        checkpoint = (
            Checkpoint.open(place) if (place / MANIFEST).is_file() else Checkpoints(place / "checkpoints").best()
        )
        if checkpoint is None:
            raise InputError(f"warm_start: {place} is not a weights file, a checkpoint or a run that has one")
        return checkpoint.tensors(WEIGHTS)
    except Damaged as error:
        raise InputError(f"warm_start: {error}") from None


def _read_file(place: Place) -> Tensors:
    try:
        if place.name.lower().endswith(".safetensors"):
            return safetensors.torch.load(place.read())
        loaded = torch.load(io.BytesIO(place.read()), map_location="cpu", weights_only=True)
        tensors = next((loaded[key] for key in ("state_dict", "model") if key in loaded), loaded)
        return {name: value for name, value in tensors.items() if isinstance(value, torch.Tensor)}
    except pickle.UnpicklingError:
        raise InputError(f"warm_start: {place} is not plain tensors, and pickled code is never run") from None
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"warm_start: cannot read {place} as named tensors: {error}") from None


def _as_ours(tensors: Tensors) -> Tensors:
    """A file of a plain timm or torchvision network holds the encoder."""
    named = {name.removeprefix("module."): each for name, each in tensors.items() if "num_batches_tracked" not in name}
    if all(is_within(name, _OUR_PARTS) for name in named):
        return named
    return {f"encoder.{name}": value for name, value in named.items()}
