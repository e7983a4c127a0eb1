"""Compares the working tree with a git revision: the same recipes must give the same bits, in the same time.

python -m benchmarks.revisions REVISION [--keep FOLDER] [--only numerics|speed]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHAPES, CLIPS = ({"format": name, "samples": 48, "val_samples": 12} for name in ("shapes", "moving_shapes"))
HARD_MINING = {"schedule": "smooth", "base": 2, "step": 10, "ceil": 3}
TASKS = {
    "classification": {"data": SHAPES, "dropout": 0.2, "balanced": True, "mining": {"skip_easy": 0.5}},
    "segmentation": {"data": SHAPES, "width": 8, "class_weights": [0.5, 1, 2, 3], "mining": HARD_MINING},
    "detection": {"data": SHAPES, "width": 16, "resolution": {0: 0.7, 6: 1}},
    "lanes": {"data": SHAPES | {"format": "road_scenes"}, "width": 8},
    "embedding": {"data": SHAPES | {"label": "identity", "views": 4}, "per_identity": 2, "mining": HARD_MINING},
    "video": {"data": CLIPS, "clip": 2, "crop": 32, "eval_crops": 10},
    "captioning": {"data": CLIPS, "hidden": 16, "word_width": 8, "rare": 0},
    "local_features": {
        "data": {"format": "textures", "photos": 4, "points": 12, "views": 2},
        "size": 64,
        "descriptor": "l2net",
        "width": 4,
        "loss": "hardest",
    },
}
TINY = {"model": "resnet10t", "options": {"channels": [8, 8, 16, 16], "stem_width": 8}}
ROUNDS = 5


def recipe(types, task_keys=None, **keys):
    tasks = {name: {"type": name, "size": 48, "batch": 8, **TASKS[name], **(task_keys or {})} for name in types}
    defaults = {"steps": 16, "encoder": TINY, "every": {"log": 1, "validate": 8}, "tracking": {"mlflow": False}}
    return defaults | {"tasks": tasks, "cluster": {"workers": 0, "gpus_per_worker": 0}} | keys


TWO_WORKERS = {"workers": 2, "gpus_per_worker": 0}
THREE = ("classification", "segmentation", "embedding")
NUMERICS = {
    "two_workers": recipe(TASKS, ema=0.9, balance="gradnorm", cluster=TWO_WORKERS),
    "two_workers_micro_batches": recipe(TASKS, {"micro_batch": 2}, balance="uncertainty", ema=0.9, cluster=TWO_WORKERS),
    "float32": recipe(TASKS, precision="float32", ema=0.9, balance="cagrad", optimizer={"clip": 1}),
    "round_robin": recipe(THREE, {"optimizer": {"type": "sgd"}}, selection="round_robin", balance="pcgrad", ema=0.9),
    "famo": recipe(THREE, {"micro_batch": 4, "statistics": "all"}, balance="famo", optimizer={"type": "rmsprop"}),
    "float16": recipe(THREE, {"train_eval": 0.5}, precision="float16", balance="dwa", steps=4),
    "cached_features": recipe(["classification", "video"], {"augment": False, "crop": None}, freeze="encoder"),
}
NUMERICS["cached_features"]["tasks"]["video"]["eval_crops"] = 2
_TIMED = {"steps": 60, "every": {"log": 10}}
_RESNET = _TIMED | {"encoder": {"model": "resnet18", "pretrained": False}}
SPEED = {
    "tiny encoder, 1 task": recipe(["classification"], {"mining": {}}, **_TIMED | {"steps": 300}),
    "tiny encoder, 8 tasks, EMA": recipe(TASKS, ema=0.9, **_TIMED),
    "ResNet-18, 1 task": recipe(["classification"], {"size": 96, "batch": 32, "mining": {}}, **_RESNET),
    "ResNet-18, 3 tasks, mining": recipe(THREE, **_RESNET),
}
_TRAIN = """import json, sys, raytrain
for out, keys in json.load(sys.stdin).items(): raytrain.train(keys, out=out, quiet=True)"""


def train(source: Path, recipes: dict, folder: Path) -> None:
    """In a process of its own, which imports raytrain from `source`. Finished runs are left as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run(
        [sys.executable, "-c", _TRAIN], input=json.dumps(recipes).encode(), cwd=folder, env=environment, check=True
    )


def logged(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def outcome(run: Path) -> dict:
    """All that does not depend on the time: the curves, the weights, the optimiser's state and the previews."""
    curves = [{key: row[key] for key in row if not key.startswith(("seconds", "speed/"))} for row in logged(run)]
    files = [*run.glob("checkpoints/*/*.safetensors"), *run.glob("previews/*"), *run.glob("details/*")]
    return {"curves": curves} | {str(file.relative_to(run)): file.read_bytes() for file in files}


def compare_numerics(old_source: Path, old_runs: Path, new_runs: Path) -> bool:
    train(old_source, NUMERICS, old_runs)
    train(ROOT, NUMERICS, new_runs)
    all_equal = True
    for name in NUMERICS:
        old, new = outcome(old_runs / name), outcome(new_runs / name)
        differing = sorted(key for key in old | new if old.get(key) != new.get(key))
        print(f"{name}: {f'differs in {differing}' if differing else f'curves and {len(new) - 1} files are equal'}")
        all_equal &= not differing
    return all_equal


def compare_speed(old_source: Path, scratch: Path) -> None:
    """The two sides take turns, so that a busy machine slows both."""
    step_ms = {(side, name): [] for side in ("old", "new") for name in SPEED}
    for round_number in range(ROUNDS):
        for side, source in [("old", old_source), ("new", ROOT)][:: -1 if round_number % 2 else 1]:
            train(source, SPEED, runs := scratch / f"{side}-{round_number}")
            for name in SPEED:
                step_ms[side, name].append(statistics.median(row["speed/step_ms"] for row in logged(runs / name)[1:]))
    for name in SPEED:
        old, new = (sorted(step_ms[side, name]) for side in ("old", "new"))
        sides = (f"{statistics.median(ms):.1f} ms ({ms[0]:.1f} to {ms[-1]:.1f})" for ms in (old, new))
        print(f"{name}: {' then '.join(sides)}")


def checked_out(revision: str, scratch: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", "--prefix=source/", revision], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    return scratch / "source"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--keep", type=Path, help="where the revision's runs are recorded, and found the next time")
    parser.add_argument("--only", choices=["numerics", "speed"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        source = checked_out(options.revision, scratch)
        old_runs = options.keep or scratch / "old"
        is_equal = options.only == "speed" or compare_numerics(source, old_runs, scratch / "new")
        if options.only != "numerics":
            compare_speed(source, scratch)
    sys.exit(not is_equal)


if __name__ == "__main__":
    main()
