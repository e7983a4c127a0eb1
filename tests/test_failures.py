"""Faults, object storage, and what a local run exposes."""

import contextlib
import errno
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import yaml
from helpers import differing, finish, image_folder, recipe, rows, start, task, train, weights
from safetensors.torch import load

import raytrain
from drills.faults import Campaign
from raytrain import InputError, TrainingError
from raytrain.cluster import resources
from raytrain.cluster.nodes import Node
from raytrain.cluster.scratch import scratch
from raytrain.recipe.loading import load_recipe
from raytrain.storage import Place
from raytrain.tracking import locking
from raytrain.tracking.control import Control
from raytrain.tracking.journal import FolderJournal
from raytrain.tracking.run_folder import RunFolder

ROOT = Path(__file__).parent.parent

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


def test_a_short_campaign_of_faults(cluster, tmp_path, mlflow_client):
    import ray

    campaign = Campaign(tmp_path, 0, 40, ray.get_runtime_context().gcs_address)
    campaign.fight([("SIGTERM", "a step"), ("kill a worker", "validation"), ("kill the driver", "a checkpoint write")])
    assert campaign.dealt.total() == 3


def test_a_default_local_run_stays_local_and_leaves_nothing_behind(tmp_path, mlflow_client):
    if [name for name, each in psutil.net_if_stats().items() if each.isup] != ["lo"]:
        pytest.skip("runs only in a network namespace with nothing but loopback")
    (tmp_path / "sitecustomize.py").write_text(NO_WAY_OUT)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe(steps=40, tracking={"mlflow": True})))
    own = {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path), "ATTEMPTS": str(tmp_path / "attempts")}
    variables = {name: os.environ[name] for name in ("PATH", "RAYTRAIN_CACHE")} | own
    # Apart from other tests' folders, and short enough for Ray's sockets.
    scratch = variables["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="", dir="/tmp")
    process = start("train", tmp_path / "recipe.yaml", "--workers", 2, "--out", tmp_path / "run", env=variables)
    children, listening = set(), set()
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            children |= {psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)}
        pids = {each.pid for each in children}
        listening |= {each.laddr for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in pids}
        time.sleep(0.3)
    status, output, errors = finish(process)
    assert (status, errors) == (0, "")
    assert "INFO" not in output
    assert len(listening) > 5
    addresses = {ipaddress.ip_address(each.ip.removeprefix("::ffff:")) for each in listening}
    assert [each for each in addresses if not each.is_loopback] == []
    assert not (tmp_path / "attempts").exists()
    assert [each for each in psutil.wait_procs(children, 5)[1] if each.status() != psutil.STATUS_ZOMBIE] == []
    assert os.listdir(scratch) == []
    os.rmdir(scratch)

    look_up = "from ray._common.usage.usage_lib import get_cloud_from_metadata_requests as look_up; look_up()"
    subprocess.run([sys.executable, "-c", look_up], env=variables, check=True)
    assert "169.254.169.254" in (tmp_path / "attempts").read_text()  # so the look-up would have been seen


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
    run = RunFolder(Place.parse(tmp_path))
    with FolderJournal(run, Control(run).new_turn(), 1).opened() as journal:
        journal.rewind()
        Control(run).new_turn()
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


def test_without_its_mlflow_server_a_run_finishes_and_later_catches_up(tmp_path, mlflow_client, monkeypatch, capsys):
    with socket.socket() as unused, monkeypatch.context() as patch:
        unused.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{unused.getsockname()[1]}")
        result = raytrain.train(recipe(tracking={"mlflow": True}), workers=0, out=tmp_path / "run")
    printed = capsys.readouterr().out
    assert (result.step, result.mlflow_run_id) == (6, None)
    assert "MLflow is not up to date" in printed
    assert "hunter2" not in printed
    run_id = raytrain.resume(tmp_path / "run", quiet=True).mlflow_run_id
    assert [each.step for each in mlflow_client.get_metric_history(run_id, "train/shape/loss")] == [2, 4, 6]


