"""Train several vision tasks on one encoder, from a laptop to a Ray cluster."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import InputError, Stopped, TrainingError

if TYPE_CHECKING:
    from raytrain.api.checking import check
    from raytrain.api.inspecting import inspect
    from raytrain.api.training import resume, train
    from raytrain.api.tuning import tune

__all__ = ["InputError", "Stopped", "TrainingError", "check", "inspect", "resume", "train", "tune"]

# Imported on first use, so that `--help` and Ray's helper processes never load torch.
_MODULES = {"check": "checking", "inspect": "inspecting", "resume": "training", "train": "training", "tune": "tuning"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raytrain.api.{_MODULES[name]}"), name)
