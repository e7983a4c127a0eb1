"""The mistakes in a sweep that can be found before any trial starts."""

import math
from collections.abc import Callable

from raytrain.engine import preflight
from raytrain.engine.job import Job
from raytrain.errors import InputError, suggest
from raytrain.evaluation.metrics import directions, headlines
from raytrain.plan import search
from raytrain.plan.sharding import refuse_unshared
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.schema import TIME_TO_TARGET, Recipe
from raytrain.recipe.sweep import Sweep
from raytrain.runs.preparing import prepare
from raytrain.sweeps.objective import Scorer, scorer_of

_VALIDATIONS_FOR_A_SCHEDULER = 8
_RANGE_ENDS = (1e-3, 1 - 1e-3)  # as quantiles


def refuse_bad_space(sweep: Sweep, recipe: Recipe) -> None:
    """Load the recipe with each option of each key, and with both ends of each range."""
    first = search.random_config(sweep.space, recipe.seed, 0)
    recipes = []
    for key, span in sweep.space.items():
        if key.split(".")[0] in ("cluster", "tracking", "every", "name"):
            raise InputError(f"space: {key} says how trials are run and not what they learn, so it cannot be searched")
        for value in span.options or [search.value_in(span, quantile) for quantile in _RANGE_ENDS]:
            recipes.append(_loaded(recipe, first | {key: value}))
            refuse_unshared(recipes[-1], sweep.workers)
            if sweep.scheduler == "pbt" and not _takes_a_schedule(recipe, first, key, value):
                raise InputError(
                    f"space: pbt cannot change {key} in mid-run. It can change selection and loss weights, "
                    "optimizer.lr and weight_decay, and a mining's base, step and ceil"
                )
    for key in sweep.space:
        reasons = [_why_idle(loaded, key) for loaded in recipes]
        if all(reasons):
            raise InputError(f"space: {key} has no effect, because {reasons[0]}")
    if sweep.scheduler == "pbt" and (stopping_key := recipe.validation.stopping_key):
        raise InputError(f"validation.{stopping_key} would end trials that pbt still needs; remove it")
    if TIME_TO_TARGET in sweep.metric.mean and (recipe.validation.target is None or sweep.scheduler != "none"):
        raise InputError(f"metric: {TIME_TO_TARGET} needs validation.target in the recipe, and no scheduler")


def first_job(sweep: Sweep, recipe: Recipe, say: Callable[[str], None]) -> tuple[Job, Scorer]:
    """Prepare the first trial as a run would be, which checks the data and the model."""
    if recipe.stages:
        raise InputError("a sweep trains one stage: set stages={} and give that stage's keys and a warm_start")
    first = load_recipe(recipe, search.random_config(sweep.space, recipe.seed, 0))
    job, model = prepare(first, say)
    preflight.refuse_unfit(job, model, sweep.workers)
    return job, scorer_of(sweep, directions(job.tasks), headlines(job.tasks))


def scheduled(sweep: Sweep, recipe: Recipe, job: Job) -> Recipe:
    """Schedulers act at validations, so they need several. Under PBT all trials also need one length in steps."""
    keys: dict[str, object] = {"steps": job.steps} if sweep.scheduler == "pbt" else {}
    if sweep.scheduler != "none":
        usual = math.ceil(job.steps / _VALIDATIONS_FOR_A_SCHEDULER)
        keys["every.validate"] = job.recipe.every.validation if recipe.every.validation else usual  # in steps
    return load_recipe(recipe, keys)


def _loaded(recipe: Recipe, config: search.Config) -> Recipe:
    for key in config:
        section, task, *_ = [*key.split("."), ""]
        if section == "tasks" and task and task not in recipe.tasks:
            raise InputError(f"space: {key}: no such task; {suggest(task, recipe.tasks)}")
        if section == "inputs" and task and task not in recipe.inputs:
            raise InputError(f"space: {key}: no such input; {suggest(task, recipe.inputs)}")
    return load_recipe(recipe, config, origin="space")


def _takes_a_schedule(recipe: Recipe, config: search.Config, key: str, value: object) -> bool:
    try:
        load_recipe(recipe, config | {key: {0: value, 1: value}})
    except InputError:
        return False
    return not key.startswith("encoder.")  # its options take anything


def _why_idle(recipe: Recipe, key: str) -> str | None:
    idle = recipe.idle_keys(defaults_too=True)
    return next((why for name, why in idle.items() if f"{key}.".startswith(f"{name}.")), None)
