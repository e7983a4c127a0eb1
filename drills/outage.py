"""A real MLflow server is paused, goes silent, or is slow to take uploads; and S3 fails for two minutes."""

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

from benchmarks.harness import write_pictures
from drills import tracking_server
from drills.bucket import Bucket
from drills.rig import isolate, wait_until
from raytrain.formats.shapes import Shapes
from raytrain.storage import StoragePath

PORT, OUTAGE_SECONDS = 5000, 120
URI = f"http://127.0.0.1:{PORT}"
TASK = {"type": "drills.own_task:Watched", "data": {"format": "shapes"}, "size": 32, "batch": 8, "pause": 0.05}


def pause_the_server(folder: Path) -> None:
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
        return sorted(metric.step for metric in mlflow.MlflowClient(URI).get_metric_history(run_id, "train/a/loss"))

    train = [*training(folder / "recipe.yaml", folder / "run"), "cluster.cpus_per_worker=1"]
    server = tracking_server.start(folder, PORT)
    try:
        driver = subprocess.Popen(train, stdout=subprocess.DEVNULL)
        wait_until(rows, pause=0.2)
        before = speed_over(8)
        server.send_signal(signal.SIGSTOP)
        paused = speed_over(60)
        server.send_signal(signal.SIGCONT)
        print(f"{before:.0f} samples/s with the server up, {paused:.0f} while it was paused for 60 s")
        assert paused > 0.8 * before
        reached = rows()[-1]["step"]
        wait_until(lambda: reached in steps_sent(), pause=1)

        server.send_signal(signal.SIGSTOP)
        time.sleep(3)
        driver.send_signal(signal.SIGTERM)
        asked = time.monotonic()
        assert driver.wait(60) == 143
        print(f"With the server silent, the run ended {time.monotonic() - asked:.0f} s after SIGTERM")
        server.send_signal(signal.SIGCONT)

        reached, driver = rows()[-1]["step"], subprocess.Popen(train, stdout=subprocess.DEVNULL)
        wait_until(lambda: rows()[-1]["step"] > reached, pause=0.2)
        driver.send_signal(signal.SIGTERM)
        driver.wait(60)
        assert steps_sent() == [row["step"] for row in rows()]
        print("After the next resume MLflow has every step once")
    finally:
        driver.kill()
        server.send_signal(signal.SIGKILL)


def upload_slowly(folder: Path) -> None:
    import mlflow

    (folder / "delay").write_text("20")
    server = tracking_server.start(folder, PORT)
    try:
        subprocess.run(
            [*training(folder / "recipe.yaml", folder / "slow"), "steps=4"], check=True, stdout=subprocess.DEVNULL
        )
        run = mlflow.MlflowClient(URI).get_run(json.loads((folder / "slow/result.json").read_text())["mlflow_run_id"])
        assert (run.info.status, len(run.outputs.model_outputs)) == ("FINISHED", 1)
        print("With 20 s for each upload of weights, the run is FINISHED and has its model")
    finally:
        server.kill()


def lose_the_bucket(folder: Path) -> None:
    """On two Ray workers that read every image from S3 and write there. First come errors, and then no connections."""
    bucket = Bucket("drill")
    write_pictures(folder / "pictures", Shapes(format="shapes", samples=60).read().train)
    for file in folder.glob("pictures/*/*"):
        StoragePath.parse(bucket.uri(file.relative_to(folder))).write(file.read_bytes())
    task = TASK | {"data": {"format": "image_folder", "root": bucket.uri("pictures")}, "micro_batch": 4, "pause": 0.2}
    keys = {"steps": 300, "encoder": "deepsort", "tasks": {"a": task}, "every": {"checkpoint": 20}, "cache_gb": 0}
    (recipe := folder / "s3.yaml").write_text(yaml.safe_dump(keys | {"tracking": {"mlflow": False}}))
    out, log = StoragePath.parse(bucket.uri("run")), folder / "s3.log"
    with log.open("w") as printed:
        driver = subprocess.Popen(training(recipe, out.uri, 2), stdout=printed, stderr=printed)
    wait_until(lambda: any("checkpoint.json" in request for request in bucket.requests) or driver.poll(), pause=0.1)
    bucket.failure = lambda request: 503
    time.sleep(OUTAGE_SECONDS / 2)
    bucket.stop()
    time.sleep(OUTAGE_SECONDS / 2)
    bucket.failure = lambda request: None
    assert driver.poll() is None, log.read_text()
    bucket.start()
    assert driver.wait(600) == 0, log.read_text()
    assert "lost" not in log.read_text()

    subprocess.run([*training(recipe, folder / "unbroken"), "tasks.a.pause=0"], check=True, stdout=subprocess.DEVNULL)
    weights = json.loads((out / "result.json").read())["weights"]
    assert (out / weights).read() == (folder / "unbroken" / weights).read_bytes()
    assert len((out / "metrics.jsonl").read().splitlines()) == 30
    print(f"Through {OUTAGE_SECONDS} s of S3 errors the run went on, and ended bit-equal with every row")

    endless = ["steps=100000", "every.checkpoint=10000", "every.log=1", "cache_gb=1", "tracking.mlflow=true"]
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/counted.db"}
    driver = subprocess.Popen(
        [*training(recipe, bucket.uri("counted"), 2), *endless], env=environment, stdout=subprocess.DEVNULL
    )
    wait_until(StoragePath.parse(bucket.uri("counted/metrics.jsonl")).read_if_there, pause=1)
    time.sleep(15)
    bucket.requests.clear()
    time.sleep(60)
    print(f"A run on S3, with MLflow and a row for each step, made {len(bucket.requests) / 60:.1f} requests a second")
    assert len(bucket.requests) < 2 * 60, bucket.requests
    driver.send_signal(signal.SIGTERM)
    assert driver.wait(60) == 143


def training(recipe: Path, out: object, workers: int = 0) -> list:
    return [sys.executable, "-m", "raytrain", "train", recipe, f"--workers={workers}", "--out", out]


def main() -> None:
    isolate()
    os.environ.update(MLFLOW_TRACKING_URI=URI, MLFLOW_DISABLE_TELEMETRY="true", AWS_EC2_METADATA_DISABLED="true")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["RAYTRAIN_CACHE"] = str(folder / "cache")
        (folder / "recipe.yaml").write_text(
            yaml.safe_dump({"steps": 10**5, "encoder": "deepsort", "tasks": {"a": TASK}})
        )
        pause_the_server(folder)
        upload_slowly(folder)
        lose_the_bucket(folder)


if __name__ == "__main__":
    main()
