"""Whole runs of `reid_strong` and `reid` against a plain script, each from its first import to its scores."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import isolated, verdict

RANK1, MAP, PLAIN_STEPS = 0.58, 0.36, 600


def plain(root: Path) -> tuple[float, float, float]:
    """Float32, 128x64, 16 x 4, softmax and triplet, AdamW with one cycle to 3e-3."""
    started = time.perf_counter()
    import timm
    import torch
    from torchvision import transforms

    from benchmarks import plain_reid
    from raytrain.tasks.embedding.ranking import Entries, ranking_scores  # the same scorer on both sides

    torch.multiprocessing.set_start_method("fork", force=True)
    data = plain_reid.Market(root, plain_reid.AUGMENT)
    network = plain_reid.Network(timm.create_model("resnet18.a1_in1k", True, num_classes=0), 512, max(data.labels) + 1)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, PLAIN_STEPS)
    for _, (images, labels) in zip(range(PLAIN_STEPS), plain_reid.loader(data, 64), strict=False):
        optimizer.zero_grad()
        network.losses(network(images), labels).mean().backward()
        optimizer.step()
        schedule.step()

    def entries(folder: str) -> Entries:
        paths = [path for path in sorted((root / folder).glob("*.jpg")) if not path.name.startswith("-1")]
        data.paths, data.labels = paths, [int(path.name[:4]) for path in paths]
        loader = torch.utils.data.DataLoader(data, 64, sampler=range(len(paths)), num_workers=2)
        features = torch.cat([network(images) for images, _ in loader])
        return Entries(features, torch.tensor(data.labels), torch.tensor([int(path.name[6]) for path in paths]))

    data.transform = transforms.Compose([transforms.Resize(plain_reid.SIZE), *plain_reid.AUGMENT.transforms[-2:]])
    network.eval()
    with torch.no_grad():
        scores = ranking_scores(entries("query"), entries("bounding_box_test"))
    return time.perf_counter() - started, scores["rank1"], scores["map"]


def ours(recipe: str, steps: int, root: Path) -> tuple[float, float, float]:
    """With the defaults, Ray and MLflow included, and an empty cache."""
    import os

    started = time.perf_counter()
    import raytrain

    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYTRAIN_CACHE"] = f"{folder}/cache"
        metrics = raytrain.train(
            recipe, {"tasks.people.data.root": root, "steps": steps}, out=f"{folder}/run", quiet=True
        ).metrics
    return time.perf_counter() - started, metrics["val/people/rank1"], metrics["val/people/map"]


def main(root: Path) -> None:
    contestants = {"plain": plain, "reid_strong": partial(ours, "reid_strong", 200), "reid": partial(ours, "reid", 300)}
    results = {name: isolated(partial(contestant, root)) for name, contestant in contestants.items()}
    for name, (seconds, rank1, mean_precision) in results.items():
        missed = f"; {RANK1} and {MAP} were MISSED" if rank1 < RANK1 or mean_precision < MAP else ""
        print(f"{name}: {seconds:.0f} s, rank-1 {rank1:.3f}, mAP {mean_precision:.3f}{missed}")
        if name != "plain":
            verdict("  The whole run", results["plain"][0] / seconds, 2)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
