"""The time to a score with and without mining, on the tiles that `benchmarks.tiles` wrote into the given folder.

Each run gets the same process CPU time on one thread, which includes loading, scoring and skipping but not validation.
The runs of a seed take turns in short slices, so that a noisy spell hits them all.
"""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness import processor, verdict
from raytrain.data.prefetcher import read_here
from raytrain.devices import CPU, tuned
from raytrain.distributed.context import DistributedContext
from raytrain.engine.trainer import Trainer
from raytrain.recipe.loading import load_recipe
from raytrain.runs.preparing import prepare

SEEDS = (1, 2, 3)
SECONDS, VALIDATIONS, SLICES_PER_VALIDATION = 40, 12, 6
BASELINE, MINING = "all tiles", "skip_easy 0.9"
VARIANTS = {
    BASELINE: {},
    MINING: {"tasks.people.mining.skip_easy": 0.9},
    "empty tiles pruned by hand": {"tasks.people.data.train": "pruned"},
}
SHARES_OF_THE_SCORE = (0.5, 0.75, 1)


class Contestant:
    def __init__(self, overrides: Mapping[str, object]) -> None:
        recipe = load_recipe("tiles_small", {"steps": 100_000, **overrides})
        job, _ = prepare(recipe, lambda _: None)
        self.trainer = Trainer(job, DistributedContext(CPU), read_here, None)
        self.steps, self.seconds, self.scores = 0, 0.0, []

    def train_until(self, seconds: float) -> None:
        while self.seconds < seconds:
            started = time.process_time()
            self.trainer.step(self.steps)
            self.steps, self.seconds = self.steps + 1, self.seconds + time.process_time() - started

    def validate(self) -> None:
        with self.trainer.step.ema.applied():
            metrics = self.trainer.evaluator(self.trainer.dist, drawing=False).metrics
        self.scores.append(metrics[self.trainer.job.recipe.validation.metric])

    def close(self) -> None:
        self.trainer.close()


def curves(shared: dict) -> dict[str, list[float]]:
    """Each variant's scores, at even intervals of its time."""
    with tuned(CPU, threads=1), contextlib.ExitStack() as stack:
        runs = {
            name: stack.enter_context(contextlib.closing(Contestant(shared | keys))) for name, keys in VARIANTS.items()
        }
        slices = VALIDATIONS * SLICES_PER_VALIDATION
        for number in range(1, slices + 1):
            for run in runs.values():
                run.train_until(SECONDS * number / slices)
                if number % SLICES_PER_VALIDATION == 0:
                    run.validate()
    for name, run in runs.items():
        print(f"  {name:28} {run.steps:5} steps:", *(f"{score:.3f}" for score in run.scores), flush=True)
    return {name: run.scores for name, run in runs.items()}


def seconds_to(target: float, scores: list[float]) -> float:
    reached = (number for number, score in enumerate(scores, 1) if score >= target)
    return next(reached, math.inf) * SECONDS / VALIDATIONS


def main(tiles: Path) -> None:
    print(f"{processor()}; average precision on the test tiles, every {SECONDS / VALIDATIONS:.1f} s")
    data = {"tasks.people.data.root": tiles, "tasks.people.data.val": "test"}
    by_seed = [curves(data | {"seed": seed}) for seed in SEEDS]
    reached_by_all = min(max(runs[name]) for runs in by_seed for name in (BASELINE, MINING))
    for share in SHARES_OF_THE_SCORE:
        target, means = share * reached_by_all, {}
        for name in VARIANTS:
            seconds = [seconds_to(target, runs[name]) for runs in by_seed]
            means[name] = statistics.mean(seconds)
            print(f"  {name:28} reaches {target:.3f} in {means[name]:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
        verdict(f"Mining, to {target:.3f}", means[BASELINE] / means[MINING], 1.5 if share == 1 else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
