"""A model in MLflow's `python_function` form. It carries its weights as safetensors and its code as source files."""

import importlib.metadata
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import raytrain
from raytrain.recipe import trust
from raytrain.serving.exporting import describe
from raytrain.serving.network import ExportedModel
from raytrain.serving.trained import Trained
from raytrain.storage import StoragePath

_NEEDED = (
    *("mlflow", "numpy", "opencv-python-headless", "pillow", "pyarrow", "pydantic", "pyyaml", "safetensors"),
    *("scipy", "timm", "torch", "torchvision"),
)


def save(trained: Trained, network: ExportedModel, folder: Path, about: Any) -> None:
    """`about` is the `mlflow.models.Model` to complete."""
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import Schema, TensorSpec

    def schema(tensors: dict[str, torch.Tensor]) -> Schema:
        return Schema(
            [TensorSpec(tensor.numpy().dtype, (-1, *tensor.shape[1:]), name) for name, tensor in tensors.items()]
        )

    metadata, examples = describe(trained, network), network.examples(1)
    inputs = dict(zip(network.inputs, examples, strict=True))
    # MLflow warns of the missing input example, which would be megabytes of pixels as JSON.
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings(action="ignore"):
        weights = Path(temporary, "model.safetensors")
        weights.write_bytes(trained.as_safetensors(metadata))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=__name__,
            data_path=str(weights),
            code_paths=_code(trained),
            mlflow_model=about,
            signature=ModelSignature(schema(inputs), schema(network(*examples))),
            pip_requirements=[f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in _NEEDED],
            metadata={key: json.loads(metadata[key]) for key in ("classes", "fit", "step")},
        )


def _code(trained: Trained) -> list[str]:
    """This package, and the modules of the user's own that the recipe names."""
    packages = {name.partition(":")[0].partition(".")[0] for name in trust.class_names(trained.recipe.as_dict())}
    modules = {raytrain, *(sys.modules[package] for package in packages & sys.modules.keys())}
    paths = (next(iter(getattr(module, "__path__", [getattr(module, "__file__", None)]))) for module in modules)
    return sorted(filter(None, paths))  # a notebook has no file


class _Served:
    def __init__(self, network: ExportedModel) -> None:
        self.network = network

    def predict(self, given: np.ndarray | dict[str, np.ndarray], params: object = None) -> dict[str, np.ndarray]:
        images = [given[name] if isinstance(given, dict) else given for name in self.network.inputs]
        return {name: tensor.numpy() for name, tensor in self.network(*map(torch.tensor, images)).items()}


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this, in the model's own copy of this file: whoever loads a pyfunc model runs its code."""
    return _Served(ExportedModel(Trained.of_file(StoragePath.parse(path), trust_code=True)))
