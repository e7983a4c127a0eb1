"""A frozen encoder that sees the same pixels in every pass need see them only once."""

import contextlib
import copy
import math

import torch
from torch import Tensor

from raytrain.data.augment import Normalizer
from raytrain.data.batch import Uploader
from raytrain.data.prefetcher import Prefetcher
from raytrain.data.reader import Block, Source
from raytrain.devices import inference_batch
from raytrain.distributed.context import DistributedContext
from raytrain.encoders.base import NO_ENCODER, Encoder
from raytrain.encoders.folding import cast_convolutions, fold_batch_norms
from raytrain.engine.job import Job, TaskData
from raytrain.models.multitask import Model
from raytrain.plan.seeds import Indices
from raytrain.plan.sharding import whole_batches
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import Augment

_MOST_BYTES = 4 << 30


def reuses_features(recipe: Recipe, name: str, data: TaskData, model: Model) -> bool:
    """Decided by the recipe and the data alone, so that every start of a run decides the same."""
    spec = recipe.tasks[name]
    is_fixed = spec.augment == Augment() and not spec.crop and spec.resolution == 1
    if not (data.task.pools and is_fixed and recipe.reuse_features and "encoder" in recipe.freeze):
        return False
    return 4 * len(data.train) * len(data.task.image_columns) * model.features[name].channels[-1] <= _MOST_BYTES


@torch.no_grad()
def compute_features(job: Job, name: str, model: Model, dist: DistributedContext, source: Source) -> Tensor:
    """Rows x image columns x channels. The batches are the same on any number of workers, and so are the bits."""
    task, split = job.tasks[name], job.data[name].train
    normalize, upload, size = (
        Normalizer(model.encoder.mean, model.encoder.std, None).to(dist.device),
        Uploader(dist.device),
        inference_batch(math.prod(task.spec.size), dist.device),
    )
    features = torch.zeros(len(split), len(task.image_columns), model.features[name].channels[-1], device=dist.device)
    rows = whole_batches(len(split), size, dist.rank, dist.world_size)
    encoder = _folded_encoder(model, name)
    has_members = job.data[name].val.members is not None

    def describe(rows: Indices) -> Block:
        return {"row": rows, "members": rows[:, None]} if has_members else {"row": rows}

    with contextlib.closing(Prefetcher(split, source, rows, describe, size)) as feed:
        for start in rows[::size]:
            count = min(size, rows.stop - start)
            images = normalize(task.gathered_input(upload(feed.take(count)))["image"].flatten(0, -4))
            with model.autocast():
                last = encoder(images, len(model.features[name].channels))[-1]
            features[start : start + count] = last.float().mean((2, 3)).view(count, *features.shape[1:])
    dist.all_reduce([features])
    return features


def _folded_encoder(model: Model, task: str) -> Encoder:
    model.begin(task, training=False)
    encoder = copy.deepcopy(model.encoder if model.tasks[task].uses_encoder else NO_ENCODER)
    fold_batch_norms(encoder.network, torch.zeros(1, 3, *model.tasks[task].spec.size, device=model.device))
    cast_convolutions(encoder.network, model.dtype)
    return encoder
