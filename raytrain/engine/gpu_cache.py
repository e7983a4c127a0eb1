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

_SHARE_OF_MEMORY = 0.2
_BYTES_PER_UPLOAD = 16 << 20


def budget(job: Job, device: torch.device) -> float:
    if device.type != "cuda":
        return 0
    given = job.recipe.gpu.cache_gb
    own_memory = torch.cuda.mem_get_info(device)[0] * (job.recipe.cluster.gpus_per_worker or 1)
    return _SHARE_OF_MEMORY * own_memory if given is None else given * 2**30


def resident_tasks(job: Job, dist: DistributedContext, batches_ahead: Mapping[str, int]) -> list[str]:
    """The smallest first. Every worker holds every row, which pays only if it would read as many anyway."""
    sizes = {name: len(each.train) * each.train.sample_bytes for name, each in job.data.items()}
    (room,), chosen = dist.least(budget(job, dist.device)), []  # mined batches hold pixels on all workers or none
    for name in sorted(sizes.keys() - set(job.reusing_features), key=lambda name: (sizes[name], name)):
        taken = batches_ahead[name] * job.recipe.tasks[name].batch / dist.world_size
        if sizes[name] <= room and taken >= job.data[name].epoch_length:
            room -= sizes[name]
            chosen.append(name)
    return chosen


def uploaded_whole(split: Split, source: Source, device: torch.device) -> Batch:
    """Each file column's pixels, by row."""
    shapes = {name: (len(split), *each.shape) for name, each in split.reader.decoders.items()}
    pixels = {name: torch.empty(shape, dtype=torch.uint8, device=device) for name, shape in shapes.items()}
    size, upload = max(1, _BYTES_PER_UPLOAD // split.sample_bytes), Uploader(device)
    with contextlib.closing(Prefetcher(split, source, range(len(split)), lambda rows: {"row": rows}, size)) as feed:
        for start in range(0, len(split), size):
            block = feed.take(min(size, len(split) - start))
            for name, values in upload({name: block[name] for name in pixels}).items():
                pixels[name][start : start + size] = values
    return pixels
