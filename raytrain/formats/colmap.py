"""A COLMAP project: its images, a sparse model in text or binary, and the database that has the keypoints' scales."""

import contextlib
import sqlite3
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from raytrain.data.decoders import upright_size
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, child, each_readable, files_in, numbers_of
from raytrain.formats.keypoints import KeypointFormat, Sightings, keypoint_table, with_background
from raytrain.storage import StoragePath

_OBSERVATION = np.dtype([("x", "<f8"), ("y", "<f8"), ("point", "<i8")])
_MAX_BACKGROUND_POINTS = 1000
_GROUPS = 100


class Colmap(KeypointFormat):
    model: str | None = None
    """The folder within `root` that has `images.bin` or `images.txt`. By default the first there is."""
    database: str | None = None
    """By default the one `.db` file."""
    images: str = "images"
    """The folder that the model's names count from."""

    def read(self) -> Dataset:
        root = self.folder()
        files = files_in(root / self.model if self.model else root, ("/images.bin", "/images.txt"))
        if not files:
            raise self.wrong_layout("a sparse model with images.bin or images.txt")
        observed = dict(read_model(root.at(files[0])))
        keypoints = read_keypoints(self._database(root))
        names = sorted(observed)
        if unmatched := [name for name in names if len(keypoints.get(name, ())) != len(observed[name])]:
            raise InputError(
                f"the database's keypoints of {unmatched[0]} are not those of {files[0]}; give the model's own"
            )
        images = [(child(root, self.images.lower()) or root / self.images) / name for name in names]

        def read(index: int) -> Sightings:
            with images[index].open() as file:
                frame = upright_size(file, as_stored=True)
            detected, points = keypoints[names[index]], observed[names[index]]["point"]
            kept = (points >= 0) & (detected[:, 2] >= self.least_scale)
            count = min(_MAX_BACKGROUND_POINTS, kept.sum())
            extended = with_background(detected[kept], points[kept], detected, frame, count, [self.split_seed, index])
            return Sightings(root.relative(images[index].path), frame, *extended)

        unreadable: list[str] = []
        sightings = each_readable(read, images, unreadable)
        self.refuse_unreadable(unreadable, sightings)
        table = keypoint_table(sightings)
        # Points are seen from many images, so it is points that are held out.
        point_ids = table["point"].to_numpy()
        groups = np.where(point_ids < 0, np.arange(len(table)), point_ids) % _GROUPS
        table = table.set_column(table.schema.get_field_index("group"), "group", [groups])
        return Dataset(root, table, unreadable=unreadable)

    def _database(self, root: StoragePath) -> StoragePath:
        paths = [(root / self.database).path] if self.database else files_in(root, (".db",))
        if len(paths) != 1 or not root.at(paths[0]).is_file():
            raise InputError(
                f"{root} needs the one database that its model was built from, since only that has the keypoints' "
                f"scales; found {some(paths) or 'no .db file'}. Set the key database, or use the format photos"
            )
        return root.at(paths[0])


def read_model(file: StoragePath) -> Iterator[tuple[str, np.ndarray]]:
    """Each image's name and observations, in the order of its keypoints."""
    try:
        yield from _binary(file.read()) if file.name.lower().endswith(".bin") else _text(file)
    except (struct.error, ValueError) as error:
        raise InputError(f"{file} is cut short or damaged: {error}") from None


def _binary(content: bytes) -> Iterator[tuple[str, np.ndarray]]:
    (image_count,) = struct.unpack_from("<Q", content)
    offset = 8
    for _ in range(image_count):
        end = content.index(0, offset + 64)
        (count,) = struct.unpack_from("<Q", content, end + 1)
        observations = np.frombuffer(content, _OBSERVATION, min(count, len(content)), end + 9)
        yield content[offset + 64 : end].decode(), observations
        offset = end + 9 + count * _OBSERVATION.itemsize


def _text(file: StoragePath) -> Iterator[tuple[str, np.ndarray]]:
    name = None
    for number, line in enumerate(file.read_text().splitlines(), 1):
        fields = line.split(maxsplit=9)
        # An image without observations has an empty second line, which editors drop.
        if len(fields) == 10 and fields[9].strip().lower().endswith(IMAGE_SUFFIXES):
            name = fields[9].strip().replace("\\", "/")
        elif fields and not line.startswith("#"):
            values = np.array(numbers_of(line.split(), f"{file}, line {number}"))
            if name is None or len(values) % 3:
                raise InputError(f"{file}, line {number}: expected an image's line, and then triples of x, y and point")
            yield name, np.rec.fromarrays(values.reshape(-1, 3).T, _OBSERVATION)
            name = None


def read_keypoints(database: StoragePath) -> dict[str, np.ndarray]:
    if not database.is_local:
        raise InputError(f"{database}: SQLite reads only from a disk")
    query = "SELECT name, rows, cols, data FROM images JOIN keypoints USING (image_id) WHERE rows > 0"
    try:
        with contextlib.closing(sqlite3.connect(f"{Path(database.path).as_uri()}?mode=ro", uri=True)) as connection:
            records = connection.execute(query)
            stored = {name: np.frombuffer(data, "<f4").reshape(rows, cols) for name, rows, cols, data in records}
    except (sqlite3.Error, ValueError) as error:
        raise InputError(f"{database} is not a COLMAP database: {error}") from None
    keypoints = {}
    for name, values in stored.items():
        if values.shape[1] not in (4, 6):
            raise InputError(f"{database}: the keypoints of {name} have no scale; extract them with COLMAP's SIFT")
        x, y, *shape = values.astype(float).T
        if len(shape) == 4:
            a11, a12, a21, a22 = shape
            shape = [(np.hypot(a11, a21) + np.hypot(a12, a22)) / 2, np.arctan2(a21, a11)]
        keypoints[name] = np.column_stack([x - 0.5, y - 0.5, *shape])  # COLMAP's first pixel is centred on 0.5
    return keypoints
