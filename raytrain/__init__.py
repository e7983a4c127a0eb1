"""Train several vision tasks on one encoder, from a laptop to a Ray cluster."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import InputError, Stopped, TrainingError

if TYPE_CHECKING:
    from raytrain.api.checking import check
    from raytrain.api.converting import from_torch
    from raytrain.api.evaluating import evaluate, evaluate_last
    from raytrain.api.exporting import export
    from raytrain.api.importing import import_hypes
    from raytrain.api.inspecting import inspect
    from raytrain.api.listing import catalogue, schema
    from raytrain.api.predicting import load, predict
    from raytrain.api.scoring import score
    from raytrain.api.starting import init
    from raytrain.api.trackers import box_encoder, embed_detections
    from raytrain.api.training import resume, train
    from raytrain.api.tuning import tune
    from raytrain.api.watching import watch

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
    "checking": ("check",),
    "converting": ("from_torch",),
    "evaluating": ("evaluate", "evaluate_last"),
    "exporting": ("export",),
    "importing": ("import_hypes",),
    "inspecting": ("inspect",),
    "listing": ("catalogue", "schema"),
    "predicting": ("load", "predict"),
    "scoring": ("score",),
    "starting": ("init",),
    "trackers": ("box_encoder", "embed_detections"),
    "training": ("resume", "train"),
    "tuning": ("tune",),
    "watching": ("watch",),
}


def __getattr__(name: str) -> Any:
    for module in (module for module, functions in _FUNCTIONS.items() if name in functions):
        return getattr(importlib.import_module(f"raytrain.api.{module}"), name)
    raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
