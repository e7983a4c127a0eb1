"""Writes the archive of what a release stored. Run it with that release's raytrain: python write.py format-1.tar.xz

The recipes are spelled out here, so that the archive does not follow the other tests' helpers.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import raytrain

PROJECT = Path("/tmp/project")
SHAPES, CLIPS = ({"format": name, "samples": 24, "val_samples": 6} for name in ("shapes", "moving_shapes"))
COMMON = {
    "encoder": {"model": "resnet10t", "options": {"channels": [4, 4, 8, 8], "stem_width": 8}},
    "steps": 4,
    "precision": "float32",
    "optimizer": {"type": "sgd", "lr": 0.01},
    "every": {"log": 1, "checkpoint": 2},
    "keep_checkpoints": 1,
    "tracking": {"mlflow": False},
}
ZEROS = "zeros.safetensors"  # for a large tensor that is not trained here, so that the archive stays small
EVERY_TYPE = {
    "classification": {"data": SHAPES, "mining": {"skip_easy": 0.5}},
    "segmentation": {"data": SHAPES, "width": 4},
    "detection": {"data": SHAPES, "width": 8},
    "lanes": {"data": SHAPES | {"format": "road_scenes"}, "width": 4},
    "embedding": {"data": SHAPES | {"label": "identity", "views": 3}, "per_identity": 2},
    "video": {"data": CLIPS, "clip": 2, "stride": 4, "classifier": "lstm", "lstm": {"hidden": 4}},
    "captioning": {"data": CLIPS, "hidden": 8, "word_width": 4, "rare": 0},
    "local_features": {
        "data": {"format": "textures", "photos": 4, "points": 12, "views": 2},
        "size": 64,
        "descriptor": "l2net",
        "width": 1,
        "loss": "hardest",
    },
}
# Data without a validation split, of which the release held out a share.
PETS = {"format": "image_folder", "root": "pets"}
HELD_OUT = {
    "pets": {"type": "classification", "data": PETS, "optimizer": {"type": "sgd"}},
    "lookalikes": {"type": "embedding", "data": PETS, "per_identity": 2},
    "outlines": {"type": "segmentation", "data": {"format": "mask_folder", "root": "outlines"}, "width": 4},
}


def recipe(tasks, **keys):
    return COMMON | {"tasks": {name: {"size": 32, "batch": 4, **task} for name, task in tasks.items()}} | keys


RECIPES = {
    "every_type": recipe({name: {"type": name, **keys} for name, keys in EVERY_TYPE.items()}, warm_start=ZEROS),
    "held_out": recipe(HELD_OUT, optimizer={"lr": 1e-3}, selection="round_robin", ema=0.9, balance="uncertainty"),
    "stages": recipe({"pets": HELD_OUT["pets"]}, stages=[{"name": "head", "freeze": "encoder"}, {"name": "all"}]),
}
SWEEP = {"recipe": recipe({"pets": HELD_OUT["pets"]}), "space": {"optimizer.lr": {"uniform": [0.01, 0.1]}}, "trials": 2}


def draw_pictures():
    chance = np.random.default_rng(0)
    for number in range(40):
        # The masks have other proportions than their images, which the release stretched.
        files = {f"pets/{number % 5}/{number}.png": (8, 8, 3), f"outlines/images/{number}.png": (8, 8, 3)}
        for name, shape in (files | {f"outlines/masks/{number}.png": (4, 8)}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            rows = chance.integers(0, 256 if len(shape) == 3 else 3, (shape[0], 1, *shape[2:]), np.uint8)
            Image.fromarray(rows.repeat(shape[1], 1)).save(name)


def stop_half_way(keys, out):
    """As a kill after the checkpoint of step 2 leaves a run. Returns how it would have ended."""
    result = raytrain.train(keys, {"keep_checkpoints": 2}, workers=0, out=out, quiet=True)
    last = Path(out, result.weights).parent
    run = last.parent.parent
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(last)
    for file in {run / "result.json", Path(out, "result.json"), *run.glob("previews/*"), *run.glob("details/*")}:
        file.unlink()
    (run / "report.html").unlink()
    return {name: value for name, value in rows[-1].items() if name.startswith(("train/", "val/"))}


def main(archive):
    PROJECT.mkdir()
    os.chdir(PROJECT)
    draw_pictures()
    save_file({"heads.local_features.ori.dense.0.weight": np.zeros((1600, 1250), np.float32)}, ZEROS)
    expected = {"ends": {name: stop_half_way(keys, f"runs/{name}") for name, keys in RECIPES.items()}}
    raytrain.train(RECIPES["held_out"], workers=0, out="runs/finished", quiet=True)
    raytrain.export("runs/finished", out="model.safetensors", quiet=True)
    raytrain.tune(SWEEP, out="runs/sweep", quiet=True)
    runs = [*RECIPES, "finished", "sweep/trials/001"]
    expected["scores"] = {name: raytrain.evaluate(f"runs/{name}", quiet=True) for name in runs}
    expected["probabilities"] = raytrain.load("model.safetensors")("pets/0/0.png")["pets"]["probabilities"].tolist()
    Path("expected.json").write_text(json.dumps(expected | {"recipes": RECIPES, "sweep": SWEEP}))
    Path(ZEROS).unlink()
    Path("runs/sweep/ray.log").unlink()  # it names the machine's folders
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(PROJECT, PROJECT.name)
    shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
