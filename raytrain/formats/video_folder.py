"""A folder per class, of video files, `.npy` vectors or folders of frames; the same may lie under `train` and `val`."""

import posixpath

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, files_in
from raytrain.formats.class_folders import why_no_classes
from raytrain.formats.videos import MEDIA_SUFFIXES, Clip, VideoFormat, clip_of
from raytrain.storage import StoragePath


class VideoFolder(VideoFormat):
    def read(self) -> Dataset:
        root, unreadable = self.folder(), list[str]()
        train, val = self.splits(root)
        # A folder called `train` that holds the videos themselves is a class.
        if train and not (self.train or val or all("/" in train.relative(path) for path in self._videos(root, train))):
            train = None
        videos = self._videos(root, train or root)
        train_table = self.table(root, self._clips(root, train or root, videos), unreadable)
        val_table = (
            self.table(root, self._clips(root, val, self._videos(root, val)), unreadable) if train and val else None
        )
        doubt = None if self.exact_labels else why_no_classes(train or root, videos)
        return Dataset(root, train_table, val_table, unreadable=unreadable, unfit_keys=[doubt] if doubt else [])

    def _clips(self, root: StoragePath, folder: StoragePath, videos: list[str]) -> list[Clip]:
        loose = [folder.relative(path) for path in videos if "/" not in folder.relative(path)]
        if len(loose) == len(videos):
            raise self.wrong_layout(f"a folder of videos per label in {folder.name}/")
        if loose:
            raise InputError(f"{folder} holds videos outside any label's folder: {some(loose)}. Move or remove them")
        return [clip_of(root, path, folder.relative(path).partition("/")[0]) for path in videos]

    def _videos(self, root: StoragePath, folder: StoragePath) -> list[str]:
        """Pictures beside video files are thumbnails, and not frames."""
        paths = self.without_excluded(root, files_in(folder, (*MEDIA_SUFFIXES, *IMAGE_SUFFIXES)))
        files = [path for path in paths if path.lower().endswith(MEDIA_SUFFIXES)]
        frame_folders = {posixpath.dirname(path) for path in paths} - {folder.path, *map(posixpath.dirname, files)}
        return sorted([*files, *(path for path in frame_folders if "/" in folder.relative(path) or not files)])
