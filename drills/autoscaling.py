"""Jobs under Ray's own autoscaler, on a head without CPUs and workers from zero.

Its nodes are processes on this machine, from Ray's provider for tests. The data is a folder of `flowers17`'s layout, or
generated pictures.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import yaml

from benchmarks.harness import write_pictures
from drills.rig import isolate, ray_environment, train_workers, wait_until
from raytrain.formats.shapes import Shapes

HEAD_ID = "f" * 51 + "00000"
STORE = {"object_store_memory": 150 << 20}
NODE_TYPES = {"cpu": {"CPU": 1, **STORE}, "gpu": {"CPU": 4, "GPU": 1, **STORE}}
COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, folder / "autoscaling.yaml"
        self.limit()
        fake = {"RAY_FAKE_CLUSTER": "1", "RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
        fake |= {"RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        start = ["ray", "start", "--head", "--num-cpus=0", f"--autoscaling-config={self.config}"]
        sizes = [f"--object-store-memory={STORE['object_store_memory']}", "--disable-usage-stats"]
        with (folder / "start.log").open("w") as log:
            subprocess.run([*start, *sizes], env=os.environ | fake, stdout=log, stderr=log, check=True)
        from ray.job_submission import JobSubmissionClient

        self.jobs = JobSubmissionClient("http://127.0.0.1:8265")

    def limit(self, idle_minutes: float = 5, **most: int) -> None:
        """The most nodes of each type. The autoscaler reads its file anew at every poll."""
        node_types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
        for name, resources in NODE_TYPES.items():
            node_types[name] = {"resources": resources, "node_config": {}, "max_workers": most.get(name, 0)}
        provider = {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "head_node_id": HEAD_ID,
            **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
            "launch_multiple": True,
        }
        config = {"cluster_name": "drill", "provider": provider, "auth": {}, "max_workers": sum(most.values())}
        config |= {"head_node_type": "ray.head.default", "available_node_types": node_types}
        config |= {"file_mounts": {}, "cluster_synced_files": [], "file_mounts_sync_continuously": False}
        config |= {"idle_timeout_minutes": idle_minutes, **{f"{name}_commands": [] for name in COMMANDS}}
        self.config.with_suffix(".new").write_text(yaml.safe_dump(config))
        self.config.with_suffix(".new").replace(self.config)

    def nodes(self) -> list[str]:
        """The types of the live workers."""
        from ray.util.state import list_nodes

        live = [node for node in list_nodes() if node.state == "ALIVE" and not node.is_head_node]
        return sorted("gpu" if "GPU" in node.resources_total else "cpu" for node in live)

    def back_to_zero(self, **most: int) -> None:
        self.limit()
        wait_until(lambda: not self.nodes(), pause=0.5)
        self.limit(**most)

    def submit(self, *arguments: object) -> "Job":
        job_id = f"job-{time.monotonic_ns()}"
        # No --working-dir: these nodes share one disk, and each new one would delete the others' copy.
        submit = ["ray", "job", "submit", "--no-wait", "--submission-id", job_id, "--"]
        paths = [self.folder / "project" / word if str(word).endswith(".yaml") else word for word in arguments]
        subprocess.run([*submit, "python", "-m", "raytrain", *map(str, paths)], check=True, capture_output=True)
        return Job(self, job_id)


class Job:
    def __init__(self, cluster: Cluster, job_id: str) -> None:
        self.jobs, self.id = cluster.jobs, job_id

    def logs(self) -> str:
        return self.jobs.get_job_logs(self.id)

    def await_line(self, text: str, count: int = 1) -> None:
        def is_there() -> bool:
            has_ended = self.jobs.get_job_status(self.id).is_terminal()
            is_logged = self.logs().count(text) >= count
            assert is_logged or not has_ended, self.logs()
            return is_logged

        wait_until(is_there, 600, pause=0.5)

    def end(self, exit_status: int = 0) -> str:
        wait_until(lambda: self.jobs.get_job_status(self.id).is_terminal(), 600, pause=0.5)
        assert self.jobs.get_job_info(self.id).driver_exit_code == exit_status, self.logs()
        return self.logs()


def write_project(folder: Path, data: Path) -> None:
    (project := folder / "project").mkdir()
    task = {"type": "own_task:Held", "data": {"format": "image_folder", "root": str(data)}, "size": 32}
    recipe = {
        "steps": 60,
        "encoder": "deepsort",
        "tasks": {"kind": task | {"batch": 12, "micro_batch": 4, "hold": str(folder / "hold")}},
        "every": {"log": 1, "checkpoint": 4},
        "tracking": {"mlflow": False},
        "cluster": {"cpus_per_worker": 1},
    }
    sweep = {"recipe": "recipe.yaml", "space": {"optimizer.lr": {"loguniform": [1e-4, 1e-2]}}, "trials": 4}
    for name, keys in (("recipe", recipe), ("sweep", sweep)):
        (project / f"{name}.yaml").write_text(yaml.safe_dump(keys))
    (project / "own_task.py").write_text(Path(__file__).with_name("own_task.py").read_text())


@contextlib.contextmanager
def slowed(folder: Path) -> Iterator[None]:
    """Training crawls while inside, so that a run of few steps outlasts whatever is done to it."""
    (folder / "hold").touch()
    yield
    (folder / "hold").unlink()


def train_through_a_loss(cluster: Cluster, loses_a_node: bool) -> None:
    folder, rows = cluster.folder, cluster.folder / "run/metrics.jsonl"

    def await_steps() -> None:
        seen = set(rows.read_text().splitlines()) if rows.exists() else set()
        wait_until(lambda: rows.exists() and set(rows.read_text().splitlines()) - seen, pause=0.2)

    cluster.limit(cpu=1)
    with slowed(folder):
        job, submitted = (
            cluster.submit("train", "recipe.yaml", "--workers=1:3", f"--out={folder}/run"),
            time.monotonic(),
        )
        job.await_line("Workers: 1, on CPU")
        assert "its autoscaler cannot add one" in job.logs()
        await_steps()
        print(f"From no workers to the first step: {time.monotonic() - submitted:.0f} s")

        cluster.limit(cpu=3)
        raised = time.monotonic()
        job.await_line("Workers: 3")
        await_steps()
        print(f"The limit rose to 3 nodes; 3 workers trained after {time.monotonic() - raised:.0f} s")

        if loses_a_node:
            kill_a_node()
            killed = time.monotonic()
            job.await_line("A worker was lost")
            job.await_line("Workers: 3", 2)
            await_steps()
            print(f"A node was killed; 3 workers trained again after {time.monotonic() - killed:.0f} s")
    job.end()
    alone = [sys.executable, "-m", "raytrain", "train", "recipe.yaml", "--workers=0", f"--out={folder}/alone"]
    subprocess.run(alone, cwd=folder / "project", check=True, stdout=subprocess.DEVNULL)
    weights = json.loads((folder / "run/result.json").read_text())["weights"]
    assert (folder / "run" / weights).read_bytes() == (folder / "alone" / weights).read_bytes()
    print("The job finished, bit-equal to a run on one worker")


def kill_a_node() -> None:
    raylet = train_workers(psutil.process_iter())[0].parent()
    for process in (raylet, *raylet.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)


def ask_for_gpus(cluster: Cluster) -> None:
    """The nodes only declare their GPUs, so the job ends at the workers' first look for one."""
    cluster.back_to_zero(cpu=2, gpu=2)
    logs = cluster.submit("train", "recipe.yaml", "--workers=1:3", f"--out={cluster.folder}/on-gpus").end(2)
    assert "Workers: 1, on GPU" in logs and "declares a GPU, but torch finds none" in logs, logs
    assert set(cluster.nodes()) == {"gpu"}, cluster.nodes()
    print("Where the autoscaler has GPU nodes, the job asked for those alone")


