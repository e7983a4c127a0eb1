"""What the shipped sweeps find, retrained on three other seeds against uniform weights and no mining.

Run it in a folder that holds data/market1501 and data/kitti_road. It takes the folder to write, and can be continued.
"""

import json
import statistics
import sys
from pathlib import Path

import raytrain

SEEDS = [1, 2, 3]
TARGET_SHARE = 0.8  # of the mAP that training without mining ends at


def retrained(out: Path, recipe: object, grids: dict | None = None, **overrides: object) -> list[list[dict]]:
    """The rows of each run, seeds changing fastest."""
    space = {key: {"grid": values} for key, values in {"seed": SEEDS, **(grids or {})}.items()}
    sweep = {"recipe": recipe, "overrides": overrides | {"tracking.mlflow": False}, "space": space}
    folders = [out / trial.folder for trial in raytrain.tune(sweep, out=out, quiet=True).trials]
    return [list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())) for folder in folders]


def spread(values: list[float], digits: int = 3) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def training_seconds(rows: list[dict], batch: int, until_map: float = 2) -> float:
    """Up to the first validation that reaches `until_map`, without the time that validations took."""
    seconds, step = 0.0, 0
    for row in rows:
        seconds, step = seconds + (row["step"] - step) * batch / row["speed/samples_per_second"], row["step"]
        if row.get("val/people/map", 0) >= until_map:
            return seconds
    return seconds if until_map > 1 else float("inf")


def weights(out: Path) -> None:
    print("best:", raytrain.tune("task_weights", out=out / "weights", quiet=True).best.config)
    for name, recipe in (("uniform", "street_small"), ("best", out / "weights/best.yaml")):
        last = [rows[-1] for rows in retrained(out / f"weights-{name}", recipe)]
        print(name, *(f"{key} {spread([row[key] for row in last])}" for key in ("val/road/max_f", "val/people/map")))


def mining(out: Path) -> None:
    found = raytrain.tune("mining", out=out / "mining", quiet=True).best.config
    print("best:", found)
    best = {"schedule": "smooth"} | {key.rpartition(".")[2]: value for key, value in found.items()}
    variants, target = {"none": {}, "best": best, "skip_easy": {"skip_easy": 0.5}}, None
    grids = {"tasks.people.mining": list(variants.values())}
    every_run = retrained(out / "mining-retrained", "reid_small", grids, **{"every.validate": 60})
    for index, name in enumerate(variants):
        runs = every_run[index * len(SEEDS) :][: len(SEEDS)]
        final = [rows[-1]["val/people/map"] for rows in runs]
        target = target or TARGET_SHARE * statistics.mean(final)
        whole, reached = ([training_seconds(rows, 64, goal) for rows in runs] for goal in (2, target))
        print(f"{name}: mAP {spread(final)} in {spread(whole, 1)} s; mAP {target:.3f} after {spread(reached, 1)} s")


if __name__ == "__main__":
    weights(Path(sys.argv[1]).resolve())
    mining(Path(sys.argv[1]).resolve())
