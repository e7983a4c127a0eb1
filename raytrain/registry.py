"""Task types, formats and scorers by name. Nothing is imported until a recipe uses it."""

import importlib
import re
from typing import Any

from raytrain.errors import suggest

# name: (the task class, its recipe keys). The keys live apart, so that a recipe is checked without importing torch.
TASK_TYPES = {
    "attributes": ("attributes.task:Attributes", "attributes.spec:AttributesSpec"),
    "captioning": ("captioning.task:Captioning", "captioning.spec:CaptioningSpec"),
    "classification": ("classification.task:Classification", "classification.spec:ClassificationSpec"),
    "detection": ("detection.task:Detection", "detection.spec:DetectionSpec"),
    "embedding": ("embedding.task:Embedding", "embedding.spec:EmbeddingSpec"),
    "lanes": ("lanes.task:Lanes", "lanes.spec:LanesSpec"),
    "local_features": ("local_features.task:LocalFeatures", "local_features.spec:LocalFeaturesSpec"),
    "segmentation": ("segmentation.task:Segmentation", "segmentation.spec:SegmentationSpec"),
    "video": ("video.task:Video", "video.spec:VideoSpec"),
}

FORMATS = {
    "bdd100k": "bdd100k:Bdd100k",
    "cityscapes": "cityscapes:Cityscapes",
    "coco": "coco:Coco",
    "coco_captions": "coco_captions:CocoCaptions",
    "colmap": "colmap:Colmap",
    "culane": "culane:Culane",
    "cvat": "cvat:Cvat",
    "flickr": "flickr:Flickr",
    "hpatches": "hpatches:Hpatches",
    "image_folder": "image_folder:ImageFolder",
    "image_list": "image_list:ImageList",
    "image_names": "image_names:ImageNames",
    "kitti_object": "kitti_object:KittiObject",
    "kitti_road": "kitti_road:KittiRoad",
    "label_studio": "label_studio:LabelStudio",
    "labelme": "labelme:Labelme",
    "lift_h5": "lift_h5:LiftH5",
    "market1501": "market1501:Market1501",
    "mars": "mars:Mars",
    "mask_folder": "mask_folder:MaskFolder",
    "mot": "mot:Mot",
    "moving_shapes": "moving_shapes:MovingShapes",
    "parquet": "parquet:Parquet",
    "photos": "photos:Photos",
    "phototour": "phototour:Phototour",
    "road_scenes": "road_scenes:RoadScenes",
    "shapes": "shapes:Shapes",
    "table": "table:Table",
    "textures": "textures:Textures",
    "tusimple": "tusimple:Tusimple",
    "ucf101": "ucf101:Ucf101",
    "video_folder": "video_folder:VideoFolder",
    "video_list": "video_list:VideoList",
    "voc": "voc:Voc",
    "yolo": "yolo:Yolo",
}

SCORERS = {
    "captions": "captions:Captions",
    "coco": "coco:Coco",
    "culane": "culane:Culane",
    "fusion": "fusion:Fusion",
    "kitti_object": "kitti_object:KittiObject",
    "kitti_road": "kitti_road:KittiRoad",
    "tusimple": "tusimple:Tusimple",
}


def task_class(name: str) -> Any:
    if name in TASK_TYPES:
        return _load(f"raytrain.tasks.{TASK_TYPES[name][0]}")
    return _load_users(name, "task type", list(TASK_TYPES), "raytrain.tasks.base:Task")


def task_spec_class(name: str) -> Any:
    return _load(f"raytrain.tasks.{TASK_TYPES[name][1]}") if name in TASK_TYPES else task_class(name).Spec


def format_class(name: str) -> Any:
    if name in FORMATS:
        return _load(f"raytrain.formats.{FORMATS[name]}")
    return _load_users(name, "format", list(FORMATS), "raytrain.formats.base:Format")


def merged_format_class() -> Any:
    """What a list of datasets becomes."""
    return _load("raytrain.formats.merged:Merged")


def scorer_class(name: str) -> Any:
    if name in SCORERS:
        return _load(f"raytrain.scorers.{SCORERS[name]}")
    return _load_users(name, "benchmark", list(SCORERS), "raytrain.scorers.base:Scorer")


def backbone_class(name: str) -> Any:
    return _load_users(name, "encoder", [], "raytrain.encoders.backbone:Backbone")


def is_users(name: str) -> bool:
    """timm's sources have a colon too, as in `hf-hub:timm/resnet18`."""
    return bool(re.fullmatch(r"(?!(hf_hub|timm):)[\w.]+:\w+", name))


def _load(target: str) -> Any:
    module, _, attribute = target.partition(":")
    return getattr(importlib.import_module(module), attribute)


def _load_users(target: str, kind: str, known: list[str], base: str) -> Any:
    if ":" not in target:
        raise ValueError(f"unknown {kind} '{target}'; {suggest(target, known)}")
    try:
        loaded = _load(target)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load '{target}': {error}. Install it, or add its folder to python_path") from error
    if not (isinstance(loaded, type) and issubclass(loaded, _load(base))):
        raise ValueError(f"'{target}' is not a subclass of {base.replace(':', '.')}")
    return loaded
