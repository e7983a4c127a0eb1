"""Datasets as labelling tools export them go through `init`, `check` and training with no key written by hand."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import ENCODER, job_of, train

import raytrain
from raytrain.data.media import video
from raytrain.storage import StoragePath

CASES = sorted(Path(os.environ.get("RAYTRAIN_TEST_DATA", "nowhere")).resolve().glob("layouts/*/expected.json"))
SHRUNK = {"encoder": ENCODER, "steps": 2, "tracking.mlflow": False, "precision": "float32", "tasks.data.batch": 4}


@pytest.mark.parametrize("case", [file.parent for file in CASES], ids=lambda case: case.name)
def test_a_layout_gives_what_a_right_reader_finds(case, tmp_path):
    expected = json.loads((case / "expected.json").read_text())
    recipe = raytrain.init(case / "data", out=tmp_path / "recipe.yaml", quiet=True)
    report = raytrain.check(recipe, SHRUNK, quiet=True)
    (spec,), (found,) = report.recipe.tasks.values(), report.tasks.values()
    assert (spec.type, found.classes) == (expected["task"], expected["classes"])

    dataset = spec.data.read()
    assert {"train": len(dataset.train), "val": len(dataset.val or ())} == expected["samples"]
    assert found.train_samples + found.val_samples == sum(expected["samples"].values())
    counts = {split: collections.Counter(found.counts[split]) for split in ("train", "val")}
    if not dataset.val:  # some are held out
        counts = {"train": counts["train"] + counts["val"], "val": {}}
    assert counts == expected["objects"]

    rows = [row for table in (dataset.train, dataset.val) if table for row in table.to_pylist()]
    for row in rows if "boxes" in expected else ():
        boxes, true_boxes = (
            sorted(zip(row["labels"], row["boxes"], strict=True)),
            expected["boxes"][Path(row["image"]).name],
        )
        assert [label for label, _ in boxes] == [box[0] for box in sorted(true_boxes)]
        np.testing.assert_allclose([box for _, box in boxes], [box[1:] for box in sorted(true_boxes)], atol=1)
    if "largest_value" in expected:
        pixels = job_of(recipe, SHRUNK).data["data"].train.read(np.arange(4))["image"]
        assert all(len(np.unique(image)) > 16 and image.max() > 64 for image in pixels)

    run = train(tmp_path / "run", recipe, SHRUNK)
    assert np.isfinite(list(run.metrics.values())).all()
    if "image_ids" in expected:
        folder = (dataset.root / rows[-1]["image"]).parent
        raytrain.predict(run.folder, folder.path, {"tasks.data.min_score": 0}, out=tmp_path / "out", quiet=True)
        results = json.loads((tmp_path / "out/data/results.json").read_text())
        assert {Path(row["file_name"]).name: row["image_id"] for row in results} == expected["image_ids"]["val"]
    if "frame_milliseconds" in expected:
        raytrain.predict(
            run.folder, str(dataset.root / rows[0]["image"]), out=tmp_path / "out", overlays=True, quiet=True
        )
        with video.opened(StoragePath.parse(next(tmp_path.glob("out/overlays/*.mp4")))) as overlay:
            seconds, frames = zip(*overlay.timed_images(), strict=True)
        assert [round(1000 * second) for second in seconds] == expected["frame_milliseconds"]
        assert frames[0].size == (expected["width"], expected["height"])
