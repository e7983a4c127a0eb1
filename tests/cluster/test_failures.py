"""Faults, object storage, and what a local run exposes."""

import contextlib
import errno
import ipaddress
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import yaml
from helpers import differing, finish, image_folder, recipe, rows, start, task, train, weights

import raytrain
from drills.faults import Campaign
from raytrain import InputError, TrainingError
from raytrain.cluster.scratch import scratch
from raytrain.folders.control import Control
from raytrain.folders.run import RunFolder
from raytrain.folders.run_writer import RunWriter
from raytrain.storage import StoragePath

ROOT = Path(__file__).parents[2]

# Loaded by every Python process of a run: a look-up or connection that would leave the machine is noted, and not made.
NO_WAY_OUT = """
import os, sys
def refuse(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0] if event == "socket.connect" else None
    if isinstance(host, str) and len(host) > 1 and not host.startswith(("127.", "::1", "localhost")):
        with open(os.environ["ATTEMPTS"], "a") as file:
            print(host, file=file)
        raise OSError("no way out")
sys.addaudithook(refuse)
"""


@pytest.mark.slow
def test_a_short_campaign_of_faults(cluster, tmp_path, mlflow_client):
    import ray

    campaign = Campaign(tmp_path, 0, 40, ray.get_runtime_context().gcs_address)
    campaign.fight([("SIGTERM", "a step"), ("kill a worker", "validation"), ("kill the driver", "a checkpoint write")])
    assert campaign.dealt.total() == 3


# As from a notebook that has imported Ray already, and with a release whose API server cannot be left out.
WITHOUT_THE_HOOK = """
import ray
from raytrain.cli.main import main
from raytrain.cluster import compat
private = compat._private
compat._private = lambda name: private(name.replace(":Node", ":NoSuchClass"))
main()
"""


@pytest.fixture
def watched_environment(tmp_path):
    """Variables with which a process notes in `tmp_path / "attempts"` what it tried to reach."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.skip("runs only in a network namespace with nothing but loopback")
    (tmp_path / "sitecustomize.py").write_text(NO_WAY_OUT)
    isolation = {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path), "ATTEMPTS": str(tmp_path / "attempts")}
    return {name: os.environ[name] for name in ("PATH", "RAYTRAIN_CACHE", "RAY_worker_niceness")} | isolation


@pytest.mark.slow
@pytest.mark.parametrize("program", [("-m", "raytrain"), ("-c", WITHOUT_THE_HOOK)], ids=["command", "no hook"])
def test_a_default_local_run_stays_local_and_leaves_nothing_behind(
    tmp_path, mlflow_client, watched_environment, program
):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe(steps=40, tracking={"mlflow": True})))
    # Apart from other tests' folders, and short enough for Ray's sockets.
    scratch = tempfile.mkdtemp(prefix="", dir="/tmp")
    variables = watched_environment | {"RAY_TMPDIR": scratch}
    process = start(
        "train", tmp_path / "recipe.yaml", "--workers", 2, "--out", tmp_path / "run", program=program, env=variables
    )
    children, listening = set(), set()
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            children |= {psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)}
        pids = {child.pid for child in children}
        listening |= {link.laddr for link in psutil.net_connections() if link.status == "LISTEN" and link.pid in pids}
        time.sleep(0.3)
    status, output, errors = finish(process)
    assert (status, errors) == (0, "")
    assert "INFO" not in output
    assert len(listening) > 5
    addresses = {ipaddress.ip_address(listener.ip.removeprefix("::ffff:")) for listener in listening}
    assert [address for address in addresses if not address.is_loopback] == []
    assert not (tmp_path / "attempts").exists()
    assert [child for child in psutil.wait_procs(children, 5)[1] if child.status() != psutil.STATUS_ZOMBIE] == []
    assert os.listdir(scratch) == []
    os.rmdir(scratch)


@pytest.mark.slow
def test_rays_look_up_of_the_cloud_provider_would_be_noticed(tmp_path, watched_environment):
    look_up = "from ray._common.usage.usage_lib import get_cloud_from_metadata_requests as look_up; look_up()"
    subprocess.run([sys.executable, "-c", look_up], env=watched_environment, check=True)
    assert "169.254.169.254" in (tmp_path / "attempts").read_text()


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    keys = recipe(every={"checkpoint": 2})
    unbroken, fsync = weights(train(tmp_path / "unbroken", keys)), os.fsync

    def fill_up(descriptor):
        if list(tmp_path.glob("run/checkpoints/step-00000004/training*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(TrainingError, match=r"No space left on device\. The last whole checkpoint is safe"):
            train(tmp_path / "run", keys)
    assert raytrain.inspect(tmp_path / "run", quiet=True).checkpoints == [2]
    assert not list(tmp_path.rglob("*.partial"))
    assert not differing(weights(raytrain.resume(tmp_path / "run", quiet=True)), unbroken)


def test_checkpoints_by_time(tmp_path):
    train(
        tmp_path,
        recipe({"a": task("probes:Probe", pause=0.03)}, every={"checkpoint_seconds": 0.02}, keep_checkpoints=9),
    )
    assert raytrain.inspect(tmp_path, quiet=True).checkpoints == [1, 2, 3, 4, 5, 6]


def test_workers_that_outlive_their_turn_cannot_write(tmp_path):
    run = RunFolder(StoragePath.parse(tmp_path))
    with RunWriter(run, Control(run).new_attempt(), 1).opened() as journal:
        journal.rewind()
        Control(run).new_attempt()
        with pytest.raises(TrainingError, match="another process has taken over"):
            journal.log({"step": 1}, {})
            journal.flush()
    assert rows(tmp_path) == []


def test_a_killed_process_s_temporary_folder_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "raytrain-stale").mkdir()
    (tmp_path / "raytrain-stale/in-use").touch()
    with scratch() as in_use:
        for lock in tmp_path.glob("*/in-use"):
            os.utime(lock, (0, 0))
        with scratch() as other:
            assert set(tmp_path.iterdir()) == {in_use, other}
    assert not list(tmp_path.iterdir())


def test_a_job_does_not_write_into_the_copy_that_ray_deletes(tmp_path, monkeypatch):
    first, second = (tmp_path / f"working_dir_files/_ray_pkg_{name}" for name in "ab")
    for folder in (first, second):
        image_folder(folder / "pets")
    keys = recipe({"a": task("classification", data={"format": "image_folder", "root": "pets"})})
    monkeypatch.chdir(first)
    with pytest.raises(InputError, match="which Ray deletes"):
        train("run", keys)
    train(tmp_path / "run", keys)
    monkeypatch.chdir(second)
    first.rename(tmp_path / "deleted")
    assert train(tmp_path / "run", keys, ["steps=7"]).step == 7
