"""MultiNet on KITTI frames: one encoder pass against three models, and what targets, merging and balancing cost."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, verdict

BALANCERS = ("equal", "uncertainty", "dwa", "gradnorm", "pcgrad", "cagrad", "famo")


def median_ms(work: Callable[[], object], times: int = 9) -> float:
    seconds = []
    for _ in range(2 + times):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[2:])


def inference(run: Path, apart: bool) -> float:
    """Both sides are raytrain's predictors, with the same encoder, precision and tuning, on one frame at a time."""
    import numpy as np

    import raytrain
    from raytrain.host import keep_freed_memory

    keep_freed_memory()
    models = (
        [raytrain.load(run, tasks=[name]) for name in ("road", "cars", "street")] if apart else [raytrain.load(run)]
    )
    (canvas,) = models[0].canvases
    frames = {canvas: np.random.default_rng(0).integers(0, 256, (1, *canvas.size, 3), np.uint8)}
    return median_ms(lambda: [model.outputs(frames) for model in models], 60)


def ready_trainer(recipe):
    from raytrain.data.prefetcher import read_here
    from raytrain.devices import CPU
    from raytrain.distributed.context import DistributedContext
    from raytrain.engine.trainer import Trainer
    from raytrain.host import keep_freed_memory
    from raytrain.runs.preparing import prepare
    from raytrain.splits import datasets

    keep_freed_memory()
    job, _ = prepare(recipe, lambda _: None)
    datasets.fill_caches(job.data)
    return Trainer(job, DistributedContext(CPU), read_here, None)


def trainer_of(data: Path, overrides: dict):
    from raytrain.recipe.loading import load_recipe

    return ready_trainer(load_recipe("multinet3_small", keys(data) | {"steps": 20} | overrides))


def keys(data: Path) -> dict:
    roots = {"road": "kitti_road", "cars": "kitti_object", "street": "kitti_road"}
    return {f"tasks.{name}.data.root": str(data / root) for name, root in roots.items()} | {"encoder.pretrained": False}


def step_ms(data: Path, method: str) -> float:
    return median_ms(partial(trainer_of(data, {"balance": method}).step, 0), 7)


def detection_share(data: Path, head: str) -> None:
    """With untrained weights, where nearly every cell is a candidate: the slowest case for merging."""
    import torch

    from raytrain.data.batch import Uploader
    from raytrain.tasks.detection import anchor_free, fastbox

    alone = {"tasks.road": None, "tasks.street": None, "inputs.camera.batch": 4}
    trainer = trainer_of(data, {"tasks.cars.head": head} | alone)
    task, step = trainer.job.tasks["cars"], median_ms(partial(trainer.step, 0))
    batch = trainer.step.transforms["camera"](Uploader(trainer.dist.device)(trainer.streams["camera"].take(4)), 0)
    with torch.no_grad():
        outputs = trainer.model(batch, ["cars"])["cars"]
    build = anchor_free.targets if head == "pyramid" else partial(fastbox.targets, task.spec.fastbox)
    targets = median_ms(lambda: build(outputs["cells"][0], task.augmented(batch)))
    whole = batch | {
        "frame": torch.tensor([task.spec.size] * task.spec.batch),
        "true_boxes": None,
        "difficulties": None,
        "areas": None,
    }
    merging = median_ms(lambda: task.tally(outputs, whole))
    share = (targets + merging) / step
    print(
        f"{head}: a detection step takes {step:.0f} ms, its targets {targets:.1f} and merging its boxes {merging:.1f}: "
        f"{share:.1%} (target under 5%: {'met' if share < 0.05 else 'MISSED'})"
    )


def main(data: Path) -> None:
    import tempfile

    import raytrain

    with tempfile.TemporaryDirectory() as run:
        raytrain.train(
            "multinet3_small", keys(data) | {"steps": 1, "tracking.mlflow": False}, workers=0, out=run, quiet=True
        )
        contestants = {"three models": partial(inference, run, True), "one model": partial(inference, run, False)}
        apart, together = compare(contestants, "ms per frame").values()
    verdict("One pass for all heads", apart / together, 2)
    for head in ("pyramid", "fastbox"):
        detection_share(data, head)
    compare({method: partial(step_ms, data, method) for method in BALANCERS}, "ms per step", rounds=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
