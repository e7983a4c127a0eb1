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
        nested = [inner for outer in root.folders() if "hpatches" in outer.name.lower() for inner in outer.folders()]
        sequences = {folder.name: views for folder in (root, *root.folders(), *nested) if (views := _views(folder))}
        if unknown := [name for name in self.sequences or () if name not in sequences]:
            raise InputError(f"{root} has no sequence '{unknown[0]}'; {suggest(unknown[0], sequences)}")
        chosen = [sequences[name] for name in self.sequences or sequences]
        if not chosen:
            raise self.wrong_layout(
                "folders with 1.ppm to 6.ppm and H_1_2 to H_1_6, or img1 to img6 and H1to2p to H1to6p"
            )
        folders = [views[0][0].parent for views in chosen]
        unreadable: list[str] = []
        tables = each_readable(lambda index: self._table(root, chosen[index], index), folders, unreadable)
        self.refuse_unreadable(unreadable, tables)
        return Dataset(root, pa.concat_tables(tables), pa.concat_tables(tables), unreadable=unreadable)

    def _table(self, root: StoragePath, views: list[tuple[StoragePath, np.ndarray]], number: int) -> pa.Table:
        images = [keypoints.grey(file.read_within()) for file, _ in views]
        detected = keypoints.sift_keypoints(images[0])
        detected = detected[detected[:, 2] >= self.least_scale][: self.points]
        points = number * self.points + np.arange(len(detected))
        sightings = []
        for (file, matrix), image in zip(views, images, strict=True):
            frame = (image.shape[0], image.shape[1])
            warped = keypoints.carried(detected, matrix)
            sightings.append(Sightings(root.relative(file.path), frame, warped, points, number))
        matrices = np.stack([matrix for _, matrix in views]).repeat(len(detected), 0)
        return keypoint_table(sightings).append_column("from_first", array_column(matrices))


def _views(folder: StoragePath) -> list[tuple[StoragePath, np.ndarray]]:
    """Each image, with the homography that leads to it from the first."""
    children = [file for file in folder.children() if not file.name.startswith(".")]
    matrices = {int(match[1]): file for file in children if (match := _HOMOGRAPHY.fullmatch(file.name))}
    if not matrices:
        return []
    images = {
        int(match[1]): folder.at(path)
        for path in files_in(folder)
        if (match := _IMAGE.fullmatch(posixpath.relpath(path, folder.path)))
    }
    if missing := sorted(({1} | matrices.keys()) - images.keys()):
        raise InputError(f"{folder} has no image {missing[0]}, which its homographies need")
    return [(images[1], np.eye(3)), *((images[number], _homography(matrices[number])) for number in sorted(matrices))]


def _homography(file: StoragePath) -> np.ndarray:
    rows = [numbers_of(fields, where) for where, fields in fields_of(file)]
    if list(map(len, rows)) != [3, 3, 3]:
        raise InputError(f"{file}: a homography is 3 lines of 3 numbers, but its lines have {list(map(len, rows))}")
    if np.linalg.matrix_rank(rows) < 3:
        raise InputError(f"{file}: this matrix has no inverse, so it is no homography")
    return np.array(rows)
