"""`ray job submit` on three nodes: from S3 to S3 through a lost node, a drain, growth and a stop; and local paths."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.harness import write_pictures
from drills.bucket import Bucket
from drills.rig import BRIDGE, HEAD, Node, Rig, cluster, isolate, wait_until
from raytrain.formats.shapes import Shapes
from raytrain.storage import StoragePath

S3 = {
    "AWS_ENDPOINT_URL": f"http://{BRIDGE}:9000",
    "AWS_ACCESS_KEY_ID": "drill",
    "AWS_SECRET_ACCESS_KEY": "drill",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
BUCKET = "s3://drill/{}?region=us-east-1"
RECIPE = {
    "steps": 110,
    "encoder": "deepsort",
    "tasks": {
        "shape": {
            "type": "own_task:Watched",
            "data": {"format": "image_folder", "root": BUCKET.format("pictures")},
            "size": 32,
            "batch": 8,
            "micro_batch": 4,
            "pause": 0.08,
            "mining": {"schedule": "smooth", "step": 200},
        }
    },
    "every": {"log": 2, "checkpoint": 10, "validate": 50},
}


class Job:
    def __init__(self, head: Node, project: Path, *arguments: str) -> None:
        self.head, self.id = head, f"job-{time.monotonic_ns()}"
        submit = ["ray", "job", "submit", "--no-wait", "--submission-id", self.id, "--working-dir", ".", "--"]
        head.run(*submit, "python", "-m", "raytrain", *arguments, folder=project)

    def logs(self) -> str:
        files = Path(f"/proc/{self.head.holder.pid}/root/mnt/ray").glob(f"session_2*/logs/job-driver-{self.id}.log")
        return "".join(file.read_text() for file in files)

    def await_line(self, text: str, count: int = 1) -> None:
        def is_there() -> bool:
            assert text == "error:" or "error:" not in self.logs().lower(), self.logs()
            return self.logs().count(text) >= count

        wait_until(is_there, pause=0.2)

    def status(self) -> str:
        def ended() -> str | None:
            printed = self.head.run("ray", "job", "status", self.id, check=False).lower()
            return next((word for word in ("succeeded", "failed", "stopped") if word in printed), None)

        return wait_until(ended, pause=2)


def through_failures(rig: Rig, project: Path, folder: Path) -> None:
    head, out = rig.nodes[0], StoragePath.parse(BUCKET.format("run"))
    arguments = ("train", "recipe.yaml", "--workers", "1:2", "--out", out.uri)

    def await_rows(count: int = 6) -> None:
        seen = set((out / "metrics.jsonl").read_if_there().splitlines())
        wait_until(lambda: len(set((out / "metrics.jsonl").read_if_there().splitlines()) - seen) >= count, pause=0.3)

    job = Job(head, project, *arguments)
    job.await_line("Workers: 2")
    await_rows()
    rig.remove(rig.node_with_a_worker(), silently=True)
    lost_at = time.monotonic()
    job.await_line("A worker was lost")
    await_rows(1)
    print(f"A node vanished; training again after {time.monotonic() - lost_at:.0f} s")

    leaving = rig.node_with_a_worker()
    listed = json.loads(head.run("ray", "list", "nodes", "--format=json", f"--filter=node_ip={leaving.address}"))
    node_id = listed[0]["node_id"]
    reason = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "drill"]
    head.run("ray", "drain-node", "--address", f"{HEAD}:6379", "--node-id", node_id, *reason)
    job.await_line("Workers: 1")
    assert job.logs().count("A worker was lost") == 1, job.logs()
    await_rows(1)
    print("A node was drained; the run saved and went on with 1 worker")
    rig.remove(leaving)

    rig.add(1)
    job.await_line("Workers: 2", 3)
    await_rows(2)
    print("A node joined; the run grew to 2 workers")

    head.run("ray", "job", "stop", job.id)
    assert job.status() == "stopped"
    assert mlflow_statuses(folder) == ["KILLED"]
    last_row = json.loads((out / "metrics.jsonl").read().splitlines()[-1])
    saved = max(int(path.name[5:]) for path in (out / "checkpoints").children() if (path / "checkpoint.json").is_file())
    assert saved >= last_row["step"]
    print(f"`ray job stop` saved step {saved}")

    (project / "changed.txt").touch()  # so that Ray unpacks the project under another path
    job = Job(head, project, "resume", out.uri)
    job.await_line("Finished at step")
    assert job.status() == "succeeded"
    assert f"from step {saved}" in head.run("ray", "job", "logs", job.id)
    assert mlflow_statuses(folder) == ["FINISHED"]
    alone = [sys.executable, "-m", "raytrain", "train", "recipe.yaml", "--workers=0", f"--out={folder}/alone"]
    subprocess.run(
        [*alone, "tracking.mlflow=false", "tasks.shape.pause=0"], cwd=project, check=True, stdout=subprocess.DEVNULL
    )
    weights = json.loads((out / "result.json").read())["weights"]
    assert (out / weights).read() == (folder / "alone" / weights).read_bytes()
    print("The job finished, bit-equal to a run on one worker")


def with_local_paths(rig: Rig, project: Path, folder: Path) -> None:
    head = rig.nodes[0]
    head.run("cp", "-r", folder / "pictures", "/mnt/pictures")
    short = ("recipe.yaml", "steps=4", "tracking.mlflow=false", "tasks.shape.data.root=/mnt/pictures", "--workers=2")
    job = Job(head, project, "train", *short, "--out=/mnt/run")
    job.await_line("error:")
    assert "--out /mnt/run cannot be seen from the node" in job.logs()
    assert job.status() == "failed"
    job = Job(head, project, "train", *short, f"--out={folder}/shipped")
    job.await_line("Finished at step 4")
    assert "shipped with the job" in job.logs()
    print("A local --out was refused, and small local data was shipped")

    sweep = {
        "recipe": "recipe.yaml",
        "space": {"optimizer.lr": {"loguniform": [1e-4, 1e-2]}},
        "trials": 2,
        "scheduler": "pbt",
    }
    (project / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    job = Job(head, project, "tune", "sweep.yaml", "steps=8", "every.validate=4", "--out", BUCKET.format("sweep"))
    job.await_line("Best by")
    assert job.status() == "succeeded"
    assert "failed" not in job.logs()
    print("A sweep of the user's own task ran from S3 to S3")


def mlflow_statuses(folder: Path) -> list[str]:
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    return [run.info.status for run in client.search_runs([client.get_experiment_by_name("recipe").experiment_id])]


def main() -> None:
    isolate()
    os.environ.update(S3, MLFLOW_DISABLE_TELEMETRY="true")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rig = stack.enter_context(cluster(folder, [1, 1, 1], {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}))
        stack.callback(Bucket("drill", BRIDGE, 9000).stop)
        write_pictures(folder / "pictures", Shapes(format="shapes", samples=60).read().train)
        for file in folder.glob("pictures/*/*"):
            StoragePath.parse(BUCKET.format(file.relative_to(folder))).write(file.read_bytes())
        (project := folder / "project").mkdir()
        (project / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
        shutil.copy(Path(__file__).with_name("own_task.py"), project)
        through_failures(rig, project, folder)
        with_local_paths(rig, project, folder)


if __name__ == "__main__":
    main()
