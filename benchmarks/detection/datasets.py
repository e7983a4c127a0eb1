"""Three public detection sets, written with the same boxes as COCO's files and as YOLO's, and scored by pycocotools.

Each has images on which defaults may be chosen, and others on which results are reported.
"""

import contextlib
import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image


@dataclass(frozen=True)
class Labelled:
    image: Path
    boxes: list[tuple[str, list[float]]]
    """Each class name and its corners."""
    ignored: tuple[tuple[str, list[float]], ...] = ()
    """Where a detection of that class is neither right nor wrong. Neither trainer sees these."""


@dataclass(frozen=True)
class Split:
    classes: tuple[str, ...]
    train: list[Labelled]
    scored: list[Labelled]


def _voc(image: Path, xml: Path) -> Labelled:
    boxes = [
        (found.findtext("name"), [float(found.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")])
        for found in ElementTree.parse(xml).iter("object")
    ]
    return Labelled(image, [(name, box) for name, box in boxes if box[2] > box[0] and box[3] > box[1]])


def bccd(root: Path, choosing: bool) -> Split:
    def listed(name: str) -> list[Labelled]:
        stems = (root / f"ImageSets/Main/{name}.txt").read_text().split()
        return [_voc(root / f"JPEGImages/{stem}.jpg", root / f"Annotations/{stem}.xml") for stem in stems]

    return Split(("Platelets", "RBC", "WBC"), listed("train"), listed("val" if choosing else "test"))


def raccoon(root: Path, choosing: bool) -> Split:
    """It has no split, so the distinct photos are dealt out in the order of their hashes."""
    distinct = {hashlib.sha256(path.read_bytes()).digest(): path for path in sorted((root / "images").iterdir())}
    photos = [_voc(path, root / f"annotations/{path.stem}.xml") for _, path in sorted(distinct.items())]
    return Split(("raccoon",), photos[80:], photos[:40] if choosing else photos[40:80])


def kitti_object(root: Path, choosing: bool) -> Split:
    classes = ("Car", "Cyclist", "Pedestrian")
    ignored_for = {"DontCare": classes, "Van": ("Car",), "Person_sitting": ("Pedestrian",)}

    def frame(image: Path) -> Labelled:
        lines = [line.split() for line in (root / f"training/label_2/{image.stem}.txt").read_text().splitlines()]
        boxes = [(line[0], [float(number) for number in line[4:8]]) for line in lines]
        ignored = tuple((name, box) for kind, box in boxes for name in ignored_for.get(kind, ()))
        return Labelled(image, [(kind, box) for kind, box in boxes if kind in classes], ignored)

    train, val = (
        [frame(root / line.split()[0]) for line in (root / f"{name}.txt").read_text().splitlines()]
        for name in ("train", "val")
    )
    return Split(classes, train[:-15], train[-15:]) if choosing else Split(classes, train, val)


DATASETS = {"bccd": bccd, "raccoon": raccoon, "kitti_object": kitti_object}


def write(split: Split, folder: Path) -> None:
    """`coco/` and `yolo/` for the trainers, and `truth.json` for the score."""
    for part, samples in (("train", split.train), ("val", split.scored)):
        for place in (f"coco/{part}", "coco/annotations", f"yolo/images/{part}", f"yolo/labels/{part}"):
            (folder / place).mkdir(parents=True, exist_ok=True)
        for sample in samples:
            for place in (f"coco/{part}", f"yolo/images/{part}"):
                (folder / place / sample.image.name).write_bytes(sample.image.read_bytes())
            (folder / f"yolo/labels/{part}/{sample.image.stem}.txt").write_text(_yolo_text(sample, split.classes))
        (folder / f"coco/annotations/instances_{part}.json").write_text(_coco_text(samples, split.classes, False))
    (folder / "truth.json").write_text(_coco_text(split.scored, split.classes, True))
    description = {"path": str(folder / "yolo"), "train": "images/train", "val": "images/val", "names": split.classes}
    (folder / "yolo/data.yaml").write_text(json.dumps(description))


def _yolo_text(sample: Labelled, classes: tuple[str, ...]) -> str:
    width, height = Image.open(sample.image).size
    return "".join(
        f"{classes.index(name)} {(left + right) / 2 / width} {(top + bottom) / 2 / height} "
        f"{(right - left) / width} {(bottom - top) / height}\n"
        for name, (left, top, right, bottom) in sample.boxes
    )


def _coco_text(samples: list[Labelled], classes: tuple[str, ...], with_ignored: bool) -> str:
    images, annotations = [], []
    for image_id, sample in enumerate(samples, 1):
        width, height = Image.open(sample.image).size
        images.append({"id": image_id, "file_name": sample.image.name, "width": width, "height": height})
        for is_crowd, boxes in enumerate((sample.boxes, sample.ignored if with_ignored else ())):
            for name, (left, top, right, bottom) in boxes:
                box = [left, top, right - left, bottom - top]
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": image_id, "category_id": classes.index(name) + 1}
                    | {"bbox": box, "area": box[2] * box[3], "iscrowd": is_crowd}
                )
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    return json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})


def score(folder: Path, found: list[tuple[str, str, list[float], float]]) -> tuple[float, float]:
    """AP and AP50 of (file name, class name, corners, score)."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "truth.json")
        image_ids = {image["file_name"]: image["id"] for image in truth.imgs.values()}
        class_ids = {category["name"]: category["id"] for category in truth.cats.values()}
        results = [
            {"image_id": image_ids[file], "category_id": class_ids[name], "score": confidence}
            | {"bbox": [left, top, right - left, bottom - top]}
            for file, name, (left, top, right, bottom), confidence in found
        ]
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0]), float(evaluation.stats[1])
