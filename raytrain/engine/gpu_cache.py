"""Training pixels that fit on a GPU stay there, and a step then uploads only row numbers and targets."""

import contextlib
from collections.abc import Mapping

import torch

from raytrain.data.batch import Batch, Uploader
from raytrain.data.prefetcher import Prefetcher
from raytrain.data.reader import Source
from raytrain.data.split import Split
from raytrain.distributed.context import DistributedContext
from raytrain.engine.job import Job
from raytrain.plan.samplers import samples_of

_SHARE_OF_MEMORY = 0.2
_BYTES_PER_UPLOAD = 16 << 20


def budget(job: Job, device: torch.device) -> float:
    if device.type != "cuda":
        return 0
    cache_gb = job.recipe.gpu.cache_gb
    free_memory = torch.cuda.mem_get_info(device)[0] * (job.recipe.cluster.gpus_per_worker or 1)
    return _SHARE_OF_MEMORY * free_memory if cache_gb is None else cache_gb * 2**30


def inputs_that_fit(job: Job, dist: DistributedContext, batches_ahead: Mapping[str, int]) -> list[str]:
    """The smallest first. Every rank holds every row, which pays only if it would read as many anyway."""
    inputs = job.inputs
    splits = {name: data.train for name, data in inputs.items() if name not in job.caching_features}
    (room,) = dist.min(budget(job, dist.device))  # mined batches hold pixels on all ranks or on none
    chosen = []
    for size, name in sorted((len(split) * split.sample_bytes, name) for name, split in splits.items()):
        samples_ahead = batches_ahead[name] * inputs[name].input.spec.batch / dist.world_size
        if size <= room and samples_ahead >= inputs[name].epoch_length:
            room -= size
            chosen.append(name)
    return chosen


def upload_split(split: Split, source: Source, device: torch.device) -> Batch:
    """Each file column's values, by row."""
    columns = {
        name: torch.from_numpy(field.zeros(0)).new_empty((len(split), *field.shape), device=device)
        for name, field in split.reader.fields.items()
    }
    size, upload = max(1, _BYTES_PER_UPLOAD // split.sample_bytes), Uploader(device)
    with contextlib.closing(Prefetcher(split, source, range(len(split)), samples_of, size)) as prefetcher:
        for start in range(0, len(split), size):
            block = prefetcher.take(min(size, len(split) - start))
            for name, values in upload({name: block[name] for name in columns}).items():
                columns[name][start : start + size] = values
    return columns