def ask_for_too_much(cluster: Cluster) -> None:
    cluster.back_to_zero(cpu=2)
    too_many = ("recipe.yaml", "--workers=3", "cluster.gpus_per_worker=0", f"--out={cluster.folder}/never")
    assert "3 workers with 1 CPU each can never be scheduled" in cluster.submit("train", *too_many).end(2)
    assert not cluster.nodes()
    print("More workers than the autoscaler may add were refused, and no node was started")


def sweep_and_predict(cluster: Cluster, data: Path) -> None:
    folder = cluster.folder
    cluster.back_to_zero(cpu=1)
    with slowed(folder):
        job = cluster.submit("tune", "sweep.yaml", f"--out={folder}/sweep")
        wait_until(lambda: list(folder.glob("sweep/trials/*/metrics.jsonl")), pause=0.5)
        cluster.limit(cpu=3)
        wait_until(lambda: len(list(folder.glob("sweep/trials/*/metrics.jsonl"))) == 3, pause=0.5)
        assert not list(folder.glob("sweep/trials/*/result.json"))
    job.end()
    trials = json.loads((folder / "sweep/result.json").read_text())["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 4
    print("A sweep started from zero, and grew to 3 trials at a time")

    cluster.back_to_zero(cpu=2)
    job = cluster.submit("predict", folder / "run", data, "--workers=2", f"--out={folder}/found")
    assert "Predicted" in job.end()
    assert cluster.nodes() == ["cpu", "cpu"]
    print("`predict` started from zero")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="an image folder")
    parser.add_argument("--short", action="store_true", help="only growth from zero, and the request for GPUs")
    arguments = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        variables = ray_environment(folder) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": name}
        os.environ.clear()
        os.environ.update(variables, RAYTRAIN_CACHE=f"{name}/cache")
        data = arguments.data.resolve() if arguments.data else folder / "pictures"
        if not arguments.data:
            write_pictures(data, Shapes(format="shapes", samples=60).read().train)
        write_project(folder, data)
        cluster = Cluster(folder)
        try:
            train_through_a_loss(cluster, loses_a_node=not arguments.short)
            ask_for_gpus(cluster)
            if not arguments.short:
                ask_for_too_much(cluster)
                sweep_and_predict(cluster, data)
        except BaseException:
            for job in cluster.jobs.list_jobs():
                print(job.entrypoint, cluster.jobs.get_job_logs(job.submission_id)[-3000:] if job.submission_id else "")
            raise


if __name__ == "__main__":
    main()
