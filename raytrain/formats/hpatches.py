"""Sequences of a flat scene with homographies from the first image, named as HPatches or Oxford names them."""

import posixpath
import re

import numpy as np
import pyarrow as pa

from raytrain.data.labels import keypoints
from raytrain.data.samples import Dataset, array_column
from raytrain.errors import InputError, suggest
from raytrain.formats.base import each_readable, fields_of, files_in, numbers_of
from raytrain.formats.keypoints import KeypointFormat, Sightings, keypoint_table
from raytrain.recipe.fields import Count
from raytrain.storage import StoragePath

_HOMOGRAPHY = re.compile(r"(?i)H_?1(?:_|to)(\d+)p?(?:\.txt)?")
_IMAGE = re.compile(r"(?i)(?:img)?(\d+)\.\w+")


class Hpatches(KeypointFormat):
    """For evaluation: every sequence is scored. SIFT's points in the first image are carried into the others."""

    sequences: list[str] | None = None
    """By default every folder with images 1, 2 and so on and their homographies."""
    points: Count = 500
    """The most that are taken from a sequence."""

    def read(self) -> Dataset:
        root = self.folder()
        folders = [
            root,
            *root.folders(),
            *(inner for each in root.folders() if "hpatches" in each.name.lower() for inner in each.folders()),
        ]
        found = {folder.name: views for folder in folders if (views := _views(folder))}
        for name in set(self.sequences or ()) - found.keys():
            raise InputError(f"{root} has no sequence '{name}'; {suggest(name, found)}")
        chosen, unreadable = [found[name] for name in self.sequences or found], list[str]()
        if not chosen:
            raise self.wrong_layout(
                "folders with 1.ppm to 6.ppm and H_1_2 to H_1_6, or img1 to img6 and H1to2p to H1to6p"
            )
        tables = each_readable(
            lambda at: self._table(root, chosen[at], at), [views[0][0].parent for views in chosen], unreadable
        )
        self.refuse_unreadable(unreadable, tables)
        return Dataset(root, pa.concat_tables(tables), pa.concat_tables(tables), unreadable=unreadable)

    def _table(self, root: StoragePath, views: list[tuple[StoragePath, np.ndarray]], number: int) -> pa.Table:
        images = [keypoints.grey(file.read_within()) for file, _ in views]
        own = keypoints.sift_keypoints(images[0])
        own = own[own[:, 2] >= self.least_scale][: self.points]
        points = number * self.points + np.arange(len(own))
        sightings = [
            Sightings(
                root.relative(file.path),
                (image.shape[0], image.shape[1]),
                keypoints.carried(own, matrix),
                points,
                number,
            )
            for (file, matrix), image in zip(views, images, strict=True)
        ]
        matrices = np.stack([matrix for _, matrix in views]).repeat(len(own), 0)
        return keypoint_table(sightings).append_column("from_first", array_column(matrices))


def _views(folder: StoragePath) -> list[tuple[StoragePath, np.ndarray]]:
    """Each image, with the homography that leads to it from the first."""
    children = [each for each in folder.children() if not each.name.startswith(".")]
    matrices = {int(match[1]): each for each in children if (match := _HOMOGRAPHY.fullmatch(each.name))}
    if not matrices:
        return []
    images = {
        int(match[1]): folder.at(path)
        for path in files_in(folder)
        if (match := _IMAGE.fullmatch(posixpath.relpath(path, folder.path)))
    }
    if lacking := sorted(({1} | matrices.keys()) - images.keys()):
        raise InputError(f"{folder} has no image {lacking[0]}, which its homographies need")
    return [(images[1], np.eye(3)), *((images[number], _homography(matrices[number])) for number in sorted(matrices))]


def _homography(file: StoragePath) -> np.ndarray:
    rows = [numbers_of(fields, where) for where, fields in fields_of(file)]
    if list(map(len, rows)) != [3, 3, 3]:
        raise InputError(f"{file}: a homography is 3 lines of 3 numbers, but its lines have {list(map(len, rows))}")
    if np.linalg.matrix_rank(rows) < 3:
        raise InputError(f"{file}: this matrix has no inverse, so it is no homography")
    return np.array(rows)
