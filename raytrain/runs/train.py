"""`train` and `resume`: everything that the driver does around the loop."""

import os
import time
import uuid

from raytrain.errors import InputError, suggest
from raytrain.folders.run import Result, RunFolder
from raytrain.folders.stages import StagesFolder
from raytrain.formats.names import refusing_undecodable_names
from raytrain.host import quick_imports
from raytrain.recipe.loading import Overrides, Source, load_recipe, load_stages, parse_overrides
from raytrain.recipe.schema import Recipe
from raytrain.signals import Signals
from raytrain.storage import JOB_FOLDER, Location, StoragePath, job_folder
from raytrain.tracking.display import Display


def train(
    recipe: Source | Recipe,
    overrides: Overrides = (),
    *,
    workers: int | str | None = None,
    out: Location | None = None,
    address: str | None = None,
    stage: str | None = None,
    quiet: bool = False,
) -> Result:
    """Train a recipe, given as a path, the name of a shipped one, or a mapping.

    `overrides` are `key=value` strings or a mapping of dotted keys. An `out` that holds this run already is resumed.
    Of a recipe with stages, `stage` runs one alone, and the result is that of the last one run.
    Raises `InputError` for a mistake, `TrainingError` when training fails and `Stopped` after SIGINT or SIGTERM.
    """
    loaded = load_recipe(recipe, with_workers(overrides, workers))
    if stage and stage not in loaded.stages:
        hint = suggest(stage, loaded.stages) if loaded.stages else "it has none"
        raise InputError(f"--stage: the recipe has no stage '{stage}'; {hint}")
    stages = load_stages(recipe, with_workers(overrides, workers))
    folder = output_folder(out, loaded.name)
    with Signals().caught(), quick_imports():
        from raytrain.runs.driver import Driver  # only now, so that a mistyped key is refused before torch loads
        from raytrain.runs.stages import train_stages

    if stages:
        is_named = bool(stage) and any(key.startswith("warm_start") for key in parse_overrides(overrides))
        return train_stages(stages, StagesFolder(folder), stage, is_named, address, Display(quiet))
    return Driver(loaded, RunFolder(folder), address, Display(quiet)).train()


@refusing_undecodable_names()
def resume(
    run: Location,
    overrides: Overrides = (),
    *,
    workers: int | str | None = None,
    address: str | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> Result:
    """Continue a run from its newest whole checkpoint. `overrides` may raise its length or change a cadence.

    `trust_code` lets the run's recipe import classes that none of your own recipes has used.
    """
    if (staged := StagesFolder(StoragePath.parse(run))).exists():
        from raytrain.runs.stages import train_stages

        recipes = staged.recipes(with_workers(overrides, workers), trust_code)
        return train_stages(recipes, staged, None, False, address, Display(quiet))
    keys = RunFolder.existing(os.fspath(run)).recipe_keys()
    if trust_code:
        load_recipe(keys, overrides, trust_code=True)  # which remembers the user's consent
    return train(keys, overrides, workers=workers, out=run, address=address, quiet=quiet)


def with_workers(overrides: Overrides, workers: int | str | None) -> Overrides:
    return parse_overrides(overrides) | ({} if workers is None else {"cluster.workers": workers})


def output_folder(out: Location | None, name: str) -> StoragePath:
    # The suffix keeps runs that start in the same second from resuming each other.
    new = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    folder = StoragePath.parse(out or (f"~/raytrain/{new}" if job_folder() else new))
    if JOB_FOLDER.match(folder.path):
        raise InputError(
            f"--out {out} lies in the job's copy of the working folder, which Ray deletes. "
            "Give an absolute path on a disk that all nodes share, or s3://..."
        )
    return folder
