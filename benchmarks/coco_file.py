"""Reads a generated COCO file of 300 MB with the working tree and with a git revision: CPU time and peak memory.

python -m benchmarks.coco_file REVISION [--megabytes 300] [--boxes-only]
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import processor, verdict
from benchmarks.revisions import ROOT, checked_out

OBJECTS_PER_IMAGE, POLYGON_CORNERS, CLASSES = 7, 28, 80  # about as in COCO's train2017
OBJECTS_PER_CROWDED_IMAGE, ROUNDS, LINKS_PER_FILE = 40, 3, 10_000
READ = """
import json, sys, time
from raytrain.formats.coco import Coco
start = time.process_time()
table = Coco(format="coco", root=sys.argv[1]).read().train
seconds = time.process_time() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([seconds, int(peak) / 1e3, len(table["labels"].combine_chunks().flatten())]))
"""


def annotation(number: int, image: int, rng: np.random.Generator, boxes_only: bool) -> str:
    box = rng.uniform(10, 230, 4).round(2)
    outline = {} if boxes_only else {"segmentation": [rng.uniform(0, 480, 2 * POLYGON_CORNERS).round(2).tolist()]}
    fields = {"id": number, "image_id": image, "category_id": 1 + number % CLASSES, "iscrowd": 0}
    return json.dumps(outline | fields | {"bbox": box.tolist(), "area": round(box[2] * box[3], 2)}, separators=",:")


def generate(root: Path, megabytes: int, boxes_only: bool) -> None:
    """The images are hard links to a few files."""
    rng, per_image = np.random.default_rng(0), OBJECTS_PER_CROWDED_IMAGE if boxes_only else OBJECTS_PER_IMAGE
    for folder in ("annotations", "train2017"):
        (root / folder).mkdir(parents=True)
    Image.new("RGB", (640, 480)).save(picture := io.BytesIO(), "JPEG")
    with (root / "annotations/instances_train2017.json").open("w") as file:
        file.write('{"annotations":[')
        count = size = 0
        while size < megabytes * 1e6:
            size += file.write("," * bool(count) + annotation(count, count // per_image, rng, boxes_only))
            count += 1
        numbers = range(-(-count // per_image))
        images = [{"id": number, "file_name": f"{number:012}.jpg", "width": 640, "height": 480} for number in numbers]
        categories = [{"id": 1 + number, "name": f"class {number}"} for number in range(CLASSES)]
        file.write(f'],"images":{json.dumps(images)},"categories":{json.dumps(categories)}}}')
    paths = [root / "train2017" / image["file_name"] for image in images]
    for number, path in enumerate(paths):
        if number % LINKS_PER_FILE:
            os.link(paths[number - number % LINKS_PER_FILE], path)
        else:
            path.write_bytes(picture.getvalue())
    print(f"{processor()}; {count:,} objects on {len(images):,} images; median of {ROUNDS}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--boxes-only", action="store_true", help="no polygons, and so five times the objects")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        generate(data, arguments.megabytes, arguments.boxes_only)
        trees = {arguments.revision: checked_out(arguments.revision, Path(scratch)), "working tree": ROOT}
        results: dict[str, list[list[float]]] = {name: [] for name in trees}
        for _ in range(ROUNDS):
            for name, tree in trees.items():
                command, environment = [sys.executable, "-c", READ, data], os.environ | {"PYTHONPATH": str(tree)}
                results[name].append(json.loads(subprocess.check_output(command, cwd=tree, env=environment)))
    before, after = ([statistics.median(values) for values in zip(*runs, strict=True)] for runs in results.values())
    for name, (seconds, megabytes, objects) in zip(trees, (before, after), strict=True):
        print(f"  {name:14} {seconds:6.1f} s of CPU, {megabytes:6,.0f} MB at the peak, {objects:,} objects")
    verdict("time", before[0] / after[0], 3)
    verdict("memory", before[1] / after[1], 3)


if __name__ == "__main__":
    main()
