"""The main table: python -m benchmarks.table DATA [SECTION ...]

Contestants take turns. Every peer runs in the first round; later rounds repeat raytrain and the fastest peer.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import contestants, saving, time_to_score, workloads
from benchmarks.contestants import Run
from benchmarks.harness import isolated, processor
from raytrain.host import core_count

PEERS = ("plain loop", "Lightning", "Ray Train")
ROUNDS = 2


def heading(title: str, *columns: str) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def spread(values: list[float], digits: int = 0) -> str:
    half_range = f" ± {(max(values) - min(values)) / 2:.{digits}f}" if values[1:] else ""
    return f"{statistics.median(values):.{digits}f}{half_range}"


def ratio(theirs: list[float], ours: list[float], target: float = 0) -> str:
    """Bold if it misses."""
    found = statistics.median(theirs) / statistics.median(ours)
    return f"{found:.2f}x" if found >= target else f"**{found:.2f}x**"


def losses(theirs: list[Run], ours: Run) -> str:
    found = [run.last_loss for run in theirs]
    return f"{min(found):.3f} to {max(found):.3f}; {ours.last_loss:.3f}"


def race(
    recipes: list[dict], interface: str, measure: Callable[[Run], float], *others: str
) -> list[dict[str, list[Run]]]:
    """Per recipe, each contestant's runs."""
    rounds = {name: [contestants.run(name, recipes)] for name in (*PEERS, *others, interface)}
    fastest = min(PEERS, key=lambda name: sum(map(measure, rounds[name][0])))
    for name in (fastest, interface) * (ROUNDS - 1):
        rounds[name].append(contestants.run(name, recipes))
    return [{name: [runs[index] for runs in own] for name, own in rounds.items()} for index in range(len(recipes))]


def measured(runs: dict[str, list[Run]], measure: Callable[[Run], float]) -> tuple[dict[str, list[float]], list[float]]:
    """Everyone's figures, and the fastest peer's."""
    figures = {name: [measure(run) for run in own] for name, own in runs.items()}
    return figures, min((figures[name] for name in PEERS), key=statistics.median)


def compute(data: Path) -> None:
    def milliseconds(run: Run) -> float:
        return 1000 * run.step_seconds(workloads.WARM_UP)

    cases = workloads.bound_by_compute()
    work, rates = isolated(partial(_operations, list(cases.values())))
    columns = ("raytrain", "ratio", "tuned loop", "of peak", "last losses")
    heading("ms per step; target 1.3x", *PEERS, *columns)
    for (name, keys), runs, operations in zip(
        cases.items(), race([*cases.values()], "Python", milliseconds, "tuned loop"), work, strict=True
    ):
        figures, fastest = measured(runs, milliseconds)
        share = operations / (statistics.median(ours := figures["Python"]) / 1000) / rates[keys["precision"]]
        cells = [*(spread(figures[each]) for each in PEERS), spread(ours), ratio(fastest, ours, 1.3)]
        same = losses([runs[each][0] for each in PEERS], runs["Python"][0])
        row(name, *cells, ratio(figures["tuned loop"], ours), f"{share:.0%}", same)
    print("\nPeak: " + ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {precision}" for precision, rate in rates.items()))


def _operations(recipes: list[dict]) -> tuple[list[int], dict[str, float]]:
    """Of each recipe's step; and per second in a large product, by the faster of torch's two libraries."""
    import timeit

    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.peers import Peer

    counts, rates = [], {}
    for peer in map(Peer, recipes):
        batch = peer.batches[0]
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _backward}) as counter:
            peer.network(batch).backward()
        counts.append(counter.get_total_flops())
    for precision in ("float32", "bfloat16"):
        square = torch.randn(2048, 2048).to(getattr(torch, precision))
        as_image, as_kernel = square.view(4, 16, 32, -1).permute(0, 3, 1, 2), square[:, :, None, None]
        products = (partial(torch.mm, square, square), partial(torch.conv2d, as_image, as_kernel))
        rates[precision] = 2 * 2048**3 / min(min(timeit.repeat(each, number=1, repeat=8)) for each in products)
    return counts, rates


