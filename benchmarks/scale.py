"""What must not grow: planning a list of 10 million samples, resuming late, and streaming past the object store."""

import contextlib
import dataclasses
import json
import os
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import isolated

SAMPLES, PER_FOLDER, STORE_BYTES = 10_000_000, 1000, 200 << 20


def write_list(root: Path) -> None:
    """Ten million distinct paths, which lead through links to a thousand files."""
    from PIL import Image

    (root / "pictures").mkdir()
    for index in range(PER_FOLDER):
        Image.new("RGB", (32, 32), index).save(root / f"pictures/picture_{index:04d}.jpg")
    with (root / "train.txt").open("w") as file:
        for folder in range(SAMPLES // PER_FOLDER):
            (root / f"part_{folder:05d}").symlink_to("pictures")
            file.writelines(f"part_{folder:05d}/picture_{index:04d}.jpg class_{index}\n" for index in range(PER_FOLDER))


def plan(root: Path) -> str:
    import numpy as np

    from raytrain.recipe.loading import load_recipe
    from raytrain.splits.datasets import prepare_data

    started = time.perf_counter()
    task = {"type": "classification", "data": {"format": "image_list", "root": root}}
    data = prepare_data(load_recipe({"steps": 1, "tasks": {"a": task}}), print)["a"]
    data.train.request(data.task.input.sampler(data.train.table, 0).rows(np.arange(10**9, 10**9 + 1024)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    count, seconds = len(data.train) + len(data.val), time.perf_counter() - started
    return f"{count:,} samples planned in {seconds:.1f} s, at a peak of {peak:.2f} GB"


def resume(root: Path, step: int) -> str:
    """The run's state is set to `step`, with the rows to match, and one more step is timed."""
    import raytrain
    from raytrain.checkpoint.store import Snapshot
    from raytrain.folders.run import RunFolder
    from raytrain.storage import StoragePath

    out = root / f"run-{step}"
    raytrain.train("demo", ["steps=1", "tracking.mlflow=false"], workers=0, out=out, quiet=True)
    checkpoints, row = RunFolder(StoragePath.parse(out)).checkpoints, json.loads((out / "metrics.jsonl").read_text())
    row = {name: value for name, value in row.items() if not name.startswith(("val/", "smoothed/"))}
    first = checkpoints.latest()
    positions = {name: step * count for name, count in first.state.positions.items()}
    state = dataclasses.replace(first.state, step=step, positions=positions)
    checkpoints.write(Snapshot(state, first.about, {name: first.tensors(name) for name in first.checksums}))
    (out / "metrics.jsonl").write_text("".join(json.dumps(row | {"step": at}) + "\n" for at in range(10, step + 1, 10)))
    started = time.perf_counter()
    raytrain.resume(out, [f"steps={step + 1}"], quiet=True)
    return f"Resumed at step {step:,}, stepped, validated and finished in {time.perf_counter() - started:.1f} s"


def stream(root: Path) -> str:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import psutil
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    import raytrain
    from raytrain.background import repeating

    lines = (root / "train.txt").open().readlines(2_000_000)[:22_000]
    (root / "short.txt").write_text("".join(lines))
    data = {"format": "image_list", "root": root, "train": "short.txt", "val_fraction": 0.01}
    task = {"type": "classification", "data": data, "size": 128, "batch": 64, "augment": False}
    encoder = {"model": "resnet10t", "options": {"channels": [8, 8, 8, 8], "stem_width": 8}}
    recipe = {"epochs": 2, "encoder": encoder, "tasks": {"a": task}, "cache_gb": 0, "tracking": {"mlflow": False}}
    ray.init(num_cpus=3, object_store_memory=STORE_BYTES, include_dashboard=False, logging_level="ERROR")
    used = []

    def measure() -> None:
        with contextlib.suppress(psutil.Error):
            if (root / "streamed/metrics.jsonl").read_text():
                workers = [
                    each for each in psutil.Process().children(True) if "RayTrainWorker" in "".join(each.cmdline())
                ]
                used.extend((each.memory_info().rss - each.memory_info().shared) >> 20 for each in workers)

    with repeating(measure, 1):
        raytrain.train(recipe, workers=1, out=root / "streamed", quiet=True)
    spilled = get_memory_info_reply(
        get_state_from_address(ray.get_runtime_context().gcs_address)
    ).store_stats.spilled_bytes_total
    ratio, quarters = len(lines) * 128 * 128 * 3 / STORE_BYTES, [used[len(used) * part // 5] for part in range(1, 5)]
    return f"Two passes over {ratio:.1f} times the object store: {spilled} bytes spilled, worker at {quarters} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        os.environ["RAYTRAIN_CACHE"] = str(root / "cache")
        write_list(root)
        for measure in (
            partial(plan, root),
            partial(resume, root, 10),
            partial(resume, root, 100_000),
            partial(stream, root),
        ):
            print(isolated(measure), flush=True)


if __name__ == "__main__":
    main()
