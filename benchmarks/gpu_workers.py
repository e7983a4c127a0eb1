"""The host's time per replayed step on two workers against one, without Ray: python -m benchmarks.gpu_workers

The model is so small that the device waits for the host. With one GPU the workers share it and use gloo, whose
all-reduce goes through the host; the target is for NCCL, on two.
"""

import contextlib
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import distributed

from raytrain.data.prefetcher import read_here
from raytrain.distributed.context import DistributedContext
from raytrain.engine.trainer import Trainer
from raytrain.recipe.loading import load_recipe
from raytrain.runs.preparing import prepare

MAX_RATIO, WARM_UP, STEPS = 1.5, 40, 400
RECIPE = {
    "steps": WARM_UP + STEPS + 1,
    "encoder": {"model": "resnet10t", "options": {"channels": [8, 8, 16, 16], "stem_width": 8}},
    "tasks": {"a": {"type": "embedding", "data": {"format": "shapes", "label": "identity"}, "size": 32, "batch": 32}},
    "every": {"log": 10**6, "validate": 10**6},
}


def milliseconds(rank: int, workers: int, meeting: str, gpus: int) -> float:
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= workers else "gloo"
    distributed.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=workers)
    dist, recipe = (
        DistributedContext(device, rank, workers, None, distributed.new_group(backend="gloo")),
        load_recipe(RECIPE),
    )
    job, _ = prepare(recipe, print)
    with contextlib.closing(Trainer(job, dist, read_here, None)) as trainer:
        trainer.run(WARM_UP)
        started = time.perf_counter()
        trainer.run(WARM_UP + STEPS)
        return 1000 * (time.perf_counter() - started) / STEPS


def timed(workers: int, gpus: int) -> float:
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(workers, spawning) as pool:
        ranks = [pool.submit(milliseconds, rank, workers, f"{folder}/meeting", gpus) for rank in range(workers)]
        return max(rank.result() for rank in ranks)


if __name__ == "__main__":
    if not (count := torch.cuda.device_count()):
        sys.exit("This benchmark needs a CUDA device.")
    one, two = timed(1, count), timed(2, count)
    print(f"{torch.cuda.get_device_name()} x {min(2, count)}: {one:.2f} ms on one worker, {two:.2f} on two")
    print(f"{two / one:.2f}x; the target is at most {MAX_RATIO}x")