def _backward(output, _input, kernel, *rest, out_shape=None) -> int:
    """torch's own formula overlooks a convolution's groups."""
    return 2 * output.numel() * kernel[1:].numel() * sum(rest[-1][:2])


def whole_runs(data: Path) -> None:
    heading("whole run, s", *PEERS, "raytrain", "through", "ratio", "target", "last losses")
    interfaces, targets = ("command line", "Python", "Ray job", "command line", "Python"), (2, 2, 2, 1.5, 1.5)
    with tempfile.TemporaryDirectory() as folder:
        cases = workloads.bound_by_input(data, Path(folder))
        for (name, keys), interface, target in zip(cases.items(), interfaces, targets, strict=True):
            (runs,) = race([keys], interface, lambda run: run.seconds)
            figures, fastest = measured(runs, lambda run: run.seconds)
            cells = [spread(figures[each]) for each in (*PEERS, interface)]
            same = losses([runs[each][0] for each in PEERS], runs[interface][0])
            row(name, *cells, interface, ratio(fastest, figures[interface], target), f"{target}x", same)


def accuracy(data: Path) -> None:
    heading("time to a score, s; target 2x", "plain script", "its score", "raytrain", "its score", "ratio")
    for name, (score, plain, ours) in time_to_score.CASES.items():
        (slow, theirs), (quick, own) = (isolated(partial(each, data)) for each in (plain, ours))
        outcome = ratio([slow], [quick], 2) if min(theirs, own) >= score else "**not reached**"
        row(f"{name} {score}", f"{slow:.0f}", f"{theirs:.3f}", f"{quick:.0f}", f"{own:.3f}", outcome)


def latency(data: Path) -> None:
    heading("seconds", "baseline", "raytrain", "ratio", "target")
    task = {"type": "embedding", "data": {"format": "market1501", "root": f"{data}/market1501", "val": "none"}}
    sides, keys = ("Ray Train", "command line"), workloads.recipe(task, 2)
    firsts = [contestants.run(side, [keys])[0].rows[0]["seconds"] for side in sides * 3]
    theirs, ours = firsts[::2], firsts[1::2]
    row("Command to first step", f"Ray Train: {spread(theirs, 1)}", spread(ours, 1), ratio(theirs, ours, 2), "2x")

    saves, pauses, lost = isolated(saving.seconds)
    baseline = f"`torch.save`: {spread(saves, 2)}"
    row("Pause for a checkpoint", baseline, spread(pauses[1:], 3), ratio(saves, pauses[1:], 10), "10x")
    row("The same for a run's first", baseline, spread(pauses[:1], 3), ratio(saves, pauses[:1], 10), "10x")
    row("The same, with what the next steps lose to the writing", baseline, spread(lost, 2), ratio(saves, lost), "")

    for arguments in (["--help"], ["train", "street", "sed=1"]):
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "raytrain", *arguments], capture_output=True)
            seconds.append(time.perf_counter() - started)
        cell = spread(seconds, 2)
        row(
            f"`raytrain {' '.join(arguments)}`",
            "",
            cell if statistics.median(seconds) < 0.5 else f"**{cell}**",
            "",
            "0.5",
        )


def scaling(data: Path) -> None:
    heading("ms per step, with one core per worker; target 1.8x", "1 worker", "2 workers", "ratio")
    cases = workloads.for_two_workers(data)
    runs = [
        contestants.run(
            "Python", [keys | {"cluster": {"workers": count, "cpus_per_worker": 1}} for keys in cases.values()]
        )
        for count in (1, 2) * ROUNDS
    ]
    for index, name in enumerate(cases):
        one, two = ([1000 * each[index].step_seconds(4) for each in runs[side::2]] for side in (0, 1))
        row(name, spread(one), spread(two), ratio(one, two, 1.8))


SECTIONS = {each.__name__: each for each in (whole_runs, compute, accuracy, scaling, latency)}

if __name__ == "__main__":
    print(f"{processor()}, {core_count()} cores. Medians ± half the range; a miss is bold.")
    for section in sys.argv[2:] or SECTIONS:
        SECTIONS[section](Path(sys.argv[1]).resolve())
