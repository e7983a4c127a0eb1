"""MARS: `bbox_train/` and `bbox_test/` with a folder of frames per identity, and the official tables in `info/`."""

import io
import posixpath
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import FolderFormat, child, files_in, lines_of, path_column, text_column
from raytrain.recipe.fields import Count
from raytrain.storage import StoragePath

_NAME = re.compile(r"(\d{4}|00-1)C(\d)T(\d{4})F\d+\.", re.IGNORECASE)
_JUNK, _DISTRACTOR = -1, 0


@dataclass(frozen=True)
class Tracks:
    table: np.ndarray
    """Per tracklet: its first and last frame, counted from 1, its identity and its camera."""
    queries: np.ndarray
    """Rows of the table, from 0."""


def read_tracks(info: StoragePath, split: str) -> Tracks:
    def array(file: StoragePath, key: str) -> np.ndarray:
        from scipy.io import loadmat
        from scipy.io.matlab import MatReadError

        try:
            return np.asarray(loadmat(io.BytesIO(file.read()))[key], np.int64)
        except (OSError, ValueError, KeyError, MatReadError) as error:
            raise InputError(f"cannot read {key} from {file}: {error!r}") from None

    table = array(info / f"tracks_{split}_info.mat", f"track_{split}_info")
    queries = array(info / "query_IDX.mat", "query_IDX").ravel() - 1 if split == "test" else np.zeros(0, int)
    return Tracks(table, queries)


class Mars(FolderFormat):
    frames: Count | None = None
    """Score each tracklet by at most this many evenly spaced frames. By default all, as the protocol does."""

    def read(self) -> Dataset:
        root = self.folder()
        train, test = self.splits(root, usual=(["bbox_train"], ["bbox_test"]), aliases={"test": "bbox_test"})
        if train is None:
            raise self.wrong_layout("bbox_train/, bbox_test/ and info/")
        return Dataset(root, _training_frames(root, train), test and self._test_frames(root, test))

    def _test_frames(self, root: StoragePath, folder: StoragePath) -> pa.Table:
        """The gallery is every tracklet but the junk, queries included."""
        if (info := child(root, "info")) is None:
            raise InputError(
                f"{root} has no info/, which names the queries. It is in the repository MARS-evaluation. "
                "To validate on a share of the training identities instead, set val: none"
            )
        tracks, listed = read_tracks(info, "test"), child(info, "test_name.txt")
        paths = [f"{folder.path}/{name[:4]}/{name}" for _, name in lines_of(listed)] if listed else files_in(folder)
        frame_count = tracks.table[:, 1].max()
        if len(paths) != frame_count:
            raise InputError(f"{listed or folder} has {len(paths):,} frames, but {info} counts {frame_count:,}")
        kept = np.flatnonzero(tracks.table[:, 2] != _JUNK)
        spans = [np.arange(first - 1, last) for first, last in tracks.table[kept, :2]]
        counts = [min(len(span), self.frames or len(span)) for span in spans]
        frames = [span[np.linspace(0, len(span) - 1, n).astype(int)] for span, n in zip(spans, counts, strict=True)]
        tracklets = kept.repeat(counts)
        columns = {
            "image": path_column(root, [paths[frame] for frame in np.concatenate(frames)]),
            "label": text_column([f"{identity:04d}" for identity in tracks.table[tracklets, 2]]),
            "camera": tracks.table[tracklets, 3],
            "tracklet": tracklets,
            "is_query": np.isin(tracklets, tracks.queries),
        }
        return pa.table(columns | {"in_gallery": np.ones(len(tracklets), bool)})


def _training_frames(root: StoragePath, folder: StoragePath) -> pa.Table:
    """Junk and distractors are false alarms."""
    paths = files_in(folder)
    labels, cameras, tracklets = [], [], []
    for path in paths:
        if (match := _NAME.match(posixpath.basename(path))) is None:
            raise InputError(f"{folder.at(path)}: expected a name such as 0001C1T0058F003.jpg")
        identity = int(match[1]) if match[1].isdecimal() else _JUNK
        labels.append(match[1] if identity > _DISTRACTOR else str(_JUNK))
        cameras.append(int(match[2]))
        tracklets.append(identity * 100_000 + int(match[2] + match[3]))
    columns = {"image": path_column(root, paths), "label": text_column(labels)}
    return pa.table(columns | {"camera": cameras, "tracklet": tracklets})
