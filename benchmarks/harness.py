"""Alternating runs, medians and ratios."""

import multiprocessing
import platform
import re
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from raytrain.host import core_count


def isolated(measure: Callable[[], float]) -> float:
    """Measure in a fresh process, so that no contestant inherits another's allocator, threads or caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure).result()


def compare(contestants: Mapping[str, Callable[[], float]], unit: str, rounds: int = 2) -> dict[str, float]:
    """Each contestant's median. The contestants take turns, so that a noisy spell hits them all."""
    print(f"{processor()}, {core_count()} cores; {unit}, median (lowest to highest) of {rounds}")
    results: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            results[name].append(isolated(measure))
    for name, values in results.items():
        print(f"  {name:58} {statistics.median(values):10,.1f} ({min(values):,.1f} to {max(values):,.1f})")
    return {name: statistics.median(values) for name, values in results.items()}


def verdict(what: str, ratio: float, target: float | None = None) -> None:
    outcome = f" (target {target}x: {'met' if ratio >= target else 'MISSED'})" if target else ""
    print(f"{what}: {ratio:.2f}x{outcome}")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()


def has_bfloat16() -> bool:
    from raytrain.devices import CPU, chosen_precision

    return chosen_precision("auto", CPU) == "bfloat16"


def write_pictures(root: Path, samples) -> None:
    """A table of generated pictures, as a folder per label."""
    for index, row in enumerate(samples.select(["image", "label"]).to_pylist()):
        (root / row["label"]).mkdir(parents=True, exist_ok=True)
        (root / row["label"] / f"{index}.png").write_bytes(row["image"])