@pytest.fixture
def bucket(monkeypatch):
    """Makes URIs, with credentials in them, on a local S3 server."""
    import boto3
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(locking, "_BEAT_SECONDS", 0.2)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host = "{}:{}".format(*server.get_host_and_port())
    boto3.client(
        "s3", "us-east-1", endpoint_url=f"http://{host}", aws_access_key_id="me", aws_secret_access_key="-"
    ).create_bucket(Bucket="mine")
    yield lambda path: f"s3://me:hunter2@mine/{path}?scheme=http&region=us-east-1&endpoint_override={host}"
    server.stop()


def test_from_s3_to_s3_without_leaking_credentials(tmp_path, bucket, mlflow_client, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_client.tracking_uri)
    keys = recipe(
        {"a": task("classification", data=image_folder(tmp_path / "pets"))}, every={"log": 1, "checkpoint": 3}
    )
    expected = weights(train(tmp_path / "local", keys))
    for file in tmp_path.glob("pets/*/*"):
        Place.parse(bucket(file.relative_to(tmp_path))).write(file.read_bytes())
    out, overrides = Place.parse(bucket("run")), {"tasks.a.data.root": bucket("pets"), "tracking.mlflow": True}
    raytrain.train(keys, overrides, workers=0, out=out.uri)
    (out / "checkpoints/step-00000006/checkpoint.json").remove()
    result = raytrain.train(keys, overrides, workers=0, out=out.uri)
    assert not differing(load((out / result.weights).read()), expected)
    assert len((out / "metrics.jsonl").read().splitlines()) == 6
    printed = capsys.readouterr().out
    assert "from step 3" in printed
    stored = [out.at(path).read() for path in out.files()] + [(tmp_path / "mlflow.db").read_bytes(), printed.encode()]
    assert b"s3://mine/pets" in (out / "recipe.yaml").read()
    assert not [content for content in stored if b"hunter2" in content]
    with pytest.raises(InputError, match=r"root s3://mine/nowhere\?"):
        raytrain.check(keys, {"tasks.a.data.root": bucket("nowhere")})


def test_one_writer_per_folder_on_s3_and_a_killed_one_is_outwaited(bucket):
    folder = Place.parse(bucket("run"))
    (folder / ".lock").write(b"left by a kill")
    with locking.locked(folder), pytest.raises(InputError, match="another process"), locking.locked(folder):
        pass
    assert not (folder / ".lock").is_file()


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


@pytest.mark.parametrize(
    ("workers", "nodes", "expected"),
    [
        ("1:8", [Node(0, 0), Node(8, 1), Node(8, 1), Node(16, 0)], ((1, 2, 4, 8), 2, 1)),
        ("3:7", [Node(32, 4)], ((4,), 2, 1)),
        (None, [Node(32, 4)], ((4,), 2, 1)),
        (2, [Node(8, 0), Node(8, 0)], ((2,), 6, 0)),
        (2, [Node(2, 0)], ((2,), 1, 0)),
    ],
)
def test_requests_fit_the_batch_and_the_nodes(monkeypatch, workers, nodes, expected):
    for name in ("largest_cluster", "live_nodes"):
        monkeypatch.setattr(resources, name, lambda: nodes)
    request = resources.shared_request(load_recipe(recipe(), {"cluster.workers": workers}))
    assert (request.counts, request.cpus, request.gpus) == expected


@pytest.mark.parametrize("workers", ["0:2", "4:2", "two", "1:2:3", -1])
def test_a_bad_range_of_workers(workers):
    with pytest.raises(InputError, match=r"cluster\.workers: expected a number of workers or a range"):
        load_recipe(recipe(), {"cluster.workers": workers})


def test_the_cluster_file_passes_rays_schema_and_opens_nothing():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert "0.0.0.0" not in str(config)
    assert "nightly" not in str(config)
    import ray

    assert f"ray=={ray.__version__}" in str(config["worker_setup_commands"])
    assert (
        yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]["rayVersion"]
        == ray.__version__
    )
