"""The files of LIFT's own trainer: each photo has `<name>-kp-minsc-2.0.h5`, and lists and a table split them."""

import io
import re

import numpy as np
import pyarrow as pa

from raytrain.data.decoders import upright_size
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import HELD_OUT, each_readable, files_in, lines_of, stem
from raytrain.formats.keypoints import KeypointFormat, Sightings, keypoint_table, with_background
from raytrain.storage import StoragePath

_KEYPOINT_SUFFIX = re.compile(r"-kp-minsc-[\d.]+?(\.h5)?$")
_MAX_BACKGROUND_POINTS = 1000


class LiftH5(KeypointFormat):
    def read(self) -> Dataset:
        root, unreadable = self.folder(), list[str]()
        splits = [self.train or "train", *([] if self.val == HELD_OUT else [self.val or "val"])]
        tables = [self._table(root, split, unreadable) for split in splits]
        return Dataset(root, tables[0], tables[1] if tables[1:] else None, unreadable=unreadable)

    def _table(self, root: StoragePath, split: str, unreadable: list[str]) -> pa.Table:
        split_files = [file for file in root.children() if file.name.startswith("split-")]
        listed = next((file for file in split_files if f"-{split}-" in file.name and file.name.endswith(".txt")), None)
        indices = next((file for file in split_files if file.name.endswith(".h5")), None)
        if not (listed and indices):
            raise self.wrong_layout(f"split-60-20-20-{split}-minsc-2.0.h.txt and split-60-20-20-minsc-2.0.h5")
        (wanted,) = _arrays(indices, f"indices_{split}")
        photos = {stem(path): path for path in files_in(root)}
        files = [root / f"{line.removesuffix('.h5')}.h5" for _, line in lines_of(listed)]
        stems = [_KEYPOINT_SUFFIX.sub("", file.path) for file in files]
        images = [root.at(photos.get(name, f"{name}.jpg")) for name in stems]

        def read(index: int) -> Sightings:
            with images[index].open() as file:
                frame = upright_size(file, as_stored=True)
            valid, others = _arrays(files[index], "valid_keypoints", "other_keypoints")
            if valid.size and (valid.ndim != 2 or valid.shape[1] < 5):
                raise InputError(f"{files[index]}: valid_keypoints should be rows of x, y, scale, angle and point")
            valid, others = (rows.reshape(len(rows), -1) if rows.size else np.zeros((0, 6)) for rows in (valid, others))
            kept = valid[np.isin(valid[:, 4], wanted) & (valid[:, 2] >= self.least_scale)]
            detected = np.vstack([valid[:, :4], others[:, :4]])
            count = min(_MAX_BACKGROUND_POINTS, len(kept))
            extended = with_background(kept[:, :4], kept[:, 4], detected, frame, count, [self.split_seed, index])
            return Sightings(root.relative(images[index].path), frame, *extended, index)

        sightings = each_readable(read, images, unreadable)
        self.refuse_unreadable(unreadable, sightings)
        return keypoint_table(sightings)


def _arrays(file: StoragePath, *keys: str) -> list[np.ndarray]:
    import h5py

    try:
        with h5py.File(io.BytesIO(file.read())) as opened:
            return [np.asarray(opened[key]) for key in keys]
    except (OSError, KeyError) as error:
        raise InputError(f"cannot read {' and '.join(keys)} from {file}: {error}") from None
