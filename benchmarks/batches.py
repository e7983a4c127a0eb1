"""Batches delivered per second on Market-1501: Ray Data over the plan, against a DataLoader with 2 workers."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, verdict

BATCH = 128
SECONDS = 12  # many windows, so that what was read ahead before the clock started hardly counts


def images_per_second(next_batch: Callable[[], object]) -> float:
    def batches_in(seconds: float) -> float:
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            next_batch()
            count += 1
        return count / (time.perf_counter() - started)

    next_batch()
    batches_in(SECONDS / 2)
    return BATCH * batches_in(SECONDS)


def data_loader(root: Path, augmented: bool) -> float:
    import torch

    from benchmarks import plain_reid

    torch.multiprocessing.set_start_method("fork", force=True)
    batches = plain_reid.loader(plain_reid.Market(root, plain_reid.AUGMENT if augmented else plain_reid.DECODE), BATCH)
    return images_per_second(lambda: next(batches)[0].max())


def prepared(root: Path, cache_gb: float):
    from raytrain.recipe.loading import load_recipe
    from raytrain.splits.datasets import prepare_data

    recipe = load_recipe("reid", {"tasks.people.data.root": root, "tasks.people.batch": BATCH, "cache_gb": cache_gb})
    return prepare_data(recipe, print)["people"]


def ray_data(root: Path, augmented: bool, cache_gb: float) -> float:
    from raytrain.cluster.ray_log import diverted
    from raytrain.cluster.session import ray_session
    from raytrain.data.augment import Augmenter, Normalizer
    from raytrain.data.batch import Uploader
    from raytrain.devices import CPU
    from raytrain.distributed.context import DistributedContext
    from raytrain.engine.streams import SampleStream
    from raytrain.host import core_count, keep_freed_memory

    keep_freed_memory()
    data = prepared(root, cache_gb)
    data.train.scan(data.train.capacity)
    with open(os.devnull, "w") as log, diverted(log), ray_session(None, core_count(), log):
        from raytrain.data.ray_source import RaySource

        stream, upload = (
            SampleStream("people", data.input_data, 0, DistributedContext(CPU), RaySource(), 0, 10**9),
            Uploader(CPU),
        )
        augment = (
            Augmenter(data.task.spec, {}, Normalizer([0.5] * 3, [0.25] * 3, None), CPU)
            if augmented
            else lambda batch: batch
        )
        with contextlib.closing(stream.prefetcher):
            # As for the DataLoader, `max` makes the consumer touch every pixel.
            return images_per_second(lambda: augment(upload(stream.take(BATCH)))["image"].max())


def main(root: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RAYTRAIN_CACHE"] = cache
        split = prepared(root, 20).train
        started = time.perf_counter()
        split.scan(len(split))
        print(f"The cache of {len(split):,} images was built in {time.perf_counter() - started:.1f} s")
        contestants = {
            "DataLoader, uint8": partial(data_loader, root, False),
            "raytrain, uint8": partial(ray_data, root, False, 20),
            "raytrain, uint8, cache off": partial(ray_data, root, False, 0),
            "DataLoader, augmented float32": partial(data_loader, root, True),
            "raytrain, augmented float32": partial(ray_data, root, True, 20),
        }
        plain, cached, uncached, plain_augmented, augmented = compare(contestants, "images/s").values()
    verdict("Batches delivered", cached / plain, 10)
    verdict("With the cache off", uncached / plain)
    verdict("Augmented and normalised on the CPU", augmented / plain_augmented)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
