"""Message passing against the usual in-place loop, and `score culane` against drawing every pair on a full canvas."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, isolated, verdict
from benchmarks.multinet import median_ms

IMAGES, FRAME = 2000, (590, 1640)


def passing_ms(ours: bool, batch: int, bfloat16: bool) -> float:
    import torch
    from torch import nn

    from raytrain.host import keep_freed_memory
    from raytrain.tasks.lanes.messages import MessagePassing

    convs = [nn.Conv2d(128, 128, kernel, padding="same", bias=False) for kernel in ((1, 9), (1, 9), (9, 1), (9, 1))]

    def usual(maps: torch.Tensor) -> torch.Tensor:
        maps = maps.clone()
        for conv, axis, step in zip(convs, (2, 2, 3, 3), (1, -1, 1, -1), strict=True):
            for index in range(maps.shape[axis])[::step][1:]:
                # Autograd refuses a slice of a map that is later written to, hence the copy.
                maps.narrow(axis, index, 1).add_(conv(maps.narrow(axis, index - step, 1).clone()).relu())
        return maps

    def both_ways() -> None:
        with torch.autocast("cpu", enabled=bfloat16):
            passed = module(maps)
        passed.backward(pull)

    keep_freed_memory()  # for both sides
    module, dtype = MessagePassing(128, 9) if ours else usual, torch.bfloat16 if bfloat16 else torch.float32
    maps, pull = (torch.randn(batch, 128, 36, 100, dtype=dtype, requires_grad=each) for each in (True, False))
    return median_ms(both_ways, 3)


def write_lanes(folder: Path) -> None:
    """Truth with a point every 10 rows, as in CULane, and predictions every 20 rows, about 8 pixels off."""
    chance = np.random.default_rng(0)
    for image in range(IMAGES):
        lanes = {"truth": [], "found": []}
        bend = chance.uniform(-200, 200)
        for slot in (slot for slot in range(4) if slot in (1, 2) or chance.random() < 0.7):
            for side, rows, error in (("truth", range(590, 270, -10), 0), ("found", range(589, 270, -20), 8)):
                near = (np.array(rows) - 240) / 350
                xs = 820 + (slot - 1.5) * 620 * near + bend * (1 - near) ** 3 + chance.normal(0, error)
                points = np.column_stack([xs + chance.normal(0, error / 4, len(xs)), rows])
                if side == "truth" or chance.random() < 0.95:
                    lanes[side].append(" ".join(f"{each:.3f}" for each in points[abs(xs - 820) < 840].ravel()))
        for side, lines in lanes.items():
            (folder / side).mkdir(exist_ok=True)
            (folder / side / f"{image}.lines.txt").write_text("\n".join(lines))


def plain_counts(truth: Path, found: Path) -> tuple[int, int, int]:
    import cv2
    from scipy.interpolate import CubicSpline
    from scipy.optimize import linear_sum_assignment

    def lanes_of(file: Path) -> list[np.ndarray]:
        lanes = []
        for points in (np.array(line.split(), float).reshape(-1, 2) for line in file.read_text().splitlines()):
            along = np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())
            places = np.append(np.linspace(along[:-1], along[1:], 50, endpoint=False).T, along[-1])
            samples = CubicSpline(along, points, bc_type="natural")(places) if len(points) > 2 else points
            lanes.append(np.rint(samples.astype(np.float32)).astype(np.int32))
        return lanes

    def iou(one: np.ndarray, other: np.ndarray) -> float:
        first, second = (cv2.polylines(np.zeros(FRAME, np.uint8), [each], False, 1, 30) for each in (one, other))
        return cv2.countNonZero(first & second) / max(1, cv2.countNonZero(first | second))

    true, guessed = lanes_of(truth), lanes_of(found)
    ious = np.array([iou(one, other) for one in true for other in guessed]).reshape(len(true), len(guessed))
    hits = int((ious[linear_sum_assignment(-ious)] > 0.5).sum())
    return hits, len(guessed) - hits, len(true) - hits


def scored(folder: Path, ours: bool) -> tuple[float, list[int]]:
    started = time.perf_counter()
    if ours:
        import raytrain

        scores = raytrain.score("culane", folder / "truth", folder / "found")
        counts = [scores[name] for name in ("true_positives", "false_positives", "false_negatives")]
    else:
        counts = np.sum(
            [plain_counts(file, folder / "found" / file.name) for file in folder.glob("truth/*")], 0
        ).tolist()
    return time.perf_counter() - started, counts


def main() -> None:
    for batch, bfloat16 in ((1, False), (8, False), (8, True)):
        contestants = {
            name: partial(passing_ms, name == "raytrain", batch, bfloat16) for name in ("in place", "raytrain")
        }
        usual, ours = compare(contestants, "ms forward and backward", rounds=1).values()
        verdict(f"Message passing, batch {batch}, {'bfloat16' if bfloat16 else 'float32'}", usual / ours, 2)
    with tempfile.TemporaryDirectory() as folder:
        write_lanes(Path(folder))
        (plain, expected), (fast, counts) = (isolated(partial(scored, Path(folder), ours)) for ours in (False, True))
    assert counts == expected, (counts, expected)
    verdict(
        f"Scoring {IMAGES:,} images in {fast:.1f} s against {plain:.1f}, both with TP, FP, FN {counts}",
        plain / fast,
        10,
    )


if __name__ == "__main__":
    main()
