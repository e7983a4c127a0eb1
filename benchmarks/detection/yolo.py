"""Ultralytics with timm's ResNet-18 under YOLO11n's neck and head. It is no dependency, so install it first."""

import itertools
import os
import statistics
import time
from pathlib import Path

import timm
import torch
import yaml
from torchvision.transforms import Normalize

from raytrain.host import keep_freed_memory

# For minutes on a CPU: small images, and KITTI's wide frames without the padding of a square.
SHAPES = {"bccd": {"imgsz": 320}, "raccoon": {"imgsz": 256}, "kitti_object": {"imgsz": 640, "rect": True}}


def _model_file(folder: Path) -> Path:
    """YOLO11n's own file, with the layers below SPPF replaced. The layers keep their numbers."""
    import ultralytics

    model = yaml.safe_load((Path(ultralytics.__file__).parent / "cfg/models/11/yolo11.yaml").read_text())
    layers = [[-1, 1, "nn.Identity", []] for _ in range(9)]
    layers[0] = [-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]]
    for number, channels, output in ((4, 128, 6), (6, 256, 7), (8, 512, 8)):
        layers[number] = [0, 1, "Index", [channels, output]]
    model["backbone"][:9] = layers
    (folder / "yolo11n-resnet.yaml").write_text(yaml.safe_dump(model))
    return folder / "yolo11n-resnet.yaml"


def train(name: str, folder: Path, epochs: int) -> tuple[list, float]:
    """The detections on the scored images, and the median seconds of an epoch."""
    threads = torch.get_num_threads()
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder), "YOLO_VERBOSE": "false"}
    from ultralytics.utils import SETTINGS

    SETTINGS.update(mlflow=False, raytune=False, sync=False)
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Trainer(DetectionTrainer):
        def get_model(self, *arguments, **options):
            model = super().get_model(*arguments, **options)
            pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True)
            encoder = model.model[0].m
            for layer, source in zip(encoder, pretrained.children(), strict=False):
                layer.load_state_dict(source.state_dict())
            normalize = Normalize(pretrained.pretrained_cfg["mean"], pretrained.pretrained_cfg["std"])
            encoder[0] = torch.nn.Sequential(normalize, encoder[0])
            return model.to(memory_format=torch.channels_last)

        def validate(self):
            return {}, 0.0

        def final_eval(self):
            pass

    keep_freed_memory()  # as raytrain does for itself
    marks = []

    def mark(trainer):
        torch.set_num_threads(threads)  # Ultralytics leaves a core idle
        marks.append(time.perf_counter())

    model = YOLO(_model_file(folder), task="detect")
    model.add_callback("on_train_start", mark)
    model.add_callback("on_train_epoch_end", mark)
    shape = SHAPES[name]
    # `nbs` is the batch, since gradients accumulated over 64 images would leave it an eighth of the updates.
    settings = {
        "batch": 8,
        "nbs": 8,
        "cache": "ram",
        "val": False,
        "plots": False,
        "pretrained": False,
        "device": "cpu",
    }
    model.train(Trainer, data=folder / "yolo/data.yaml", project=folder, epochs=epochs, **settings, **shape)
    results = YOLO(model.trainer.last).predict(folder / "yolo/images/val", conf=0.001, imgsz=shape["imgsz"])
    found = [
        (Path(result.path).name, result.names[int(row[5])], row[:4], row[4])
        for result in results
        for row in result.boxes.data.tolist()
    ]
    return found, statistics.median(end - start for start, end in itertools.pairwise(marks))
