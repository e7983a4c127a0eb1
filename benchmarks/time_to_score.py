"""Whole runs to a score, each side with its own defaults, from the first import to the validation's result."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

PLAIN_STEPS = 600


def plain_people(root: Path) -> tuple[float, float]:
    """Float32, 128x64, 16 x 4, softmax and triplet, AdamW with one cycle to 3e-3."""
    started, root = time.perf_counter(), root / "market1501"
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
    return time.perf_counter() - started, scores["rank1"]


def plain_road(root: Path) -> tuple[float, float]:
    """The plain loop in float32. It is lent the recipe's head, augmentation, rate and length."""
    started = time.perf_counter()
    from benchmarks import peers
    from raytrain.devices import CPU
    from raytrain.evaluation.offline import EvalData, build_evaluator
    from raytrain.recipe.loading import load_recipe

    recipe = load_recipe("kitti_seg_small", {"tasks.road.data.root": root / "kitti_road", "precision": "float32"})
    peers.plain(peer := peers.Peer(recipe.as_dict()))
    evaluator = build_evaluator(EvalData(recipe, peer.job.tasks, {"road": peer.job.data["road"].val}), CPU)
    evaluator.model.load_state_dict(peer.network.state_dict())
    scores = evaluator.summarize([evaluator.run_shard(0, 1)], drawing=False)
    return time.perf_counter() - started, scores.metrics["val/road/max_f"]


def ours(recipe: str, task: str, dataset: str, metric: str, root: Path) -> tuple[float, float]:
    """With Ray and MLflow, and an empty cache."""
    started = time.perf_counter()
    import raytrain

    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYTRAIN_CACHE"] = f"{folder}/cache"
        result = raytrain.train(recipe, {f"tasks.{task}.data.root": root / dataset}, out=f"{folder}/run", quiet=True)
    return time.perf_counter() - started, result.metrics[f"val/{task}/{metric}"]


CASES = {
    "Market-1501, rank-1": (0.68, plain_people, partial(ours, "reid", "people", "market1501", "rank1")),
    "KITTI road, MaxF": (0.92, plain_road, partial(ours, "kitti_seg_small", "road", "kitti_road", "max_f")),
}
