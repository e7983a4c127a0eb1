"""A folder per class, of video files, `.npy` vectors or folders of frames; the same may lie under `train` and `val`."""

import posixpath

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, files_in
from raytrain.formats.videos import MEDIA_SUFFIXES, Clip, VideoFormat, clip_of
from raytrain.storage import StoragePath


class VideoFolder(VideoFormat):
    def read(self) -> Dataset:
        root, unreadable = self.folder(), list[str]()
        train, val = self.splits(root)
        # A folder called `train` that holds the videos themselves is a class.
        if train and not (self.train or val or all("/" in train.relative(each) for each in _videos(train))):
            train = None
        tables = [
            self.table(root, self._clips(root, each), unreadable) if each else None
            for each in (train or root, train and val)
        ]
        return Dataset(root, tables[0], tables[1], unreadable=unreadable)

    def _clips(self, root: StoragePath, folder: StoragePath) -> list[Clip]:
        videos = _videos(folder)
        loose = [folder.relative(path) for path in videos if "/" not in folder.relative(path)]
        if len(loose) == len(videos):
            raise self.wrong_layout(f"a folder of videos per label in {folder.name}/")
        if loose:
            raise InputError(f"{folder} holds videos outside any label's folder: {some(loose)}. Move or remove them")
        return [clip_of(root, path, folder.relative(path).partition("/")[0]) for path in videos]


def _videos(folder: StoragePath) -> list[str]:
    """Pictures beside video files are thumbnails, and not frames."""
    paths = files_in(folder, (*MEDIA_SUFFIXES, *IMAGE_SUFFIXES))
    files = [path for path in paths if path.lower().endswith(MEDIA_SUFFIXES)]
    frames = {posixpath.dirname(path) for path in paths} - {folder.path, *map(posixpath.dirname, files)}
    return sorted([*files, *(each for each in frames if "/" in folder.relative(each) or not files)])
