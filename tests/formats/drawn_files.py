"""Small datasets as labelling tools write them, and what a reader makes of them."""

import json

import numpy as np
from PIL import Image

from raytrain import registry
from raytrain.data.decoders import MaskDecoder
from raytrain.data.samples import load

FRAME = HEIGHT, WIDTH = 40, 80


def write(root, files):
    """None is a photo, an array or a Pillow image a mask, a list or a dict JSON, and the rest text."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", FRAME[::-1], (len(name), sum(name.encode()) % 256, 99)).save(path)
        elif isinstance(content, np.ndarray | Image.Image):
            Image.fromarray(content).save(path) if isinstance(content, np.ndarray) else content.save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def read(format, root, **keys):
    return registry.format_class(format)(format=format, root=str(root), **keys).read()


def images(dataset):
    return [table["image"].to_pylist() if table else [] for table in (dataset.train, dataset.val)]


def boxes(table, row=0):
    labels, corners = table["labels"][row].as_py(), table["boxes"][row].as_py()
    return [(label, *np.round(box, 2).tolist()) for label, box in zip(labels, corners, strict=True)]


def mask(dataset, row=0):
    """Class indices."""
    return MaskDecoder(FRAME, dataset.masks)(load(dataset.root, dataset.train["mask"][row].as_py()))


def blocks(*layers, background=0):
    """Each layer is a value and its left, top, right and bottom."""
    values = np.zeros((*FRAME, *np.shape(background)), np.uint8) + np.uint8(background)
    for value, left, top, right, bottom in layers:
        values[top:bottom, left:right] = value
    return values
