"""`from_torch`: a torch Dataset as files.

The sampler needs every label ahead, workers on other machines need the pixels, and a resume needs both after the
process that held the Dataset has gone. So it is read once, and stored.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from raytrain.data.decoders import IGNORE, as_rgb, grey_values
from raytrain.errors import InputError
from raytrain.storage import Location, StoragePath
from raytrain.tasks.reporting import png

_MARKER = ".from-torch"
Samples = Iterator[tuple[str, Image.Image, Any]]


def from_torch(train: Any, val: Any = None, *, out: Location, classes: Sequence[str] | None = None) -> dict[str, Any]:
    """Store Datasets of `(image, target)` in the folder `out`, and return the keys for a task's `data`.

    An image is a PIL image, or an array or tensor of 0 to 255 or 0 to 1, without augmentation. A target is a label, a
    mask, or `{"boxes": x1 y1 x2 y2, "labels": ...}`. `classes` names the numbers; by default `train.classes` does.
    """
    folder = StoragePath.parse(out)
    names = list(classes or getattr(train, "classes", None) or ())
    if folder.is_file() or (folder.children() and not (folder / _MARKER).is_file()):
        raise InputError(f"{folder} holds other files; name a new or empty folder")
    splits = {
        name: _samples(name, dataset) for name, dataset in (("train", train), ("val", val)) if dataset is not None
    }
    if (first := next(splits["train"], None)) is None:
        raise InputError("the training Dataset is empty")
    splits["train"] = itertools.chain([first], splits["train"])
    _, _, target = first
    format = "coco" if isinstance(target, Mapping) else "mask_folder" if np.asarray(target).ndim > 1 else "parquet"
    (folder / _MARKER).write(b"")
    for entry in folder.children():
        if entry.name in ("train", "val"):
            entry.remove()
    for name, samples in splits.items():
        _WRITERS[format](samples, folder / name, names)
    return {"format": format, "root": folder.uri} | ({"classes": names} if names and format == "mask_folder" else {})


def _samples(split: str, dataset: Any) -> Samples:
    items = dataset if hasattr(dataset, "__iter__") else map(dataset.__getitem__, range(len(dataset)))
    for index, item in enumerate(items):
        where = f"{split} sample {index}"
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise InputError(f"{where}: expected an image and a target, not {type(item).__name__}")
        yield where, _image(item[0], where), item[1]


def _image(given: Any, where: str) -> Image.Image:
    if isinstance(given, Image.Image):
        # 16 bits are kept, since their range is the whole dataset's.
        return Image.fromarray(grey_values(given)) if given.mode.startswith("I") else as_rgb(given)
    pixels = np.asarray(given)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and (hasattr(given, "numpy") or pixels.shape[2] > 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype.kind == "f" and pixels.size and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (255 * pixels).round().astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"{where}: expected an image of uint8, or of floats from 0 to 1, not {pixels.dtype} {list(pixels.shape)}. "
            "Leave Normalize and augmentation out of the Dataset; raytrain does both"
        )
    return as_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _stored(folder: StoragePath, name: str, image: Image.Image) -> str:
    with (folder / name).writing(durable=False) as file:
        file.write(png(image))
    return name


def _name(label: Any, names: Sequence[str], where: str) -> str:
    value = np.asarray(label)
    if value.size != 1 or value.dtype.kind not in "iubU":
        raise InputError(f"{where}: expected a label as one whole number or a name, not {label!r}")
    if names and value.dtype.kind != "U" and value.item() >= len(names):
        raise InputError(f"{where}: the label is {value.item()}, but there are {len(names)} classes")
    return str(names[value.item()] if names and value.dtype.kind != "U" and value.item() >= 0 else value.item())


def _labels(samples: Samples, folder: StoragePath, names: Sequence[str]) -> None:
    rows = [
        {"image": _stored(folder, f"{index:08d}.png", image), "label": _name(label, names, where)}
        for index, (where, image, label) in enumerate(samples)
    ]
    with (folder / "labels.parquet").writing() as file:
        pq.write_table(pa.Table.from_pylist(rows), file)


def _masks(samples: Samples, folder: StoragePath, names: Sequence[str]) -> None:
    for index, (where, image, target) in enumerate(samples):
        mask = np.asarray(target).squeeze()
        if mask.ndim != 2 or (mask % 1).any() or mask.max() > IGNORE:
            raise InputError(f"{where}: expected a mask as height x width class numbers, up to {IGNORE}")
        _stored(folder / "images", f"{index:08d}.png", image)
        pixels = np.where(mask < 0, IGNORE, mask).astype(np.uint8)
        _stored(folder / "masks", f"{index:08d}.png", Image.fromarray(pixels))


def _boxes(samples: Samples, folder: StoragePath, names: Sequence[str]) -> None:
    images, annotations, category_ids = [], list[dict[str, Any]](), dict[str, int]()
    for index, (where, image, target) in enumerate(samples):
        images.append({"id": index, "file_name": _stored(folder, f"{index:08d}.png", image)})
        has_keys = target.keys() >= {"boxes", "labels"}
        if not has_keys or np.asarray(target["boxes"]).size != 4 * len(target["labels"]):
            raise InputError(f"{where}: expected `boxes` as x1 y1 x2 y2, and as many `labels`")
        boxes = np.asarray(target["boxes"])
        for (left, top, right, bottom), label in zip(boxes.tolist(), target["labels"], strict=True):
            category_id = category_ids.setdefault(_name(label, names, where), len(category_ids) + 1)
            bbox = [left, top, right - left, bottom - top]
            annotations.append({"image_id": index, "category_id": category_id, "bbox": bbox})
    categories = [{"id": number, "name": name} for name, number in category_ids.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "boxes.json").write(json.dumps(content).encode())


_WRITERS = {"parquet": _labels, "mask_folder": _masks, "coco": _boxes}
