"""A sweep of 12 short trials, from the first import to the result: `raytrain tune` against Ray's documented pattern.

That pattern starts a TorchTrainer inside each Tune trial. Both sides train the same model on the same generated files
at the same 12 rates, with a trial per core, validate once and save the weights. Neither logs to MLflow.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, verdict, write_pictures

RATES = [round(1e-3 * 1.3**index, 5) for index in range(12)]
MODEL, OPTIONS = "resnet10t", {"channels": [16, 32, 64, 128], "stem_width": 16}
STEPS, BATCH = 50, 32


def write_splits(root: Path) -> None:
    from raytrain.formats.shapes import Shapes

    dataset = Shapes(format="shapes").read()
    write_pictures(root / "train", dataset.train)
    write_pictures(root / "val", dataset.val)


def train_function(config: dict) -> None:
    import ray.train.torch
    import timm
    import torch
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision import datasets, transforms

    train, val = (
        datasets.ImageFolder(f"{config['root']}/{split}", transforms.ToTensor()) for split in ("train", "val")
    )
    model = ray.train.torch.prepare_model(timm.create_model(MODEL, num_classes=3, **OPTIONS))
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=0.05)
    for images, labels in DataLoader(train, BATCH, sampler=RandomSampler(train, num_samples=STEPS * BATCH)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        right = sum(
            (model.eval()(images).argmax(1) == labels).sum().item() for images, labels in DataLoader(val, BATCH)
        )
        torch.save(model.state_dict(), f"{folder}/model.pt")
        ray.train.report({"accuracy": right / len(val)}, ray.train.Checkpoint.from_directory(folder))


def trial_function(config: dict) -> None:
    import ray.train.torch
    import ray.tune
    from ray.tune.integration.ray_train import TuneReportCallback

    name = f"train-{ray.tune.get_context().get_trial_id()}"
    ray.train.torch.TorchTrainer(
        train_function,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(name=name, storage_path=config["out"], callbacks=[TuneReportCallback()]),
    ).fit()


def documented(root: Path) -> float:
    started, cores = time.perf_counter(), os.cpu_count()
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.5"  # as on our side
    import ray.tune

    from benchmarks.sweeps import trial_function  # under a module name that Ray's workers can import

    with tempfile.TemporaryDirectory() as out:
        ray.init(
            num_cpus=2 * cores, log_to_driver=False, logging_level="ERROR"
        )  # a trial and its worker reserve 1 each
        results = ray.tune.Tuner(
            trial_function,
            param_space={"lr": ray.tune.grid_search(RATES), "root": str(root), "out": out},
            tune_config=ray.tune.TuneConfig(max_concurrent_trials=cores),
            run_config=ray.tune.RunConfig(storage_path=out, verbose=0),
        ).fit()
        ray.shutdown()
    assert not results.errors
    print(
        f"    (documented pattern: best accuracy {results.get_best_result('accuracy', 'max').metrics['accuracy']:.2f})"
    )
    return time.perf_counter() - started


def ours(root: Path) -> float:
    started = time.perf_counter()
    import raytrain

    task = {"type": "classification", "data": {"format": "image_folder", "root": root}, "size": 64, "batch": BATCH}
    recipe = {
        "steps": STEPS,
        "encoder": {"model": MODEL, "options": OPTIONS},
        "tasks": {"shape": {**task, "augment": False, "label_smoothing": 0}},
        "schedule": {"decay": "constant", "warmup": 0},
        "precision": "float32",
        "tracking": {"mlflow": False},
    }
    with tempfile.TemporaryDirectory() as out:
        os.environ["RAYTRAIN_CACHE"] = f"{out}/cache"
        result = raytrain.tune({"recipe": recipe, "space": {"optimizer.lr": {"grid": RATES}}}, out=out, quiet=True)
    assert [trial.status for trial in result.trials] == ["finished"] * len(RATES)
    print(f"    (raytrain: best accuracy {result.best.score:.2f})")
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        write_splits(Path(root))
        contestants = {
            "a TorchTrainer in each trial": partial(documented, Path(root)),
            "raytrain": partial(ours, Path(root)),
        }
        baseline, tuned = compare(contestants, "seconds", rounds=1).values()
    verdict("The sweep", baseline / tuned, 5)


if __name__ == "__main__":
    main()
