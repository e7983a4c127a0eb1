"""Labelling tools that export many images' shapes in one file."""

import re
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import IMAGE_SUFFIXES, having
from raytrain.formats.finding.folder_names import split_in
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.splits import by_split
from raytrain.formats.inventory import head_of
from raytrain.formats.labels.drawn import Drawing, DrawnFormat
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath


class Export(NamedTuple):
    drawings: list[Drawing]
    subsets: dict[str, str]
    """By image, where the tool itself divides them."""
    labels: list[str]
    """In the tool's order, if it has one."""


class ExportFormat(DrawnFormat):
    suffix: ClassVar[str]
    signature: ClassVar[re.Pattern[str]]
    """Is found at the start of the tool's files."""
    expected: ClassVar[str]

    def export(self, file: StoragePath, finder: ImageFinder, remarks: Remarks) -> Export:
        raise NotImplementedError

    def read(self) -> Dataset:
        root, remarks = self.folder(), Remarks()
        files = self.all_files(root)
        candidates = having(files, (self.suffix,))
        # Without any that looks right, reading the others shows what is wrong with them.
        own = [path for path in candidates if self.signature.search(head_of(root.at(path)))] or candidates
        if not own:
            raise self.wrong_layout(self.expected)
        finder = ImageFinder(root, having(files, IMAGE_SUFFIXES))
        exports = {path: self.export(root.at(path), finder, remarks) for path in own}
        drawings = [drawing for export in exports.values() for drawing in export.drawings]
        _refuse_repeats(drawings)
        places = self._places(root, exports)
        splits = [[places[place] for place in side] for side in self.splits_by_folder(root, list(places))]
        if not splits[1]:
            self.refuse_unused_validation(root, finder.images, {drawing.image for drawing in splits[0]})
        return self.dataset(root, splits, remarks, [name for export in exports.values() for name in export.labels])

    def _places(self, root: StoragePath, exports: dict[str, Export]) -> dict[str, Drawing]:
        """Each drawing by a path that says its split: one made up of its subset or its file, or the image's own."""
        split_of_file = {
            path: split for split, paths in by_split(root, list(exports), by_file_name=True).items() for path in paths
        }
        places: dict[str, Drawing] = {}
        for path, export in exports.items():
            for drawing in export.drawings:
                subset = export.subsets.get(drawing.image, "")
                is_named = path in ((root / given).path for given in (self.train, self.val) if given)
                if folder := subset if subset in (self.train, self.val) else split_in(subset):
                    place = root / folder / str(len(places))
                elif is_named or split_of_file[path]:
                    place = root.at(path) / (split_of_file[path] or "") / str(len(places))
                else:
                    place = root.at(drawing.image)
                places[place.path] = drawing
        return places


def _refuse_repeats(drawings: Iterable[Drawing]) -> None:
    first: dict[str, Drawing] = {}
    for drawing in drawings:
        if (other := first.setdefault(drawing.image, drawing)) is not drawing:
            raise InputError(f"{other.where} and {drawing.where} both label {drawing.image}. Remove or exclude one")
