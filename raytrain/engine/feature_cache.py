"""A frozen encoder that sees the same pixels in every epoch need see them only once."""

import contextlib
import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from raytrain.data.augment import Normalizer
from raytrain.data.batch import Uploader
from raytrain.data.prefetcher import Prefetcher
from raytrain.data.reader import Source
from raytrain.devices import inference_batch
from raytrain.distributed.context import DistributedContext
from raytrain.encoders.folding import cast_convolutions, fold_batch_norms
from raytrain.models.multitask import MultiTaskModel
from raytrain.plan.samplers import samples_of
from raytrain.plan.sharding import whole_batches
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.schema import Recipe
from raytrain.splits.task_data import InputData

_MAX_BYTES = 4 << 30


def applies(recipe: Recipe, tasks: Sequence[str], data: InputData, model: MultiTaskModel) -> bool:
    """To an input. Decided by the recipe and the data alone, so that every start of a run decides the same."""
    spec = recipe.tasks[tasks[0]]
    has_fixed_pixels = spec.augment == Augment() and not spec.crop and spec.resolution == 1
    heads_fit = all(model.tasks[name].reads_only_pooled for name in tasks) and len(set(map(model.depth, tasks))) == 1
    if not (heads_fit and has_fixed_pixels and recipe.reuse_features and "encoder" in recipe.freeze):
        return False
    return 4 * math.prod(_shape(data, tasks[0], model)) <= _MAX_BYTES


@torch.no_grad()
def compute(data: InputData, task: str, model: MultiTaskModel, dist: DistributedContext, source: Source) -> Tensor:
    """The batches are the same for any world size, and so are the bits."""
    input, upload = data.input, Uploader(dist.device)
    encoder = copy.deepcopy(model.eval().use_norm_stats([task]).backbone)
    fold_batch_norms(encoder.network, torch.zeros(1, 3, *input.spec.size, device=dist.device))
    cast_convolutions(encoder.network, model.autocast_dtype)
    normalize = Normalizer(encoder.mean, encoder.std, None).to(dist.device)
    features = torch.zeros(_shape(data, task, model), device=dist.device)
    size = inference_batch(math.prod(input.spec.size), dist.device)
    local_rows = whole_batches(len(data.train), size, dist.rank, dist.world_size)
    prefetcher = Prefetcher(data.train, source, local_rows, lambda rows: samples_of(rows[:, None]), size)
    with contextlib.closing(prefetcher):
        for start in local_rows[::size]:
            count = min(size, local_rows.stop - start)
            images = normalize(input.images(upload(prefetcher.take(count))).flatten(0, -4))
            with model.autocast():
                pooled = encoder(images, model.depth(task)).pooled
            features[start : start + count] = pooled.view(count, *features.shape[1:])
    dist.all_reduce([features])
    return features


def _shape(data: InputData, task: str, model: MultiTaskModel) -> tuple[int, int, int]:
    return len(data.train), len(data.input.image_columns), model.features[task].channels[-1]
