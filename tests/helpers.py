"""Small recipes, and ways to look at what a run wrote."""

import contextlib
import copy
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load

import raytrain
from raytrain.data.batch import Uploader
from raytrain.data.prefetcher import read_here
from raytrain.devices import CPU
from raytrain.distributed.context import DistributedContext
from raytrain.encoders.base import Maps
from raytrain.engine.streams import SampleStream
from raytrain.engine.trainer import Trainer
from raytrain.recipe.loading import load_recipe
from raytrain.runs.preparing import prepare

ENCODER = {"model": "resnet10t", "options": {"channels": [8, 8, 16, 16], "stem_width": 8}}
# Registering a task type without a line here fails the shared tests, which so cover every type.
DATA = {
    "attributes": {"format": "shapes", "samples": 30, "val_samples": 21},
    "classification": {"format": "shapes", "samples": 30, "val_samples": 21},
    "segmentation": {"format": "shapes", "samples": 30, "val_samples": 3},
    "detection": {"format": "shapes", "samples": 30, "val_samples": 5},
    "lanes": {"format": "road_scenes", "samples": 30, "val_samples": 5},
    "local_features": {"format": "textures", "photos": 4, "points": 12, "views": 2},
    "video": {"format": "moving_shapes", "samples": 30, "val_samples": 5},
    "captioning": {"format": "moving_shapes", "samples": 30, "val_samples": 5},
    "embedding": {"format": "shapes", "label": "identity", "samples": 40, "val_samples": 21, "views": 4},
}
SMALL = {
    "attributes": {"mirror_negates": "offset"},
    "segmentation": {"width": 8},
    "detection": {"width": 16},
    "lanes": {"width": 8},
    "video": {"clip": 2, "stride": 4, "size": [32, 32], "classifier": "lstm", "lstm": {"hidden": 8}},
    "captioning": {"hidden": 16, "word_width": 8, "rare": 0, "beam": 2},
    "local_features": {"size": 64, "descriptor": "l2net", "width": 4, "loss": "hardest"},
    "embedding": {"per_identity": 4},
}
# For comparisons with torch's own cross-entropy.
PLAIN_LOSS = {"segmentation": {"class_weights": None, "dice": 0, "loss_stride": 1}}


def task(kind, /, **keys):
    return {
        "type": kind,
        "data": dict(DATA.get(kind, DATA["classification"])),
        "size": [48, 48],
        "batch": 8,
        **SMALL.get(kind, {}),
        **keys,
    }


def recipe(tasks=None, **keys):
    defaults = {"steps": 6, "encoder": ENCODER, "precision": "float32", "tracking": {"mlflow": False}}
    return {**defaults, "every": {"log": 2}, "tasks": tasks or {"shape": task("classification")}, **keys}


def shared_recipe(counts, camera=(), **keys):
    """One input, with a task of each of these types. A task labels only the first so many pictures."""
    tasks = {kind: on_input(task(kind)) for kind in counts}
    for kind, count in counts.items():
        tasks[kind]["data"]["samples"] = count
    return recipe(tasks, inputs={"camera": {"size": 48, "batch": 8, **dict(camera)}}, **keys)


def on_input(keys, name="camera"):
    return {key: value for key, value in keys.items() if key not in ("size", "batch")} | {"input": name}


def train(out, keys, overrides=(), workers=0):
    return raytrain.train(keys, overrides, workers=workers, out=out, quiet=True)


def job_of(keys, overrides=()):
    return prepare(load_recipe(keys, overrides), print)[0]


def weights(result):
    return load(Path(result.folder, result.weights).read_bytes())


def checkpoint(folder, step, name="weights"):
    return load(Path(folder, "checkpoints", f"step-{step:08d}", f"{name}.safetensors").read_bytes())


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def untimed_rows(folder):
    return [{k: v for k, v in row.items() if k != "seconds" and not k.startswith("speed/")} for row in rows(folder)]


def differing(first, second):
    assert first.keys() == second.keys()
    return {name for name in first if not torch.equal(first[name], second[name])}


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def save_image(path, seed=0, size=(24, 32), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return pixels


def image_folder(root, labels=("cat", "dog"), each=6):
    for index in range(each * len(labels)):
        save_image(root / labels[index // each] / f"{index}.png", index)
    return {"format": "image_folder", "root": str(root)}


def start(*arguments, program=("-m", "raytrain"), **options):
    """The command line in a process of its own."""
    command = [sys.executable, *program, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, start_new_session=True, **streams, **options)


def finish(process, timeout=180):
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, output, errors


def trainer_of(keys, overrides=(), device=CPU):
    return contextlib.closing(Trainer(job_of(keys, overrides), DistributedContext(device), read_here, None))


def batches(trainer, name):
    """The augmented batches that a fresh trainer is about to see."""
    stream = SampleStream(name, trainer.job.inputs[name], 0, trainer.dist, read_here, 0, 1)
    while True:
        yield trainer.step.transforms[name](Uploader(CPU)(stream.take(trainer.job.inputs[name].input.spec.batch)), 0)


def trainable(model):
    return list(model.trainable_parameters(model.parts).values())


def backpropagated(trainer, batch):
    """The loss of the task `a` on an augmented batch, after its backward pass."""
    (encoder_pass,) = trainer.step._encoder_passes(["a"])
    encoder_pass.augment(batch, lambda micro_batch, _: micro_batch, 0)
    encoder_pass.run({"a": torch.ones(())})
    return encoder_pass.losses["a"]


def recalled(task_class, spec, saved):
    trained = task_class(spec)
    trained.load_state_dict(saved)
    return trained


def plain_copy(trainer, name):
    """An untouched timm network and the task's head, with the trainer's weights."""
    network = timm.create_model(ENCODER["model"], features_only=True, **ENCODER["options"])
    network.load_state_dict({k[8:]: v for k, v in trainer.model.state_dict().items() if k.startswith("encoder.")})
    network.register_forward_hook(lambda _, inputs, maps: Maps(maps, inputs[0].shape[2:]))
    head = copy.deepcopy(trainer.model.head(name))
    for layer in head.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 0.1
    return torch.nn.Sequential(network, head)
