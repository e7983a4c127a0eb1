"""The keys of KittiSeg, KittiBox and KittiClass as those of a task."""

import posixpath
from collections.abc import Callable
from typing import Any

from raytrain.hypes.file import Hypes
from raytrain.storage import StoragePath

Keys = dict[str, Any]
_SIZE = (384, 1248)
_LOSSES = {"xentropy": "cross_entropy", "softF1": "soft_f1", "softIU": "soft_iou"}


def segmentation(hypes: Hypes, data: StoragePath, decoder: str) -> Keys:
    hypes.choice("model.input_file", {"kitti_seg_input.py": None})
    hypes.expect("arch.num_classes", 2, "KITTI road has two classes")
    colours = {"road": hypes("data.road_color"), "background": hypes("data.background_color")}
    augment = _augment(hypes("jitter.augment_level", 0), brightness=30, contrast=0.25) | _zoom(hypes)
    if hypes("jitter.random_crop", False):
        augment |= {"trim": hypes("jitter.max_crop"), "trim_chance": hypes("jitter.crop_chance")}
    keys = {
        "type": "segmentation",
        "data": {"format": "kitti_road", **_lists(hypes, data), **colours},
        "size": _size(hypes, "jitter.image"),
        "batch": hypes("solver.batch_size"),
        "head": "fcn8s",
        "dice": 0,
        "loss": hypes.choice("loss", _LOSSES, "xentropy"),
        "class_weights": hypes("arch.weight", [1, 1]),
        "divide_by": "all",
        "augment": augment,
        "train_eval": 1.0,
    }
    if decoder == "fcn.py":
        keys["scale_down"] = hypes("scale_down", 1)
    if hypes("jitter.crop_patch", False):
        keys["crop"] = _size(hypes, "jitter.patch")
    return keys


def detection(hypes: Hypes, data: StoragePath, decoder: str) -> Keys:
    hypes.choice("model.input_file", {"kitti_input.py": None})
    hypes.expect("num_classes", 2, "KittiBox reads only cars")
    hypes.expect("region_size", 32, "that is the encoder's stride")
    size, lists = _size(hypes, "image"), _lists(hypes, data)
    for key, side in zip(("grid_height", "grid_width"), size, strict=True):
        hypes.expect(key, -(-side // 32), "the grid is the image's size over 32")
    labels = StoragePath.parse(lists["root"]).relative((data / hypes("data.label_dir")).path)
    dataset = {"format": "kitti_object", **lists, "labels": labels, "classes": ["Car"]}
    if hypes("detect_truck", False):
        dataset["also"] = {"Truck": "Car"}
    if hypes("data.truncate_data", False):
        dataset["first"] = 10
    augment = _augment(hypes("augment_level", 1), brightness=30, contrast=0.25) | {"flip": 0}
    if hypes("solver.use_jitter", True):
        shift = [round(16 / side, 4) for side in size]
        augment |= {"flip": "auto", "scale": [0.9, 1.1], "narrowest_box": 20, "shift": shift}
    fastbox = {
        "width": hypes("num_inner_channel"),
        "input_scale": hypes("scale_down", 0.1),
        "focus": hypes("focus_size"),
        "biggest_box": hypes("biggest_box_px"),
        "weights": hypes("solver.head_weights"),
        "dont_care": hypes("use_mask", True),
        "rezoom": hypes("use_rezoom"),
    }
    if fastbox["rezoom"]:
        fastbox |= {
            "rezoom_x": hypes("rezoom_w_coords"),
            "rezoom_y": hypes("rezoom_h_coords"),
            "rezoom_channels": hypes("early_feat_channels"),
            "rezoom_scale": hypes("rezoom_conf_scale", 50),
            "rezoom_positive": hypes.choice("rezoom_change_loss", {"center": "center", "iou": "iou", False: "cell"}),
        }
    return {
        "type": "detection",
        "data": dataset,
        "size": size,
        "batch": hypes("batch_size"),
        "head": "fastbox",
        "fastbox": fastbox,
        "merge_iou": hypes("tau"),
        "shown_score": 0.5,
        "augment": augment,
        "train_eval": 0.2,
    }


def classification(hypes: Hypes, data: StoragePath, decoder: str) -> Keys:
    is_low_res = hypes.choice("model.input_file", {"kitti_input.py": False, "kitti_low_input.py": True})
    hypes.expect("road_classes", 2, "the labels are positive or not")
    augment = _augment(hypes("jitter.augment_level", 1), brightness=10, contrast=0.15) | _zoom(hypes)
    keys = {
        "type": "classification",
        "data": {"format": "image_list", **_lists(hypes, data)},
        "size": _size(hypes, "jitter.initial" if is_low_res else "jitter.image"),
        "batch": hypes("solver.batch_size"),
        "head": decoder.removesuffix(".py"),
        "positive": hypes("data.positive_classnames"),
        "balanced": True,
        "label_smoothing": 0,
        "augment": augment | ({"upside_down": 0.5} if hypes("jitter.flip", False) else {}),
        "train_eval": 0.1,
    }
    if is_low_res:
        hypes.expect("jitter.central_crop", False, "training crops lie anywhere, and validation takes the centre")
        if hypes("jitter.random_crop", False):
            keys["crop"] = _size(hypes, "jitter.rcrop")
    if decoder == "high_res.py":
        keys |= {"kernel": hypes("arch.inner_kernel", 3), "drop_border": hypes("arch.use_crop", False)}
    if decoder == "multiclass2.py":
        keys |= {"depth": 1 + bool(hypes("use_fc", False)), "input_scale": hypes("down_score", 1)}
    return keys if decoder == "low_res.py" else keys | {"width": hypes("arch.inner_channels")}


DECODERS: dict[str, Callable[[Hypes, StoragePath, str], Keys]] = {
    "kitti_multiloss.py": segmentation,
    "fcn.py": segmentation,
    "fastBox.py": detection,
    "high_res.py": classification,
    "multiclass2.py": classification,
    "low_res.py": classification,
}


def _lists(hypes: Hypes, data: StoragePath) -> Keys:
    train, val = (data / hypes(f"data.{split}_file") for split in ("train", "val"))
    return {"root": train.parent.uri, "train": train.name, "val": posixpath.relpath(val.path, train.parent.path)}


def _size(hypes: Hypes, prefix: str) -> list[int]:
    return [hypes(f"{prefix}_{side}", default) for side, default in zip(("height", "width"), _SIZE, strict=True)]


def _augment(level: int, brightness: int, contrast: float) -> Keys:
    keys = {"scale": [1, 1], "shift": 0, "saturation": 0, "hue": 0, "flip": "auto", "brightness": 0.0, "contrast": 0.0}
    if level > 0:
        keys |= {"brightness": round(brightness / 255, 4), "contrast": contrast}
    if level > 1:
        keys |= {"hue": 0.15, "saturation": [0.5, 0.6]}
    return keys


def _zoom(hypes: Hypes) -> Keys:
    if not hypes("jitter.random_resize", False):
        return {}
    scale = [hypes("jitter.lower_size"), hypes("jitter.upper_size")]
    return {"scale": scale, "scale_sigma": hypes("jitter.sig"), "scale_chance": hypes("jitter.res_chance")}
