"""One GPU, on generated files, without Ray or MLflow: python -m benchmarks.gpu [ROUNDS]

raytrain races Lightning with a DataLoader on all cores.
Both use bfloat16, channels_last, a fused AdamW and cuDNN's search for kernels.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import contestants, generated
from benchmarks.table import heading, ratio, row, spread
from raytrain.host import core_count

TARGETS, MAX_WAITING = {"resnet18": 3, "resnet50": 2}, 0.03
WARM_UP, LOG = 40, 10


def recipes(folder: Path) -> dict[str, dict]:
    crops = generated.photos(folder / "crops", 6000, (128, 64), 500)
    photos = generated.photos(folder / "photos", 4000, (375, 500), 10)
    frames = generated.frames(folder / "frames", 200, (375, 1242))
    tasks = {
        "embedding, 64 x 128x64": (300, {"type": "embedding", "data": crops}),
        "segmentation, 8 x 192x624": (200, {"type": "segmentation", "data": frames, "size": [192, 624], "batch": 8}),
        "classification, 128 x 224x224": (160, {"type": "classification", "data": photos, "batch": 128}),
    }
    common = {"precision": "bfloat16", "tracking": {"mlflow": False}, "cluster": {"workers": 0}}
    common["every"] = {"log": LOG, "validate": 10**6}
    return {
        f"{encoder}, {name}": common | {"steps": steps, "encoder": encoder, "tasks": {"a": task}}
        for encoder in TARGETS
        for name, (steps, task) in tasks.items()
    }


def report(name: str, keys: dict, theirs: list[contestants.Run], ours: list[contestants.Run]) -> None:
    times = [[1000 * run.step_seconds(WARM_UP) for run in runs] for runs in (theirs, ours)]
    target = TARGETS[keys["encoder"]]
    waiting = statistics.fmean(row["speed/data_wait"] for run in ours for row in run.rows if row["step"] > WARM_UP)
    cells = [*(spread(each, 1) for each in times), ratio(*times, target), f"{target}x"]
    cells += [f"{waiting:.1%}" if waiting < MAX_WAITING else f"**{waiting:.1%}**"]
    row(name, *cells, f"{theirs[0].last_loss:.3f}; {ours[0].last_loss:.3f}")


def main(rounds: int) -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, {core_count()} cores, torch {torch.__version__}; medians of {rounds}")
    heading("ms per step", "Lightning", "raytrain", "ratio", "target", "waiting", "last losses")
    with tempfile.TemporaryDirectory() as folder:
        cases = recipes(Path(folder))
        runs = [
            contestants.run(side, [*cases.values()]) for _ in range(rounds) for side in ("tuned Lightning", "Python")
        ]
        for index, (name, keys) in enumerate(cases.items()):
            report(name, keys, *([each[index] for each in runs[side::2]] for side in (0, 1)))
        compiled = keys | {"gpu": {"compile": True}}
        report(
            "The same, both compiled; one run",
            keys,
            *(contestants.run(side, [compiled]) for side in ("compiled Lightning", "Python")),
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
