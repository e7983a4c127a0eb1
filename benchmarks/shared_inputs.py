"""Several heads in one encoder pass: step times against a pass per task and a plain loop, and scores against each
task alone. Usage: shared_inputs.py DATA [speed|camvid|market]"""

import contextlib
import copy
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, has_bfloat16, verdict
from benchmarks.multinet import median_ms, ready_trainer

HEADLINES = {"layout": ["miou"], "objects": ["ap50"], "tags": ["score", "accuracy", "mae"]}


def camvid(data: Path, tasks=tuple(HEADLINES), shared: bool = True) -> dict:
    """The shipped recipe, with some of its tasks. Apart, each has its type's own augmentation."""
    from raytrain.recipe.loading import read_keys

    keys = read_keys("camvid", "tasks")[0]
    keys["tasks"] = {name: keys["tasks"][name] for name in tasks}
    for task in keys["tasks"].values():
        task["data"]["root"] = str(data / "camvid")
        if not shared:
            camera = keys["inputs"][task.pop("input")]
            task |= {key: camera[key] for key in ("size", "batch")}
    return keys if shared else keys | {"inputs": {}}


def market(data: Path, with_attributes: bool) -> dict:
    tasks = {"people": {"type": "embedding", "data": {"format": "market1501", "root": str(data / "market1501")}}}
    if with_attributes:
        table = {"format": "table", "root": str(data / "market1501_attributes")}
        tasks["looks"] = {"type": "attributes", "data": table}
    return {
        "steps": 300,
        "encoder": "resnet18.a1_in1k",
        "inputs": {"crops": {"size": [128, 64], "batch": 64}},
        "tasks": {name: task | {"input": "crops"} for name, task in tasks.items()},
        "optimizer": {"lr": 1.2e-2},
        "every": {"validate": 300},
    }


@contextlib.contextmanager
def _trainer(keys: dict, overrides: dict | None = None):
    from raytrain.devices import CPU, tuned
    from raytrain.host import core_count
    from raytrain.recipe.loading import load_recipe

    with tuned(CPU, core_count()), contextlib.closing(ready_trainer(load_recipe(keys, overrides or {}))) as trainer:
        yield trainer


def step_ms(keys: dict, overrides: dict | None = None) -> float:
    """With reading from the cache and augmentation."""
    with _trainer(keys, overrides) as trainer:
        steps = itertools.count()
        return median_ms(lambda: trainer.step(next(steps)), 15)


def plain_step_ms(keys: dict, overrides: dict) -> float:
    """timm's network in channels-last, bfloat16 and fused AdamW, with raytrain's heads and losses. Its batch lies
    ready in memory, and glibc keeps freed memory."""
    import timm
    import torch

    from raytrain.data.batch import Uploader
    from raytrain.data.columns import task_view
    from raytrain.devices import CPU
    from raytrain.encoders.base import Maps

    with _trainer(keys, overrides) as trainer:
        tasks, raw = trainer.job.tasks, Uploader(CPU)(trainer.streams["camera"].take(8))
        views = {name: task_view(trainer.step.transforms["camera"](raw, 0), name) for name in tasks}
        heads = {name: copy.deepcopy(trainer.model.head(name)) for name in tasks}
        encoder = timm.create_model("resnet18", features_only=True)
        model = torch.nn.ModuleList([encoder, *heads.values()]).to(memory_format=torch.channels_last).train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step() -> None:
            images = (raw["image"].permute(0, 3, 1, 2).float() - 114) / 58
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16()):
                maps = Maps(encoder(images), images.shape[2:])
                outputs = {name: head(maps) for name, head in heads.items()}
            loss = 0
            for name, task in tasks.items():
                terms = task.losses({key: values.float() for key, values in outputs[name].items()}, views[name])
                counts = task.counts(views[name])
                for term in terms.keys() - set(task.readings):
                    loss += terms[term].sum() / (counts[term].sum().clamp(min=1) if term in counts else len(images))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()

        return median_ms(step, 15)


def speed(data: Path) -> None:
    unaugmented = (camvid(data), {"inputs.camera.augment": False})
    apart, shared, plain, ours = compare(
        {
            "a pass per task": partial(step_ms, camvid(data, shared=False)),
            "one pass": partial(step_ms, camvid(data)),
            "a plain one-pass loop, without augmentation": partial(plain_step_ms, *unaugmented),
            "one pass, without augmentation": partial(step_ms, *unaugmented),
        },
        "ms per step on CamVid",
    ).values()
    verdict("One pass against a pass per task", apart / shared, 2.2)
    verdict("One pass against a plain loop", plain / ours, 1)
    contestants = {"re-identification": False, "with 12 attributes": True}
    alone, both = compare(
        {name: partial(step_ms, market(data, flag)) for name, flag in contestants.items()}, "ms per step on Market-1501"
    ).values()
    print(f"The attributes cost {both / alone:.2f}x (target under 1.1x: {'met' if both < 1.1 * alone else 'MISSED'})")


def _scores(keys: dict) -> dict[str, float]:
    import raytrain

    with tempfile.TemporaryDirectory() as out:
        return raytrain.train(keys, {"tracking.mlflow": False}, workers=0, out=out, quiet=True).metrics


def camvid_scores(data: Path) -> None:
    together = _scores(camvid(data))
    for task, metrics in HEADLINES.items():
        alone = _scores(camvid(data, [task], shared=False))
        for name in (f"val/{task}/{metric}" for metric in metrics):
            print(f"{name}: {together[name]:.3f} on one input, {alone[name]:.3f} alone", flush=True)


def market_scores(data: Path) -> None:
    import pandas

    together, alone = (
        pandas.DataFrame([_scores(market(data, flag) | {"seed": seed}) for seed in range(3)]).mean()
        for flag in (True, False)
    )
    for name in ("val/people/rank1", "val/people/map"):
        print(f"{name}: {together[name]:.3f} on one input, {alone[name]:.3f} alone")
    train, val = (pandas.read_csv(data / f"market1501_attributes/{split}.csv") for split in ("train", "val"))
    guessed = [(val[column].dropna() == train[column].mode()[0]).mean() for column in train.columns.drop("image")]
    print(f"attribute accuracy: {together['val/looks/accuracy']:.3f}; commonest values: {sum(guessed) / 12:.3f}")


if __name__ == "__main__":
    parts = {"speed": speed, "camvid": camvid_scores, "market": market_scores}
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]).resolve())
