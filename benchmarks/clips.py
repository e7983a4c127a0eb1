"""Clips delivered against a DataLoader that decodes with PyAV, and a frozen encoder's stored features against none."""

import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, verdict

SIZE, CLIP, STRIDE, BATCH, PASSES = (120, 160), 8, 4, 12, 3
FROZEN_PASSES = 40


def listed(root: Path, split: str) -> list[str]:
    return [line.split()[0] for line in (root / f"ucfTrainTestlist/{split}list01.txt").read_text().splitlines()]


def plain_clips(root: Path) -> float:
    """It seeks to the key frame before a clip, and converts only the frames that it keeps."""
    import av
    import torch

    class Videos(list):
        def __getitem__(self, index: int) -> torch.Tensor:
            with av.open(super().__getitem__(index)) as container:
                stream, frames = container.streams.video[0], []
                start = random.randint(0, max(0, stream.frames - (CLIP - 1) * STRIDE - 1))
                ticks = round(1 / (stream.average_rate * stream.time_base))
                container.seek(start * ticks, stream=stream)
                for number, frame in enumerate(each for each in container.decode(stream) if each.pts >= start * ticks):
                    if number % STRIDE == 0:
                        frames.append(frame.to_ndarray(width=SIZE[1], height=SIZE[0], format="rgb24"))
                    if len(frames) == CLIP:
                        break
            return torch.from_numpy(np.stack(frames + frames[-1:] * (CLIP - len(frames))))

    torch.multiprocessing.set_start_method("fork", force=True)
    started, videos = time.perf_counter(), Videos(root / "UCF-101" / name for name in listed(root, "train"))
    loader = torch.utils.data.DataLoader(videos, BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    delivered = sum(len(batch) for _ in range(PASSES) for batch in loader if batch.max() >= 0)
    return delivered / (time.perf_counter() - started)


def our_clips(root: Path) -> float:
    """From reading the lists and an empty cache to the last clip."""
    import av  # noqa: F401  Imports are left out on both sides.
    import torch

    import raytrain.tasks.video.task  # noqa: F401
    from raytrain.data.prefetcher import read_here
    from raytrain.distributed.context import DistributedContext
    from raytrain.engine.streams import SampleStream
    from raytrain.recipe.loading import load_recipe
    from raytrain.splits import datasets

    task = {"type": "video", "data": {"format": "ucf101", "root": root}, "size": SIZE, "clip": CLIP, "stride": STRIDE}
    recipe = load_recipe({"steps": 1, "tasks": {"a": task | {"batch": BATCH}}})
    with tempfile.TemporaryDirectory() as os.environ["RAYTRAIN_CACHE"]:
        started = time.perf_counter()
        data = datasets.prepare_data(recipe, print)["a"]
        data.train.scan(len(data.train))
        steps = PASSES * data.epoch_length // BATCH
        stream = SampleStream("a", data.input_data, 0, DistributedContext(torch.device("cpu")), read_here, 0, steps)
        delivered = sum(len(clips) for clips in (stream.take(BATCH)["image"] for _ in range(steps)) if clips.max() >= 0)
        return delivered / (time.perf_counter() - started)


def frozen_run(root: Path, reuses: bool) -> float:
    """A whole run, with its decoding, validation and checkpoint."""
    import timm  # noqa: F401

    import raytrain.runs.driver

    keys = {"tasks.actions.data.root": root, "epochs": FROZEN_PASSES, "every.validate": f"{FROZEN_PASSES} passes"}
    keys |= {"reuse_features": reuses, "encoder.pretrained": False, "tracking.mlflow": False}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYTRAIN_CACHE"], started = f"{folder}/cache", time.perf_counter()
        raytrain.train("video_small", keys, workers=0, out=f"{folder}/run", quiet=True)
        return time.perf_counter() - started


def main(root: Path) -> None:
    plain, ours = compare(
        {"DataLoader with PyAV": partial(plain_clips, root), "raytrain": partial(our_clips, root)}, "clips/s"
    ).values()
    verdict(f"Clips over {PASSES} passes", ours / plain, 2)
    contestants = {name: partial(frozen_run, root, name == "stored") for name in ("recomputed", "stored")}
    again, stored = compare(contestants, "seconds", rounds=1).values()
    verdict(f"A frozen encoder over {FROZEN_PASSES} passes", again / stored, 5)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
