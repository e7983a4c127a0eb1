"""Given the data's folder: a `joint` step of LIFT against one that runs the four branches in turn.

Given a run of `features_small` too: its whole pipeline against SIFT, in scores and in the time to extract.
"""

import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, verdict
from benchmarks.multinet import median_ms
from benchmarks.workloads import FIXED

BATCH = 128
SEQUENCES = ("oxford_affine/*/H1to6p", "hpatches/hpatches-sequences-release/*/H_1_6")


def plain_step(tuned: bool) -> float:
    """The published networks, of which the detector is trained, on patches that are ready in memory."""
    import torch
    from torch import nn
    from torch.nn import functional

    from benchmarks.harness import has_bfloat16

    def block(inputs: int, outputs: int, kernel: int, pool: nn.Module) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, kernel), nn.BatchNorm2d(outputs, affine=False), nn.ReLU(), pool]

    def ghh(values: torch.Tensor) -> torch.Tensor:
        most = values.unflatten(1, (-1, 4, 4)).amax(3)
        return most[:, :, 0] - most[:, :, 1] + most[:, :, 2] - most[:, :, 3]

    def crop(patches: torch.Tensor, centres: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        theta = torch.stack([cos / 2, -sin / 2, centres[:, 0], sin / 2, cos / 2, centres[:, 1]], 1).view(-1, 2, 3)
        grid = functional.affine_grid(theta.float(), [len(patches), 1, 64, 64], align_corners=True)
        return functional.grid_sample(patches, grid, align_corners=True)

    detector = nn.Conv2d(1, 16, 25)
    orient = nn.Sequential(
        *(layer for sizes in ((1, 10, 5), (10, 20, 5), (20, 50, 3)) for layer in block(*sizes, nn.MaxPool2d(2)))
    )
    dense = nn.ModuleList(
        nn.Sequential(nn.Linear(*sizes), nn.BatchNorm1d(sizes[1], affine=False)) for sizes in ((1250, 1600), (100, 32))
    )
    stages = ((1, 32, 7, 2), (32, 64, 6, 3), (64, 128, 5, 4))
    describe = nn.Sequential(*(layer for *sizes, window in stages for layer in block(*sizes, nn.AvgPool2d(window))))
    fixed = nn.ModuleList([orient, dense, describe]).eval().requires_grad_(False)
    if tuned:
        nn.ModuleList([detector, fixed]).to(memory_format=torch.channels_last)
    optimizer, stored = (
        torch.optim.Adam(detector.parameters(), fused=tuned or None),
        torch.randint(256, (4, BATCH, 1, 128, 128), dtype=torch.uint8),
    )
    places = (torch.arange(14) + 17) / 23.5 - 1

    def step() -> None:
        scores, descriptors = [], []
        with torch.autocast("cpu", enabled=tuned and has_bfloat16()):
            for branch, patches in enumerate((stored.float() - 128) / 128):
                whole = functional.interpolate(patches, 48, mode="bilinear", align_corners=True)
                sharp = 10 * ghh(detector(whole))[:, 0, 5:-5, 5:-5].float()
                scores.append((sharp.logsumexp((1, 2)) - np.log(196)) / 10)
                if branch < 3:
                    shares = sharp.flatten(1).softmax(1).view(-1, 14, 14)
                    centres = torch.stack([(shares.sum(axis) * places).sum(1) for axis in (1, 2)], 1)
                    values = orient(crop(patches, centres, torch.ones(BATCH), torch.zeros(BATCH))).flatten(1)
                    turn = functional.normalize(ghh(dense[1](ghh(dense[0](values)))).float())
                    descriptors.append(describe(crop(patches, centres, *turn.T)).flatten(1).float())
        loss = functional.triplet_margin_loss(*descriptors, margin=5, swap=True)
        loss = loss + (sum((1 - each).relu() for each in scores[:3]) / 6 + (1 + scores[3]).relu() / 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return median_ms(step, 5)


def joint_keys(photos: Path, run: Path, precision: str) -> dict:
    task = {"type": "local_features", "data": {"format": "photos", "root": str(photos), "points": 40}}
    task |= FIXED["local_features"] | {"batch": BATCH}
    keys = {"steps": 20, "tasks": {"a": task | {"subtask": "joint"}}, "precision": precision, "warm_start": str(run)}
    return keys | {"optimizer": "adam", "tracking": {"mlflow": False}}


def trainer_of(keys: dict):
    from benchmarks import multinet
    from raytrain.recipe.loading import load_recipe

    return multinet.ready_trainer(load_recipe(keys))


def our_step(photos: Path, run: Path, precision: str) -> float:
    """With the reading of its patches from the cache."""
    return median_ms(partial(trainer_of(joint_keys(photos, run, precision)).step, 0), 5)


def sampling_share(photos: Path, run: Path) -> None:
    from raytrain.plan.samplers import TABLE_ROWS, described

    trainer = trainer_of(joint_keys(photos, run, "auto"))
    split, order = trainer.job.data["a"].train, trainer.streams["a"].sampler

    def sample() -> None:
        drawn = described(order, np.arange(BATCH))
        split.joined(drawn, split.reader.read(split.request(drawn[TABLE_ROWS].ravel())))

    step, sampling = median_ms(partial(trainer.step, 0), 3), median_ms(sample)
    met = "met" if sampling < 0.1 * step else "MISSED"
    print(f"Drawing and reading quadruples: {sampling:.1f} ms, {sampling / step:.1%} of a step (under 10%: {met})")


def extraction(photos: list[Path], run: Path) -> None:
    """In process CPU time on one thread. Both sides keep freed memory, which spares SIFT more than it does us."""
    import cv2
    import torch
    from PIL import Image

    import raytrain
    from raytrain.host import keep_freed_memory
    from raytrain.tasks.local_features.extraction import extract_sift

    keep_freed_memory()
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    methods = {"ours": raytrain.load(run), "SIFT": lambda image: extract_sift(np.asarray(image), 1000)}
    images = [Image.open(photo).convert("L").resize((640, 480)) for photo in photos]
    milliseconds = {name: [] for name in methods}
    for image in 3 * images:
        for name, method in methods.items():
            started = time.process_time()
            method(image)
            milliseconds[name].append(1000 * (time.process_time() - started))
    ours, sift = map(statistics.median, milliseconds.values())
    met = "met" if ours <= 4 * sift else "MISSED"
    print(f"1,000 features at 640x480: {ours:.0f} ms, SIFT {sift:.0f} ms: {ours / sift:.1f}x (at most 4x: {met})")


def against_sift(data: Path, run: Path) -> None:
    import raytrain

    sequences = [path for pattern in SEQUENCES for path in data.glob(pattern)]
    with tempfile.TemporaryDirectory() as folder:
        for sequence in sequences:
            shutil.copytree(sequence.parent, Path(folder, sequence.parent.name))
        keys = {"tasks.features.data": {"format": "hpatches", "root": folder}, "tasks.features.equal_counts": True}
        scores = raytrain.evaluate(run, keys, quiet=True)
    print(f"{len(sequences)} sequences: ours, SIFT")
    for name in ("fpr95", "keypoints", "repeatability", "matching_score", "mma3", "homography1", "homography3"):
        print(f"  {name:16} {scores[f'val/features/{name}']:8.3f} {scores[f'val/features/sift_{name}']:8.3f}")
    extraction(sorted(data.glob("oxford_affine/*/img1.jpg")), run)


def joint_step(data: Path) -> None:
    import raytrain

    photos = data / "kitti_object/training/image_2"
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "lift")
        first = {"tasks.a.subtask": "kp", "warm_start": None, "steps": 1}
        raytrain.train(joint_keys(photos, run, "auto"), first, workers=0, out=run, quiet=True)
        contestants = {
            "branch by branch, float32": partial(plain_step, False),
            "raytrain, float32": partial(our_step, photos, run, "float32"),
            "branch by branch with channels_last and autocast": partial(plain_step, True),
            "raytrain, defaults": partial(our_step, photos, run, "auto"),
        }
        plain, float32, hand_tuned, defaults = compare(contestants, "ms per step", rounds=1).values()
        verdict("With our defaults", plain / defaults, 2)
        verdict("Both in float32", plain / float32)
        verdict("Our defaults against the hand-tuned step", hand_tuned / defaults)
        sampling_share(photos, run)
        extraction([data / "oxford_affine/graf/img1.jpg"], run)


if __name__ == "__main__":
    paths = [Path(argument).resolve() for argument in sys.argv[1:]]
    (against_sift if len(paths) == 2 else joint_step)(*paths)
