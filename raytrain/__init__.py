"""Train several vision tasks on one encoder, from a laptop to a Ray cluster."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import InputError, Stopped, TrainingError

if TYPE_CHECKING:
    from raytrain.hypes.command import import_hypes
    from raytrain.inference.evaluate import evaluate, evaluate_last
    from raytrain.inference.export import export
    from raytrain.inference.predict import load, predict
    from raytrain.inference.trackers import box_encoder, embed_detections
    from raytrain.inference.watch import watch
    from raytrain.runs.catalogue import catalogue, schema
    from raytrain.runs.check import check
    from raytrain.runs.from_torch import from_torch
    from raytrain.runs.init import init
    from raytrain.runs.inspect import inspect
    from raytrain.runs.train import resume, train
    from raytrain.scorers.command import score
    from raytrain.sweeps.tune import tune

__all__ = [
    "InputError",
    "Stopped",
    "TrainingError",
    "box_encoder",
    "catalogue",
    "check",
    "embed_detections",
    "evaluate",
    "evaluate_last",
    "export",
    "from_torch",
    "import_hypes",
    "init",
    "inspect",
    "load",
    "predict",
    "resume",
    "schema",
    "score",
    "train",
    "tune",
    "watch",
]

# Imported on first use, so that `--help` and Ray's helper processes never load torch.
_FUNCTIONS = {
    "hypes.command": ("import_hypes",),
    "inference.evaluate": ("evaluate", "evaluate_last"),
    "inference.export": ("export",),
    "inference.predict": ("load", "predict"),
    "inference.trackers": ("box_encoder", "embed_detections"),
    "inference.watch": ("watch",),
    "runs.catalogue": ("catalogue", "schema"),
    "runs.check": ("check",),
    "runs.from_torch": ("from_torch",),
    "runs.init": ("init",),
    "runs.inspect": ("inspect",),
    "runs.train": ("resume", "train"),
    "scorers.command": ("score",),
    "sweeps.tune": ("tune",),
}


def __getattr__(name: str) -> Any:
    for module, functions in _FUNCTIONS.items():
        if name in functions:
            return getattr(importlib.import_module(f"raytrain.{module}"), name)
    raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
