"""A seeded campaign of faults. Every run must end bit-equal to an unbroken one, as one MLflow run, a value per step.

The datasets are so small that a pass over one ends at nearly every step, so faults also fall on pass boundaries.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from drills.rig import HEAD, Rig, cluster, isolate, train_workers, wait_until

FAULTS = ("kill a worker", "kill the driver", "SIGTERM", "SIGINT", "kill a node")
MOMENTS = ("a step", "a checkpoint write", "validation", "start-up")
STATUS = {"kill the driver": 137, "SIGTERM": 143, "SIGINT": 130}


def recipe(folder: Path, steps: int) -> dict:
    shared = {"size": 32, "batch": 8, "micro_batch": 4}
    shapes = {"format": "shapes", "samples": 20, "val_samples": 40}
    mining = {"schedule": "smooth", "base": 1.5, "step": 40, "ceil": 3}
    return {
        "name": "campaign",
        "steps": steps,
        "encoder": "deepsort",
        "ema": 0.9,
        "selection": {"policy": "random", "weights": {"shape": 2}},
        "tasks": {
            "shape": {
                "type": "drills.own_task:Watched",
                "data": shapes,
                "mining": mining,
                "mark": str(folder / "mark"),
                **shared,
            },
            "outline": {"type": "segmentation", "data": shapes, "mining": {"skip_easy": 0.5}, **shared},
            "lookalike": {
                "type": "embedding",
                "per_identity": 4,
                "data": shapes | {"label": "identity", "views": 4},
                "mining": mining,
                **shared,
            },
        },
        "every": {"log": 2, "checkpoint": 5, "validate": 10},
        "cluster": {"max_restarts": 20},
        "python_path": str(Path(__file__).parent.parent),
    }


class Campaign:
    """With a rig the driver runs on its head. Without one it joins the cluster at `address`, and no node is killed."""

    def __init__(self, folder: Path, seed: int, steps: int, address: str, rig: Rig | None = None) -> None:
        self.folder, self.address, self.rig, self.random = folder, address, rig, random.Random(seed)
        self.recipe = folder / "campaign.yaml"
        self.recipe.write_text(yaml.safe_dump(recipe(folder, steps), sort_keys=False))
        self.dealt: collections.Counter[tuple[str, str]] = collections.Counter()
        self.recoveries: dict[str, list[float]] = collections.defaultdict(list)
        self.runs = 0

    def fight(self, faults: list[tuple[str, str]]) -> None:
        """Deal every fault, over as many runs as that takes."""
        unbroken = self.folder / "unbroken"
        assert self._start(unbroken, "--workers=0", "tracking.mlflow=false").wait() == 0, self._log(unbroken)
        while faults:
            self.runs += 1
            out = self.folder / f"run-{self.runs}"
            self._run(out, faults)
            self._verify(out, unbroken)

    def _run(self, out: Path, faults: list[tuple[str, str]]) -> None:
        driver = self._start(out)
        while faults and self._await(faults[-1], out, driver):
            fault, moment = faults[-1]
            if not self._deal(fault, driver):
                continue
            dealt_at, progress = time.monotonic(), _progress(out)
            if fault in STATUS:
                if driver.wait(120) == 0:  # too late: the run had finished
                    break
                assert driver.returncode in (STATUS[fault], 128 - STATUS[fault]), self._log(out)
                progress, driver = _progress(out), self._start(out)
            self.dealt[faults.pop()] += 1
            print(f"{self.dealt.total():3}. run {self.runs}: {fault}, during {moment}")
            if faults and faults[-1][1] != "start-up":
                time.sleep(2)  # the rows that were on their way
                progress = _progress(out)
                wait_until(lambda: driver.poll() is not None or _progress(out) > progress, pause=0.05)  # noqa: B023
                self.recoveries[fault].append(time.monotonic() - dealt_at)
        assert driver.wait(600) == 0, self._log(out)

    def _await(self, planned: tuple[str, str], out: Path, driver: subprocess.Popen) -> bool:
        """Wait for the fault's moment. False if the run ends first."""
        mark, progress = self.folder / "mark", _progress(out)
        mark.unlink(missing_ok=True)
        begun = set(out.glob("checkpoints/*"))
        condition = {
            "a step": lambda: _progress(out) > progress,
            "a checkpoint write": lambda: set(out.glob("checkpoints/*")) - begun,
            "validation": mark.exists,
            "start-up": lambda: True,
        }[planned[1]]
        wait_until(lambda: driver.poll() is not None or condition())
        time.sleep(self.random.uniform(*{"a step": (0, 0.4), "start-up": (2, 9)}.get(planned[1], (0, 0))))
        return driver.poll() is None

    def _deal(self, fault: str, driver: subprocess.Popen) -> bool:
        if fault in STATUS:
            driver.send_signal({"kill the driver": signal.SIGKILL}.get(fault) or signal.Signals[fault])
            return True
        if fault == "kill a node":
            self.rig.remove(self.rig.node_with_a_worker() or self.rig.nodes[-1])
            self.rig.add(1)
            return True
        ours = (
            [process for node in self.rig.nodes for process in node.processes()]
            if self.rig
            else psutil.Process().children(True)
        )
        with contextlib.suppress(IndexError, psutil.Error):
            self.random.choice(train_workers(ours)).kill()
            return True
        return False

    def _start(self, out: Path, *options: str) -> subprocess.Popen:
        command = [sys.executable, "-m", "raytrain", "train", self.recipe, "--out", out, "--address", self.address]
        command += options or ["--workers=2"]
        with out.with_suffix(".log").open("a") as log:
            if self.rig:
                return self.rig.nodes[0].start(*command, stdout=log, stderr=log)
            return subprocess.Popen(command, stdout=log, stderr=log)

    def _log(self, out: Path) -> str:
        return out.with_suffix(".log").read_text()[-4000:]

    def _verify(self, out: Path, unbroken: Path) -> None:
        import mlflow

        result = json.loads((out / "result.json").read_text())
        assert (out / result["weights"]).read_bytes() == (unbroken / result["weights"]).read_bytes(), (
            "the weights differ"
        )
        rows, expected = (
            list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines())) for run in (out, unbroken)
        )
        assert [row["step"] for row in rows] == [row["step"] for row in expected]
        client = mlflow.MlflowClient(f"sqlite:///{self.folder}/mlflow.db")
        assert len(client.search_runs([client.get_experiment_by_name("campaign").experiment_id])) == self.runs
        assert client.get_run(result["mlflow_run_id"]).info.status == "FINISHED"
        for name in {name for row in rows for name in row} - {"step"}:
            steps = sorted(metric.step for metric in client.get_metric_history(result["mlflow_run_id"], name))
            assert steps == [row["step"] for row in rows if name in row], name
        assert not list(out.rglob("*.partial"))
        cut = out.with_suffix(".log").read_text().count("was not written to its end")
        print(
            f"run {self.runs} is bit-equal, with one value per step; {cut} of its restarts met a checkpoint cut short"
        )


