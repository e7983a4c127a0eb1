from typing import Literal

import numpy as np

from raytrain.data.labels.lanes import CULANE_FRAME, Lane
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
    """A lane is found above this overlap; 0.3 is customary too."""
    frame: Size = CULANE_FRAME
    """The images' height and width."""
    width: Count | None = None
    """Of the strokes that are compared: by default 30 for CULane's images, and in proportion for others."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        listed = truth if truth.is_file() else child(truth / "list", "test.txt")
        root = (
            next((each for each in _folders_above(truth) if (each / "list").is_folder()), truth.parent)
            if truth.is_file()
            else truth
        )
        found, truths = _lines_in(predictions), _lines_in(root)
        if not truths:
            raise InputError(f"{root} holds no {LINES} files")
        names = [stem(entry.image) for entry in read_entries(listed)] if listed else list(truths)
        if absent := [name for name in names if name not in truths]:
            say(
                f"{len(absent):,} of {len(names):,} images have no {LINES} in {root}, and so no lanes: {absent[0]}, ..."
            )
        files = {name: root / f"{name}{LINES}" for name in names}
        pairs = self.paired(files, found, predictions, say)
        known, width = {each.path for each in truths.values()}, self.width or stroke_width(self.frame)

        def count(pair: tuple[StoragePath, StoragePath | None]) -> tuple[int, int, int]:
            true, guessed = _lanes(pair[0] if pair[0].path in known else None), _lanes(pair[1])
            return culane_counts(true, guessed, self.frame, width, self.iou)

        counts = np.array(on_all_cores(count, pairs))
        by_file = {(root / f"{stem(image)}{LINES}").path: each for image, each in read_categories(root).items()}
        return culane_scores(counts, np.array([by_file.get(file.path, -1) for file, _ in pairs])) | {
            "images": len(pairs)
        }


def _folders_above(file: StoragePath) -> list[StoragePath]:
    return [file.parent, file.parent.parent, file.parent.parent.parent]


def _lines_in(folder: StoragePath) -> dict[str, StoragePath]:
    if not folder.is_folder():
        raise InputError(f"{folder} is not a folder")
    return {folder.relative(path)[: -len(LINES)]: folder.at(path) for path in files_in(folder, (LINES,))}


def _lanes(file: StoragePath | None) -> list[Lane]:
    return read_lanes(file) if file else []
