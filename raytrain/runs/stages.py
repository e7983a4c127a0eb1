"""Trains a recipe's stages in order. Each is a run of its own, which starts from the best weights of the one before."""

import dataclasses
from collections.abc import Mapping

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.folders.lock import locked
from raytrain.folders.run import Result, RunFolder, refuse_foreign_files
from raytrain.folders.stages import StagesFolder
from raytrain.recipe.changes import continuing, differences, fixed_keys
from raytrain.recipe.fields import flatten
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.schema import Recipe, WarmStart
from raytrain.runs.defaults import with_defaults
from raytrain.runs.driver import Driver
from raytrain.splits import datasets
from raytrain.tracking.display import Display


def train_stages(
    recipes: Mapping[str, Recipe],
    folder: StagesFolder,
    only: str | None,
    is_named: bool,
    address: str | None,
    display: Display,
) -> Result:
    """With `is_named`, the stage `only` starts from its own warm start."""
    names, whole = list(recipes), RunFolder(folder.root)
    ours = (whole.identity_file, whole.result_file, folder.root / "sweep.json")
    refuse_foreign_files(folder.root, folder.file, ours, "staged run")
    stored = folder.stored() if folder.exists() and folder.run(folder.current()).has_progress() else {}
    recipes = {name: continuing(recipe, flatten(stored.get(name, {}))) for name, recipe in recipes.items()}
    begun = [name for name in names if folder.run(name).has_progress()]
    settled = names[: names.index(begun[-1])] if begun else []
    _refuse_changes(folder, recipes, [name for name in settled if name in begun])
    wanted = [only] if only else names[len(settled) :]
    if only in settled:
        raise InputError(f"a later stage than '{only}' has begun in {folder.root}; choose another --out")
    starts = {name: recipes[name] if is_named else _after_earlier(folder, recipes, name, wanted) for name in wanted}
    known: dict[str, Dataset] = {}
    for name in wanted[1:]:  # so that a later stage's mistake does not wait for the earlier ones
        datasets.prepare_data(
            with_defaults(starts[name], datasets.read_all(starts[name], known)), lambda _: None, known
        )
    with locked(folder.root):
        folder.store({**recipes, **starts})
        whole.result_file.remove()
        for name, recipe in starts.items():
            display.say(f"\nStage {name} ({names.index(name) + 1} of {len(names)})")
            result = Driver(recipe, folder.run(name), address, display, known).train()
        best = result.best_weights and f"{name}/{result.best_weights}"
        result = dataclasses.replace(result, folder=str(whole), weights=f"{name}/{result.weights}", best_weights=best)
        if name == names[-1]:
            whole.write_result(result)
    return result


def _after_earlier(folder: StagesFolder, recipes: Mapping[str, Recipe], name: str, wanted: list[str]) -> Recipe:
    index = list(recipes).index(name)
    recipe = recipes[name]
    if index == 0 or (name == wanted[0] and folder.run(name).checkpoints.steps()):
        return recipe
    earlier = list(recipes)[index - 1]
    if earlier not in wanted and not folder.run(earlier).result_file.is_file():
        raise InputError(
            f"stage '{name}' starts from stage '{earlier}', which has not finished in {folder.root}. "
            "Train that first, or name weights with warm_start=RUN"
        )
    return recipe.model_copy(update={"warm_start": WarmStart(source=folder.run(earlier).root.uri)})


def _refuse_changes(folder: StagesFolder, recipes: Mapping[str, Recipe], settled: list[str]) -> None:
    """A later stage has been built on these."""
    stored = folder.stored() if folder.exists() else {}
    if stored and list(stored) != list(recipes)[: len(stored)] and folder.run(folder.current()).has_progress():
        raise InputError(f"{folder.root} holds the stages {some(list(stored), 20)}; choose another --out")
    for name in settled:
        pair = (load_recipe(stored[name]), recipes[name])
        before, after = (fixed_keys(recipe) | {"steps": recipe.steps, "epochs": recipe.epochs} for recipe in pair)
        if changes := differences(before, after):
            raise InputError(f"a later stage has begun from '{name}', whose {some(changes)}; choose another --out")
