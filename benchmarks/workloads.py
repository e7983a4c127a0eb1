"""The recipes of the main table. Each has one task, called `a`."""

from pathlib import Path

from benchmarks import generated

WARM_UP = 2
# Speed is compared on fixed work, which the peers can follow and which does not move with the data or the defaults.
FIXED = {
    "classification": {"size": 224, "batch": 32},
    "segmentation": {"finest_stride": 8, "loss_stride": 1, "class_weights": None, "dice": 0, "fit": "stretch"},
    "detection": {"head": "pyramid", "fit": "stretch"},
    "embedding": {"size": [128, 64], "batch": 64},
    "lanes": {"width": 128},
    "local_features": {"size": 128, "batch": 128, "descriptor": "lift", "loss": "triplet"},
    "video": {"clip": 8, "stride": 4},
}


def recipe(task: dict, steps: int, encoder: object = "resnet18", **keys) -> dict:
    common = {"precision": "float32", "every": {"log": 1, "validate": 10**6}, "optimizer": {"lr": 3e-3}}
    return common | {"steps": steps, "encoder": encoder, "tasks": {"a": FIXED.get(task["type"], {}) | task}} | keys


def bound_by_compute() -> dict[str, dict]:
    """On generated pictures that cost next to nothing to decode."""

    def task(kind: str, format: str, size: object, batch: int, **keys) -> dict:
        data = {"format": format, "samples": 192, "val_samples": 12, **keys.pop("data", {})}
        return {"type": kind, "data": data, "size": size, "batch": batch, **keys}

    tasks = {
        "classification": task("classification", "shapes", 128, 32),
        "segmentation": task("segmentation", "shapes", [192, 624], 4),
        "detection": task("detection", "shapes", [192, 624], 4),
        "embedding": task("embedding", "shapes", [128, 64], 64, data={"label": "identity"}),
        "lanes": task("lanes", "road_scenes", [144, 400], 6),
        "local features": {"type": "local_features", "data": {"format": "textures", "photos": 10}},
        "video": task("video", "moving_shapes", [120, 160], 6, clip=4, stride=2),
        "captioning": task("captioning", "moving_shapes", 160, 16),
    }
    found = {name: recipe(each, 9) for name, each in tasks.items()}
    found["classification, ResNet-50"] = recipe(task("classification", "shapes", 176, 8), 9, "resnet50")
    found["segmentation, RegNetY-800MF"] = recipe(task("segmentation", "shapes", [208, 272], 8), 9, "regnety_008")
    for name in ("embedding", "segmentation"):
        found[f"{name}, bfloat16"] = recipe(tasks[name], 12, precision="bfloat16")
    return found


def bound_by_input(data: Path, folder: Path) -> dict[str, dict]:
    small = {"model": "resnet10t", "options": {"channels": [16, 32, 64, 128], "stem_width": 16}}
    photos = {"type": "classification", "data": generated.photos(folder / "photos", 800, (1200, 1600), 8), "size": 96}
    road = {"type": "segmentation", "data": {"format": "kitti_road", "root": f"{data}/kitti_road"}, "batch": 8}
    video = {"type": "video", "data": {"format": "ucf101", "root": f"{data}/ucf101"}, "size": [60, 80], "batch": 12}
    every = {"log": 10, "validate": 10**6}
    road |= {"size": [96, 320], "width": 16}
    tenths = [count * pixels / 10 / 2**30 for count, pixels in ((800, 96 * 96 * 3), (231, 96 * 320 * 4))]
    return {
        "JPEG photos": recipe(photos, 120, small, every=every),
        "KITTI frames": recipe(road, 700, small, every=every),
        "UCF101 videos": recipe(video, 450, small, every=every),
        "JPEG photos, ten times the cache": recipe(photos, 120, small, every=every, cache_gb=tenths[0]),
        "KITTI frames, ten times the cache": recipe(road, 500, small, every=every, cache_gb=tenths[1]),
    }


def for_two_workers(data: Path) -> dict[str, dict]:
    people = {"format": "market1501", "root": f"{data}/market1501", "val_fraction": 0.01, "val": "none"}
    task = {"type": "embedding", "data": people, "batch": 128}
    several = {
        "tasks": {name: task | {"dim": 2048} for name in "abcdef"},
        "selection": "round_robin",
        "balance": "equal",
    }
    return {"one task": recipe(task, 15), "six tasks, of which five are idle": recipe(task, 15) | several}
