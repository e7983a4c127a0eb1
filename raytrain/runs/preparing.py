"""From a recipe as it was written to a job that workers can train."""

from raytrain.checkpoint.store import Checkpoint
from raytrain.data.samples import Dataset
from raytrain.engine.job import Job
from raytrain.engine.preflight import prepare_job
from raytrain.models.multitask import MultiTaskModel
from raytrain.recipe.schema import Recipe
from raytrain.runs.defaults import with_defaults
from raytrain.splits.datasets import Say, prepare_data, read_all


def prepare(
    recipe: Recipe,
    say: Say,
    known: dict[str, Dataset] | None = None,
    checkpoint: Checkpoint | None = None,
    has_weights: bool = False,
) -> tuple[Job, MultiTaskModel]:
    """`known` remembers the datasets that were read. With a `checkpoint` or `has_weights`, no weights are loaded."""
    known = {} if known is None else known
    recipe = with_defaults(recipe, read_all(recipe, known), say)
    data = prepare_data(recipe, say, known, checkpoint)
    return prepare_job(recipe, data, say, resuming=has_weights or checkpoint is not None)
