"""Times `raytrain init` on folders of 100,000 files in several layouts, from the start of its process to the end.

python -m benchmarks.init_speed [LAYOUT...] [--files 100000]
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from benchmarks.harness import processor

TARGET_SECONDS, CLASSES, LINKS_PER_FILE = 10, 10, 10_000
Files = Iterator[tuple[str, bytes]]


def encoded(image: Image.Image, format: str) -> bytes:
    image.save(content := io.BytesIO(), format)
    return content.getvalue()


PHOTO = encoded(Image.radial_gradient("L").resize((640, 480)).convert("RGB"), "JPEG")
MASK = encoded(Image.radial_gradient("L").resize((640, 480)).point(lambda value: value // 100), "PNG")
BOX = "<xmin>8</xmin><ymin>8</ymin><xmax>99</xmax><ymax>99</ymax>"


def image_folder(count: int) -> Files:
    yield from ((f"class{n % CLASSES}/{n}.jpg", PHOTO) for n in range(count))


def photos(count: int) -> Files:
    yield from ((f"{n}.jpg", PHOTO) for n in range(count))


def kaggle(count: int) -> Files:
    yield from ((f"train_images/{n}.jpg", PHOTO) for n in range(count))
    yield "train.csv", "\n".join(["id,label", *(f"{n},class{n % CLASSES}" for n in range(count))]).encode()


def coco(count: int) -> Files:
    yield from ((f"train2017/{n}.jpg", PHOTO) for n in range(count))
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(count)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [8, 8, 91, 91]} for n in range(count)],
        "categories": [{"id": 1, "name": "thing"}],
    }
    yield "annotations/instances_train2017.json", json.dumps(content).encode()


def paired(folder: str, suffix: str, label: bytes) -> Callable[[int], Files]:
    def files(count: int) -> Files:
        for n in range(count // 2):
            yield from ((f"images/{n}.jpg", PHOTO), (f"{folder}/{n}{suffix}", label))

    return files


LAYOUTS = {
    **{layout.__name__: layout for layout in (image_folder, photos, kaggle, coco)},
    "yolo": paired("labels", ".txt", b"0 0.5 0.5 0.2 0.2\n1 0.3 0.3 0.1 0.1\n"),
    "voc": paired(
        "Annotations",
        ".xml",
        f"<annotation><object><name>a</name><bndbox>{BOX}</bndbox></object></annotation>".encode(),
    ),
    "mask_folder": paired("masks", ".png", MASK),
}


def write(root: Path, files: Files) -> None:
    """Files of one content are hard links to a few."""
    originals: dict[bytes, Path] = {}
    for number, (name, content) in enumerate(files):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if number % LINKS_PER_FILE == 0:
            originals.clear()
        if content in originals:
            os.link(originals[content], path)
        else:
            originals.setdefault(content, path).write_bytes(content)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS))
    parser.add_argument("--files", type=int, default=100_000)
    arguments = parser.parse_args()
    print(f"{processor()}; {arguments.files:,} files in the page cache; the target is {TARGET_SECONDS} s")
    for name in arguments.layouts:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, "data"), LAYOUTS[name](arguments.files))
            command = [sys.executable, "-m", "raytrain", "init", f"{folder}/data", "--out", f"{folder}/recipe.yaml"]
            start, cpu_start = time.monotonic(), cpu_seconds()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"  {name:14} {time.monotonic() - start:5.1f} s, with {cpu_seconds() - cpu_start:5.1f} s of CPU")


if __name__ == "__main__":
    main()
