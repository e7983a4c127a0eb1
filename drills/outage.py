"""A real MLflow server is paused for 60 s during a run, and later goes for good."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from drills.rig import BIN, isolate, wait_until

URI = "http://127.0.0.1:5000"
TASK = {"type": "drills.own_task:Watched", "data": {"format": "shapes"}, "size": 32, "batch": 8, "pause": 0.05}


def start_server(folder: Path) -> subprocess.Popen:
    import requests

    def answers() -> bool:
        try:
            return requests.get(f"{URI}/health", timeout=2).ok
        except requests.RequestException:
            return False

    command = [BIN / "mlflow", "server", "--backend-store-uri", f"sqlite:///{folder}/server.db", "--workers=1"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, cwd=folder, start_new_session=True, **quiet)
    wait_until(answers, pause=0.5)
    return server


def rehearse(folder: Path) -> None:
    import mlflow

    def rows() -> list[dict]:
        file = folder / "run/metrics.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def speed_over(seconds: float) -> float:
        before = len(rows())
        time.sleep(seconds)
        return statistics.median(row["speed/samples_per_second"] for row in rows()[before:])

    def steps_sent() -> list[int]:
        run_id = json.loads((folder / "run/mlflow.json").read_text())["run_id"]
        return sorted(each.step for each in mlflow.MlflowClient(URI).get_metric_history(run_id, "train/a/loss"))

    (folder / "recipe.yaml").write_text(yaml.safe_dump({"steps": 10**5, "encoder": "deepsort", "tasks": {"a": TASK}}))
    train = [sys.executable, "-m", "raytrain", "train", folder / "recipe.yaml", "--workers=0", "--out", folder / "run"]
    train.append("cluster.cpus_per_worker=1")
    server = start_server(folder)
    try:
        driver = subprocess.Popen(train, stdout=subprocess.DEVNULL)
        wait_until(rows, pause=0.2)
        before = speed_over(8)
        os.killpg(server.pid, signal.SIGSTOP)
        paused = speed_over(60)
        os.killpg(server.pid, signal.SIGCONT)
        print(f"{before:.0f} samples/s with the server up, {paused:.0f} while it was paused for 60 s")
        assert paused > 0.8 * before
        reached = rows()[-1]["step"]
        wait_until(lambda: reached in steps_sent(), pause=1)

        os.killpg(server.pid, signal.SIGSTOP)
        time.sleep(3)
        driver.send_signal(signal.SIGTERM)
        asked = time.monotonic()
        assert driver.wait(60) == 143
        print(f"With the server silent, the run ended {time.monotonic() - asked:.0f} s after SIGTERM")
        os.killpg(server.pid, signal.SIGCONT)

        reached, driver = rows()[-1]["step"], subprocess.Popen(train, stdout=subprocess.DEVNULL)
        wait_until(lambda: rows()[-1]["step"] > reached, pause=0.2)
        driver.send_signal(signal.SIGTERM)
        driver.wait(60)
        assert steps_sent() == [row["step"] for row in rows()]
        print("After the next resume MLflow has every step once")
    finally:
        driver.kill()
        os.killpg(server.pid, signal.SIGKILL)


def main() -> None:
    isolate()
    os.environ.update(MLFLOW_TRACKING_URI=URI, MLFLOW_DISABLE_TELEMETRY="true")
    with tempfile.TemporaryDirectory() as folder:
        rehearse(Path(folder))


if __name__ == "__main__":
    main()
