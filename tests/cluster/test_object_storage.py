"""Runs and files on a real S3 server that fails at times, and other stores' URIs."""

import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import differing, image_folder, recipe, task, train, weights
from safetensors.torch import load

import raytrain
from drills.bucket import Bucket
from raytrain import InputError, TrainingError, object_store
from raytrain.errors import redact
from raytrain.folders import lock
from raytrain.storage import StoragePath

# pyarrow repeats a request with status 503 for 6 s by itself, and gives up at once on this one.
BUSY = 409


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.3)
    server = Bucket("mine")
    yield server
    server.stop()


def pets_in(bucket, tmp_path, **keys):
    """A recipe, and what it ends with on a local disk."""
    local = recipe({"a": task("classification", data=image_folder(tmp_path / "pets"))}, **keys)
    for file in tmp_path.glob("pets/*/*"):
        StoragePath.parse(bucket.uri(file.relative_to(tmp_path))).write(file.read_bytes())
    remote = task("classification", data={"format": "image_folder", "root": bucket.uri("pets")})
    return recipe({"a": remote}, **keys), weights(train(tmp_path / "local", local))


def test_from_s3_to_s3_without_leaking_credentials(tmp_path, bucket, mlflow_client, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_client.tracking_uri)
    keys, expected = pets_in(bucket, tmp_path, every={"log": 1, "checkpoint": 3})
    out, overrides = StoragePath.parse(bucket.uri("run")), {"tracking.mlflow": True}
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
        raytrain.check(keys, {"tasks.a.data.root": bucket.uri("nowhere")})


def test_one_writer_per_folder_and_a_killed_one_is_outwaited(bucket):
    folder = StoragePath.parse(bucket.uri("run"))
    (folder / ".lock").write(b"left by a kill")
    with lock.locked(folder), pytest.raises(InputError, match="another process"), lock.locked(folder):
        pass
    assert not (folder / ".lock").is_file()


def test_a_run_in_which_each_kind_of_request_fails_once_ends_bit_equal(tmp_path, bucket, monkeypatch):
    keys, expected = pets_in(bucket, tmp_path, cache_gb=0)
    keys["tasks"]["a"]["data"]["skip_unreadable"] = True  # which must not leave out an image for the store's fault
    failed, lock = set(), threading.Lock()

    def fail_the_first(request):
        with lock:
            kind = request.method, request.path.rpartition(".")[2] if "." in request.path else "folder"
            return None if kind in failed else failed.add(kind) or BUSY

    bucket.failure = fail_the_first
    result = train(bucket.uri("run"), keys)
    assert {("GET", "png"), ("PUT", "jsonl"), ("PUT", "safetensors"), ("GET", "folder")} <= failed
    assert not differing(load((StoragePath.parse(bucket.uri("run")) / result.weights).read()), expected)


def test_an_outage_that_lasts_is_no_fault_of_the_images(tmp_path, bucket, monkeypatch):
    keys, _ = pets_in(bucket, tmp_path, cache_gb=0)
    monkeypatch.setattr(object_store, "OUTAGE_SECONDS", 0.3)
    bucket.failure = lambda request: BUSY if request.method == "GET" and request.path.endswith(".png") else None
    with pytest.raises(TrainingError, match="has been failing"):
        train(tmp_path / "run", keys)


def test_a_refusal_is_not_waited_out(bucket):
    bucket.failure = lambda request: 403
    bucket.requests.clear()
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        StoragePath.parse(bucket.uri("file")).read()
    assert len(bucket.requests) == 1


def test_a_file_is_read_on_from_where_it_failed(bucket):
    file, table = StoragePath.parse(bucket.uri("table.parquet")), pa.table({"number": range(100_000)})
    with file.writing() as opened:
        pq.write_table(table, opened, row_group_size=50_000)
    with file.open() as opened:
        parquet, failures = pq.ParquetFile(opened), [BUSY]
        bucket.failure = lambda request: failures.pop() if failures else None
        assert parquet.read() == table
    assert not failures


@pytest.mark.parametrize("size", [10, 11 << 20])
def test_an_interrupted_write_leaves_the_old_object(bucket, monkeypatch, size):
    file = StoragePath.parse(bucket.uri("file"))
    file.write(b"old")
    with pytest.raises(KeyboardInterrupt), file.writing() as opened:
        opened.write(bytes(size))
        raise KeyboardInterrupt
    monkeypatch.setattr(object_store, "OUTAGE_SECONDS", 0)
    bucket.failure = lambda request: BUSY if request.method == "PUT" and request.args.get("partNumber") != "1" else None
    with pytest.raises(TrainingError):
        file.write(bytes(size))
    assert file.read() == b"old"


def test_steps_between_checkpoints_make_no_requests_of_their_own(bucket, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 8)
    counts = []
    for steps in (2, 42):
        bucket.requests.clear()
        started = time.monotonic()
        train(
            bucket.uri(f"run-{steps}"), recipe({"a": task("probes:Probe", pause=0.05)}, steps=steps, every={"log": 1})
        )
        counts.append(len(bucket.requests))
    assert counts[1] - counts[0] < 2 * (time.monotonic() - started)


@pytest.mark.parametrize(
    ("uri", "inner", "shown"),
    [
        ("abfs://box@me.dfs.core.windows.net/runs", "box/runs/a", None),
        ("abfss://me.blob.core.windows.net/box/runs", "box/runs/a", None),
        ("abfs://me@box/runs", "box/runs/a", None),
        ("abfs://me:c2VjcmV0@127.0.0.1:10000/box/runs", "box/runs/a", "abfs://me@127.0.0.1:10000/box/runs"),
        ("abfs://me@box/runs?sv=2024&sig=secret&enable_tls=true", "box/runs/a", "abfs://me@box/runs?enable_tls=true"),
        ("gs://anonymous@box/runs", "box/runs/a", "gs://box/runs"),
    ],
)
def test_other_stores_uris(uri, inner, shown):
    """Making a file system sends no request."""
    file = StoragePath.parse(uri) / "a"
    assert file._store._inner(file.path) == inner
    assert redact(f"in {uri} there") == f"in {shown or uri} there"


def test_a_signature_in_an_error_is_not_shown():
    assert "secret" not in redact(
        "Failed to list https://me.blob.core.windows.net/box?se=2030&sig=secret&sp=r Azure Error"
    )
