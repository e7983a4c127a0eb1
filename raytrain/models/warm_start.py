"""Starts a model from another run's or a file's weights. Only weights come along: no step and no optimiser state."""

import contextlib
import io
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch

from raytrain.checkpoint.store import MANIFEST, WEIGHTS, Checkpoint, Checkpoints, Damaged, Tensors, description_of
from raytrain.errors import InputError, some
from raytrain.models.class_rows import ClassRows
from raytrain.models.multitask import MultiTaskModel, is_within
from raytrain.recipe.schema import WarmStart
from raytrain.storage import StoragePath

_OUR_PARTS = ("encoder", "heads", "statistics")


@dataclass(frozen=True)
class Source:
    tensors: Tensors
    classes: dict[str, list[str]]
    """By task, where they are known."""


@dataclass
class Report:
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshaped: list[str] = field(default_factory=list)
    classes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Per head whose classes differ from the source's: how many were found there, and how many it has."""

    def __str__(self) -> str:
        kinds = {"missing": self.missing, "unexpected": self.unexpected, "mis-shaped": self.misshaped}
        lines = [f"  {kind}: {some(names, 30) or 'none'}" for kind, names in kinds.items()]
        lines += [
            f"  {head}: {found} of {count} classes found by name" for head, (found, count) in self.classes.items()
        ]
        return "\n".join([f"{len(self.loaded)} tensors loaded", *lines])


def warm_start(model: MultiTaskModel, spec: WarmStart) -> Report:
    for key, patterns in (("modules", spec.modules), ("exclude", spec.exclude)):
        for pattern in patterns:
            model.matching(pattern, f"warm_start.{key}")

    def is_wanted(name: str) -> bool:
        return is_within(_in_encoder(name), spec.modules or ["*"]) and not is_within(_in_encoder(name), spec.exclude)

    source, targets, report = _read(StoragePath.parse(spec.source)), model.state_dict(), Report()
    stored = _named_as(targets, source.tensors)
    rows_by_head = {
        f"heads.{name}.": ClassRows(task, model.features[name], classes)
        for name, task in model.tasks.items()
        if (classes := source.classes.get(name)) and list(classes) != list(task.classes)
    }
    for name, target in targets.items():
        if not is_wanted(name):
            continue
        found = next((stored[key] for key in _sources_of(name, model) if key in stored), None)
        for head, rows in rows_by_head.items():
            if found is not None and name.startswith(head):
                found = rows.carried(name.removeprefix(head), found, target)
        if found is None:
            report.missing.append(name)
        elif found.shape != target.shape:
            report.misshaped.append(f"{name} is {list(found.shape)}, not {list(target.shape)}")
        else:
            targets[name] = found
            report.loaded.append(name)
    report.unexpected = [name for name in sorted(stored) if _in_encoder(name) not in targets and is_wanted(name)]
    report.classes = {head.rstrip("."): (len(rows.pairs), rows.count) for head, rows in rows_by_head.items()}
    if not report.loaded:
        raise InputError(f"warm_start: nothing in {spec.source} fits this model: {report}")
    wanted, loaded = (_count_in_encoder(names) for names in (filter(is_wanted, targets), report.loaded))
    if 2 * loaded < wanted and _count_in_encoder(stored):
        raise InputError(
            f"warm_start: only {loaded} of the encoder's {wanted} tensors fit {spec.source}, so it seems to hold "
            f"another network. Change encoder, or say what to take with warm_start.modules or exclude: {report}"
        )
    model.load_state_dict(targets)
    return report


def _count_in_encoder(names: Iterable[str]) -> int:
    return sum(name.startswith("encoder.") for name in names)


def _in_encoder(name: str) -> str:
    return re.sub(r"^statistics\.[^.]+\.", "encoder.", name)


def _sources_of(name: str, model: MultiTaskModel) -> list[str]:
    """A task takes its own batch-norm statistics if the source has them, and else those stored with the encoder."""
    first_set = model.norm_set_names[0]
    return [re.sub(r"^encoder\.", f"statistics.{first_set}.", name), _in_encoder(name)]


def _named_as(targets: Tensors, tensors: Tensors) -> Tensors:
    """To return maps, timm wraps a network as `model`, or flattens `stages.0` to `stages_0`."""

    def plain(name: str) -> str:
        return name.replace("encoder.model.", "encoder.", 1).replace("_", ".")

    ours = {plain(name): name for name in targets if name.startswith("encoder.")}
    return {name if name in targets else ours.get(plain(name), name): tensor for name, tensor in tensors.items()}


def _read(place: StoragePath) -> Source:
    try:
        if place.is_file():
            return Source(_as_ours(_read_file(place)), _classes_beside(place))
        if (place / "stages.json").is_file():
            raise InputError(f"warm_start: {place} holds stages; name the folder of one of them")
        checkpoint = (
            Checkpoint.open(place) if (place / MANIFEST).is_file() else Checkpoints(place / "checkpoints").best()
        )
        if checkpoint is None:
            raise InputError(f"warm_start: {place} is not a weights file, a checkpoint or a run that has one")
        return Source(checkpoint.tensors(WEIGHTS), _classes_in(checkpoint.about))
    except Damaged as error:
        raise InputError(f"warm_start: {error}") from None


def _classes_beside(file: StoragePath) -> dict[str, list[str]]:
    """Those in a checkpoint's manifest, or in an export's description."""
    with contextlib.suppress(Damaged, KeyError, ValueError):
        if file.name == WEIGHTS:
            return _classes_in(Checkpoint.open(file.parent).about)
        if file.name.lower().endswith(".safetensors"):
            return _classes_in(description_of(file.read()))
    return {}


def _classes_in(about: Mapping[str, Any]) -> dict[str, list[str]]:
    return {name: stored.get("classes", []) for name, stored in about["tasks"].items()}


def _read_file(place: StoragePath) -> Tensors:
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
    named = {
        name.removeprefix("module."): value for name, value in tensors.items() if "num_batches_tracked" not in name
    }
    if all(is_within(name, _OUR_PARTS) for name in named):
        return named
    return {f"encoder.{name}": value for name, value in named.items()}
