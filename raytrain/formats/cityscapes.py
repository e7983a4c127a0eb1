"""Cityscapes: `leftImg8bit/<split>/<city>/`, and several kinds of mask for each image in `gtFine/`."""

import dataclasses

from raytrain.data.decoders import IGNORE, MaskCoding
from raytrain.data.samples import Dataset
from raytrain.formats.base import IMAGE_SUFFIXES, having, stem
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.labels.class_lists import CLASS_LISTS
from raytrain.formats.labels.masks import MaskFormat

# The classes that the benchmark scores, each with its value in `labelIds`. Their order is that of `labelTrainIds`.
STREET_CLASSES = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
_LABEL_IDS = 34
_MASK_ENDINGS = ("_gtfine_labeltrainids", "_gtfine_labelids", "_gtcoarse_labeltrainids", "_gtcoarse_labelids")


class Cityscapes(MaskFormat):
    def read(self) -> Dataset:
        root = self.folder()
        files = self.all_files(root)
        pictures = having(files, IMAGE_SUFFIXES)

        def ending_in(ending: str) -> list[str]:
            return [path for path in pictures if stem(path).lower().endswith(ending)]

        images, ending = ending_in("_leftimg8bit"), next(filter(ending_in, _MASK_ENDINGS), None)
        if not (images and ending):
            raise self.wrong_layout("*_leftImg8bit.png, and *_gtFine_labelIds.png or *_gtFine_labelTrainIds.png")
        is_benchmark = ending.endswith("_labelids") and not having(files, CLASS_LISTS)
        dataset = self.masked(
            ImageFinder(root, images), ending_in(ending), files, standard=_by_label_id() if is_benchmark else None
        )
        # Anyone may choose their own train ids, so only the benchmark's full set is given its names.
        if dataset.masks and not self.classes and dataset.masks.classes == tuple(map(str, range(len(STREET_CLASSES)))):
            return dataclasses.replace(dataset, masks=dataclasses.replace(dataset.masks, classes=tuple(STREET_CLASSES)))
        return dataset


def _by_label_id() -> MaskCoding:
    scored = {value: index for index, value in enumerate(STREET_CLASSES.values())}
    return MaskCoding(
        tuple(STREET_CLASSES), {value: scored.get(value, IGNORE) for value in (*range(_LABEL_IDS), IGNORE)}
    )
