"""Whole training steps on Market-1501: raytrain through Ray Train and Ray Data, against a plain PyTorch loop.

Both train ResNet-18 at 128x64 on 16 x 4 batches with the same losses, augmentation and AdamW, on all cores.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, verdict

BATCH, WARM_UP, STEPS = 64, 20, 50


def plain(root: Path, tuned: bool) -> float:
    import timm
    import torch

    from benchmarks import plain_reid

    torch.multiprocessing.set_start_method("fork", force=True)
    data = plain_reid.Market(root, plain_reid.AUGMENT)
    layout = torch.channels_last if tuned else torch.contiguous_format
    backbone = timm.create_model("resnet18", num_classes=0).to(memory_format=layout)
    network = plain_reid.Network(backbone, 512, max(data.labels) + 1)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.05, fused=tuned or None)
    for step, (images, labels) in zip(range(STEPS), plain_reid.loader(data, BATCH), strict=False):
        if step == WARM_UP:
            started = time.perf_counter()
        with torch.autocast("cpu", enabled=tuned and has_bfloat16()):
            loss = network.losses(network(images.to(memory_format=layout)), labels).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return BATCH * (STEPS - WARM_UP) / (time.perf_counter() - started)


def through_ray(root: Path, precision: str) -> float:
    import raytrain

    with tempfile.TemporaryDirectory() as folder:
        # The closing validation is not timed, so it is kept short, and comes one step after the last timed row.
        Path(folder, "bounding_box_train").symlink_to(root / "bounding_box_train")
        keys = {
            "tasks.people.data.root": folder,
            "steps": STEPS + 1,
            "encoder.pretrained": False,
            "precision": precision,
            "tasks.people.per_identity": 4,
            "tasks.people.pooling": "average",
        }
        raytrain.train("reid", keys, workers=1, out=f"{folder}/run", quiet=True)
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        seconds = {row["step"]: row["seconds"] for row in rows}
    return BATCH * (STEPS - WARM_UP) / (seconds[STEPS] - seconds[WARM_UP])


def has_bfloat16() -> bool:
    from raytrain.engine.machine import chosen_precision
    from raytrain.engine.model import CPU

    return chosen_precision("auto", CPU) == "bfloat16"


def main(root: Path) -> None:
    contestants = {
        "plain PyTorch, float32": partial(plain, root, False),
        "raytrain, float32": partial(through_ray, root, "float32"),
        "plain PyTorch with channels_last, fused AdamW, autocast": partial(plain, root, True),
        "raytrain, defaults": partial(through_ray, root, "auto"),
    }
    baseline, float32, hand_tuned, defaults = compare(contestants, "images/s").values()
    verdict("Both in float32", float32 / baseline, 1.3)
    verdict("With our defaults", defaults / baseline, 2 if has_bfloat16() else None)
    verdict("Our defaults against the hand-tuned loop", defaults / hand_tuned)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
