from typing import Literal

import numpy as np

from raytrain.data.labels.lanes import CULANE_FRAME
from raytrain.errors import InputError
from raytrain.formats.base import child, files_in, stem
from raytrain.formats.culane import LINES, read_categories, read_entries, read_lanes
from raytrain.host import on_all_cores
from raytrain.recipe.fields import Count, Fraction, Size
from raytrain.scorers.base import FileScorer, Say
from raytrain.storage import StoragePath
from raytrain.tasks.lanes.official import culane_counts, culane_scores, stroke_width


class Culane(FileScorer):
    """The truth is a list of images, the dataset's folder for its `list/test.txt`, or any folder of `.lines.txt`."""

    missing: Literal["refuse", "skip", "empty"] = "empty"
    iou: Fraction = 0.5
    """The IoU threshold for a true positive; 0.3 is also customary."""
    frame: Size = CULANE_FRAME
    """The images' height and width."""
    width: Count | None = None
    """The width that lanes are drawn at: by default 30 pixels for CULane's images, and in proportion for others."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        image_list = truth if truth.is_file() else child(truth / "list", "test.txt")
        root = _dataset_root(truth) if truth.is_file() else truth
        predicted, truths = _lines_in(predictions), _lines_in(root)
        if not truths:
            raise InputError(f"{root} holds no {LINES} files")
        names = [stem(entry.image) for entry in read_entries(image_list)] if image_list else list(truths)
        if absent := [name for name in names if name not in truths]:
            how_many = f"{len(absent):,} of {len(names):,} images"
            say(f"{how_many} have no {LINES} in {root}, and so no lanes: {absent[0]}, ...")
        pairs = self.paired({name: root / f"{name}{LINES}" for name in names}, predicted, predictions, say)
        existing = {file.path for file in truths.values()}
        width = self.width or stroke_width(self.frame)

        def count(truth_file: StoragePath, predicted_file: StoragePath | None) -> tuple[int, int, int]:
            true_lanes = read_lanes(truth_file) if truth_file.path in existing else []
            predicted_lanes = read_lanes(predicted_file) if predicted_file else []
            return culane_counts(true_lanes, predicted_lanes, self.frame, width, self.iou)

        counts = np.array(on_all_cores(lambda pair: count(*pair), pairs))
        category_of = {(root / f"{stem(image)}{LINES}").path: index for image, index in read_categories(root).items()}
        categories = np.array([category_of.get(file.path, -1) for file, _ in pairs])
        return culane_scores(counts, categories) | {"images": len(pairs)}


def _dataset_root(image_list: StoragePath) -> StoragePath:
    above = [image_list.parent, image_list.parent.parent, image_list.parent.parent.parent]
    return next((folder for folder in above if (folder / "list").is_folder()), image_list.parent)


def _lines_in(folder: StoragePath) -> dict[str, StoragePath]:
    if not folder.is_folder():
        raise InputError(f"{folder} is not a folder")
    return {folder.relative(path)[: -len(LINES)]: folder.at(path) for path in files_in(folder, (LINES,))}
