"""What the defaults reach: python -m benchmarks.defaults [NAME ...], in a folder whose data/ holds the datasets.

A bare recipe has only the shipped recipe's encoder, type and data, and as many steps as fit into the same time.
"""

import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import raytrain
from raytrain.folders.run import Result
from raytrain.recipe.loading import load_recipe

SHIPPED = {
    "kitti_class_small": "accuracy",
    "kitti_seg_small": "max_f",
    "kitti_box_small": "ap",
    "reid": "rank1",
    "lanes_small": "f1",
    "video_small": "accuracy",
    "captions_small": "cider",
    "features_small": "error",
}
PACE_STEPS, CAMVID_MINUTES = 24, 15
QUIET = {"tracking.mlflow": False, "every.validate": 10**8}


def train(recipe, steps: int | None = None) -> tuple[Result, float]:
    """With the median seconds of a step. Of a recipe with stages, the first alone is trained."""
    overrides = QUIET | {"every.log": 4} | ({"steps": steps} if steps else {})
    with tempfile.TemporaryDirectory() as out:
        stage = next(iter(load_recipe(recipe).stages), None)
        result = raytrain.train(recipe, overrides, workers=0, out=out, stage=stage, quiet=True)
        return result, seconds_per_step(Path(out, stage or ""))


def seconds_per_step(run: Path) -> float:
    rows = [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "train/lr" in row]
    return statistics.median(
        (later["seconds"] - row["seconds"]) / (later["step"] - row["step"]) for row, later in itertools.pairwise(rows)
    )


def bare_form(shipped: str) -> dict:
    keys = load_recipe(shipped).as_dict()
    tasks = {name: {"type": task["type"], "data": task["data"]} for name, task in keys["tasks"].items()}
    return {"encoder": keys["encoder"], "tasks": tasks}


def against_shipped(name: str) -> None:
    bare = bare_form(name)
    shipped, pace = train(name)
    steps = round(shipped.step * pace / train(bare, PACE_STEPS)[1])
    metric = f"val/{next(iter(bare['tasks']))}/{SHIPPED[name]}"
    score = train(bare, steps)[0].metrics[metric]
    print(f"{name}, {metric}: {shipped.metrics[metric]:.3f} in {shipped.step} steps; bare {score:.3f} in {steps}")


def camvid() -> None:
    data = {"format": "mask_folder", "root": "data/camvid"}
    task = {"type": "segmentation", "data": data, "size": [360, 480], "batch": 4}
    recipe = {"encoder": "resnet18.a1_in1k", "tasks": {"layout": task}}
    short, pace = train(recipe, 600)
    for result, target in ((short, 0.70), (train(recipe, int(60 * CAMVID_MINUTES / pace))[0], 0.75)):
        print(f"CamVid, {result.step} steps of {pace:.3f} s: mIoU {result.metrics['val/layout/miou']:.3f} ({target})")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or [*SHIPPED, "camvid"]:
        camvid() if chosen == "camvid" else against_shipped(chosen)