def _progress(out: Path) -> int:
    """Rises whenever a row is written, a step trained again included, but not when a restart cuts the file back."""
    with contextlib.suppress(FileNotFoundError, IndexError, ValueError):
        last = (out / "metrics.jsonl").read_bytes().splitlines()[-1]
        if last not in _rows_seen:
            json.loads(last)
            _rows_seen.update((out / "metrics.jsonl").read_bytes().splitlines())
    return len(_rows_seen)


_rows_seen: set[bytes] = set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    isolate()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    rng = random.Random(arguments.seed)
    kinds = rng.choices(FAULTS, (3, 3, 1.5, 1.5, 1), k=arguments.faults)
    faults = [(kind, rng.choice(MOMENTS)) for kind in kinds]
    with tempfile.TemporaryDirectory() as folder, cluster(Path(folder), [1, 1, 1]) as rig:
        campaign = Campaign(Path(folder), arguments.seed, 120, f"{HEAD}:6379", rig)
        campaign.fight(faults)
    for fault in FAULTS:
        moments = ", ".join(f"{campaign.dealt[fault, moment]} in {moment}" for moment in MOMENTS)
        seconds = campaign.recoveries[fault]
        print(
            f"{fault}: {moments}"
            + (f"; training again after {statistics.median(seconds):.0f} s (median)" if seconds else "")
        )


if __name__ == "__main__":
    main()
