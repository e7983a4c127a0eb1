"""A step that mines 8 candidates per sample, on the DeepSORT network and Market-1501, against plain PyTorch.

Both score 64 identities x 4 images without gradients in evaluation mode, and train on the hardest 8 identities.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, verdict

BATCH, RATIO, WARM_UP, STEPS = 32, 8, 2, 6


def steps_per_minute(step: Callable[[int], object]) -> float:
    for index in range(WARM_UP + STEPS):
        if index == WARM_UP:
            started = time.perf_counter()
        step(index)
    return 60 * STEPS / (time.perf_counter() - started)


def plain(root: Path) -> float:
    import torch

    from benchmarks import plain_reid
    from raytrain.encoders.deepsort import DeepSort

    class Backbone(DeepSort):
        def forward(self, images):
            return super().forward(images)[-1].flatten(1)

    torch.multiprocessing.set_start_method("fork", force=True)
    data = plain_reid.Market(root, plain_reid.AUGMENT)
    network = plain_reid.Network(Backbone(plain_reid.SIZE), 128, max(data.labels) + 1)
    optimizer, batches = torch.optim.AdamW(network.parameters(), 3e-3), plain_reid.loader(data, RATIO * BATCH)

    def step(_: int) -> None:
        images, labels = next(batches)
        network.eval()
        with torch.no_grad():
            losses = network.losses(torch.cat([network(chunk) for chunk in images.split(BATCH)]), labels)
        hardest = (4 * losses.view(-1, 4).mean(1).topk(BATCH // 4).indices[:, None] + torch.arange(4)).flatten()
        network.train()
        optimizer.zero_grad()
        network.losses(network(images[hardest]), labels[hardest]).mean().backward()
        optimizer.step()

    return steps_per_minute(step)


def ours(root: Path, precision: str) -> float:
    from raytrain.data.prefetcher import read_here
    from raytrain.devices import CPU, tuned
    from raytrain.distributed.context import DistributedContext
    from raytrain.engine.trainer import Trainer
    from raytrain.recipe.loading import load_recipe
    from raytrain.runs.preparing import prepare

    mining = {"schedule": "step", "base": RATIO, "step": 1, "ceil": RATIO}
    task = {"type": "embedding", "data": {"format": "market1501", "root": root}, "batch": BATCH, "mining": mining}
    task |= {"per_identity": 4, "pooling": "average"}
    recipe = load_recipe({"steps": 600, "encoder": "deepsort", "precision": precision, "tasks": {"people": task}})
    job, _ = prepare(recipe, print)
    with tuned(CPU), contextlib.closing(Trainer(job, DistributedContext(CPU), read_here, None)) as trainer:
        return steps_per_minute(trainer.step)


def main(root: Path) -> None:
    contestants = {
        "plain PyTorch, float32": partial(plain, root),
        "raytrain, float32": partial(ours, root, "float32"),
        "raytrain, defaults": partial(ours, root, "auto"),
    }
    baseline, float32, defaults = compare(contestants, "steps/minute").values()
    verdict("Both in float32", float32 / baseline, 2)
    verdict("With our defaults", defaults / baseline, 2)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
