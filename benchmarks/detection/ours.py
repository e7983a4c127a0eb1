"""raytrain with a bare recipe: only the length is given."""

import tempfile
from pathlib import Path

import raytrain
from benchmarks.defaults import seconds_per_step


def train(folder: Path, steps: int) -> tuple[list, float]:
    """The detections on the scored images, and the median seconds of a step."""
    task = {"type": "detection", "data": {"format": "coco", "root": str(folder / "coco")}}
    recipe = {"encoder": "resnet18.a1_in1k", "steps": steps, "tasks": {"objects": task}}
    run = Path(tempfile.mkdtemp(dir=folder))
    # It validates only at the end, so the scored images choose no checkpoint.
    raytrain.train(recipe, {"every.validate": steps, "tracking.mlflow": False}, workers=0, out=run, quiet=True)
    images = sorted((folder / "coco/val").iterdir())
    found = [
        (image.name, label, box, score)
        for image, predictions in zip(images, raytrain.load(run)(images), strict=True)
        for objects in predictions.values()
        for label, box, score in zip(
            objects["labels"], objects["boxes"].tolist(), objects["scores"].tolist(), strict=True
        )
    ]
    return found, seconds_per_step(run)
