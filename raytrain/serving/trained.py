"""A trained model as it is stored: weights, the recipe that shaped them, and what its tasks learned from the data."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch

from raytrain.checkpoint.stateful import StateMismatch
from raytrain.checkpoint.store import EXPORT_KEY, WEIGHTS, Checkpoint, Tensors, description_of
from raytrain.errors import InputError, refuse_newer, some, suggest
from raytrain.models.multitask import MultiTaskModel
from raytrain.recipe import yaml_text
from raytrain.recipe.fields import flatten
from raytrain.recipe.loading import Overrides, StoredKeys, load_recipe, parse_overrides
from raytrain.recipe.schema import Recipe
from raytrain.storage import StoragePath
from raytrain.tasks.base import Task
from raytrain.tasks.building import build_tasks

FORMAT = 2


@dataclass(frozen=True)
class Trained:
    origin: str
    recipe: Recipe
    tasks: dict[str, Task]
    """The ones that were asked for."""
    weights: Tensors
    step: int
    metrics: dict[str, float]
    """Of the last validation up to that step."""
    stored_tasks: Mapping[str, Mapping[str, Any]]
    """What is stored of each task, with its memory of the split."""
    overridden: Collection[str]
    """The tasks whose keys are not the stored ones, so that their data may be other than what was trained on."""

    @classmethod
    def of_checkpoint(
        cls, checkpoint: Checkpoint, overrides: Overrides = (), tasks: Collection[str] = (), trust_code: bool = False
    ) -> "Trained":
        about = checkpoint.about | {"step": checkpoint.state.step, "metrics": checkpoint.state.metrics}
        return cls._opened(str(checkpoint.folder), about, checkpoint.tensors(WEIGHTS), overrides, tasks, trust_code)

    @classmethod
    def of_file(
        cls, file: StoragePath, overrides: Overrides = (), tasks: Collection[str] = (), trust_code: bool = False
    ) -> "Trained":
        content = file.read()
        try:
            weights = safetensors.torch.load(content)
            about = description_of(content)
        except safetensors.SafetensorError as error:
            raise InputError(
                f"{file} is not a safetensors file ({error}). Give a run, a checkpoint or a safetensors export; "
                "a pickle (.pt, .pth, .pkl) is never loaded, since it can run code"
            ) from None
        except (KeyError, ValueError):
            raise InputError(f"{file} holds weights, but no recipe. Give its run or its checkpoint's folder") from None
        if isinstance(about, dict) and isinstance(about.get("format"), int):
            refuse_newer(about["format"], FORMAT, file)
        if not (isinstance(about, dict) and about.keys() >= {"format", "recipe", "tasks", "step", "metrics"}):
            raise InputError(f"{file} is damaged: its description is not whole. Export the model again")
        return cls._opened(str(file), about, weights, overrides, tasks, trust_code)

    @classmethod
    def _opened(
        cls,
        origin: str,
        about: Mapping[str, Any],
        weights: Tensors,
        overrides: Overrides,
        names: Collection[str],
        trust_code: bool,
    ) -> "Trained":
        stored, changes = StoredKeys(about["recipe"], origin), parse_overrides(overrides)
        # `tasks.x=null` only leaves a head out. The recipe keeps the task, since the tensors' names depend on it.
        removed = {name for name in stored["tasks"] if (f"tasks.{name}", None) in changes.items()}
        changes = {key: value for key, value in changes.items() if key not in {f"tasks.{name}" for name in removed}}
        recipe = load_recipe(stored, changes, trust_code=trust_code)
        for name in {*names, *(recipe.tasks if overrides else ())} - about["tasks"].keys():
            if name in names or name not in stored["tasks"]:
                raise InputError(f"{origin} has no task '{name}'; {suggest(name, about['tasks'])}")
        wanted = set(names or about["tasks"]) - removed
        tasks = {name: task for name, task in build_tasks(recipe).items() if name in wanted}
        if not tasks:
            raise InputError(f"the overrides leave no task of {origin}; keep one of {some(list(about['tasks']))}")
        for name, task in tasks.items():
            task.load_state_dict(about["tasks"][name])
            scope = f"val/{name}/"
            of_task = {key: value for key, value in about["metrics"].items() if key.startswith(scope)}
            task.stored_metrics = {key.removeprefix(scope): value for key, value in of_task.items()}
        overridden = {name for name in tasks for key in flatten(changes) if f"{key}.".startswith(f"tasks.{name}.")}
        return cls(origin, recipe, tasks, weights, about["step"], about["metrics"], about["tasks"], overridden)

    def model(self, tasks: Collection[str] = ()) -> MultiTaskModel:
        """With these heads, or all."""
        with torch.random.fork_rng([]):
            model = MultiTaskModel(self.recipe, {name: self.tasks[name] for name in tasks or self.tasks})
        self.load_into(model)
        return model

    def load_into(self, model: MultiTaskModel) -> None:
        try:
            model.load_state_dict(self.weights)
        except StateMismatch as error:
            raise InputError(
                f"{self.origin} holds the weights of another recipe: they lack, or have in another shape, "
                f"{some(error.names)}"
            ) from None

    def as_safetensors(self, description: Mapping[str, str]) -> bytes:
        """A file that `of_file` reads. It names no folder of the machine that made it."""
        keys: dict[str, Any] = self.recipe.as_dict() | {"warm_start": None, "python_path": []}
        for task in keys["tasks"].values():
            for data in task["data"] if isinstance(task["data"], list) else [task["data"]]:
                data |= {key: "/" for key in ("root",) if key in data}
        about = {"format": FORMAT, "recipe": yaml_text.dump(keys), "step": self.step, "metrics": self.metrics}
        about["tasks"] = {
            name: task.state_dict() | {"split": self.stored_tasks[name].get("split", {})}
            for name, task in self.tasks.items()
        }
        unused = tuple(f"heads.{name}." for name in self.recipe.tasks if name not in self.tasks)
        kept = {name: tensor for name, tensor in self.weights.items() if not name.startswith(unused)}
        return safetensors.torch.save(kept, {**description, EXPORT_KEY: json.dumps(about)})
