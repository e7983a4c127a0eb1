"""What the video formats share: a table with a row per video, whether that is a file, frames, a picture or vectors."""

import dataclasses
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from raytrain.data.media import video
from raytrain.data.media.video import VIDEO_SUFFIXES
from raytrain.data.video_decoders import read_vectors
from raytrain.errors import InputError
from raytrain.formats.base import IMAGE_SUFFIXES, FolderFormat, each_readable, file_column, files_in, stem, text_column
from raytrain.storage import StoragePath

MEDIA_SUFFIXES = (*VIDEO_SUFFIXES, ".npy")
_GROUP = re.compile(r"v_(.*_g\d+)_c\d+")  # UCF101's clips of one group come from one recording


@dataclass(frozen=True)
class Clip:
    source: str | bytes
    """A path, or a file's content."""
    name: str
    label: str | None = None
    captions: Sequence[str] = ()
    frames: int = 0
    width: int = 0
    """Of its vectors, if it is vectors."""
    files: Sequence[str] = ()
    flow_x: Sequence[str] = ()
    flow_y: Sequence[str] = ()


class VideoFormat(FolderFormat):
    opens_files: ClassVar[bool] = True

    def table(self, root: StoragePath, clips: Sequence[Clip], unreadable: list[str]) -> pa.Table:
        """Counts each clip's frames, which finds the empty and truncated files too."""
        names = [root.at(clip.source) if isinstance(clip.source, str) else clip.name for clip in clips]
        probed = each_readable(lambda index: _probed(root, clips[index]), names, unreadable)
        self.refuse_unreadable(unreadable, probed)
        if len({clip.width for clip in probed}) > 1:
            one, other = (pick(probed, key=lambda clip: clip.width) for pick in (min, max))
            raise InputError(f"{one.name} has vectors of {one.width or 'no'} values, and {other.name} of {other.width}")
        return clip_table(probed)


def clip_of(root: StoragePath, path: str, label: str | None = None, captions: Sequence[str] = ()) -> Clip:
    name = root.relative(path)
    has_suffix = name.lower().endswith((*MEDIA_SUFFIXES, *IMAGE_SUFFIXES))
    return Clip(path, stem(name) if has_suffix else name, label, captions)


def clip_table(clips: Sequence[Clip]) -> pa.Table:
    groups = [match[1] if (match := _GROUP.search(clip.name)) else clip.name for clip in clips]
    columns = {
        "image": file_column([clip.source for clip in clips]),
        "group": text_column(groups),
        **{key: text_column([getattr(clip, key) for clip in clips]) for key in ("name", "label")},
        **{key: pa.array([getattr(clip, key) for clip in clips]) for key in ("frames", "width")},
    }
    for key in ("captions", "files", "flow_x", "flow_y"):
        columns[key] = pa.array([getattr(clip, key) for clip in clips], pa.list_(pa.large_string()))
    return pa.table(columns)


def in_numeric_order(paths: Sequence[str]) -> list[str]:
    """So that frame 2 comes before frame 10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.lower()))


def _probed(root: StoragePath, clip: Clip) -> Clip:
    if isinstance(clip.source, bytes):
        frames, width = read_vectors(clip.source).shape
        return dataclasses.replace(clip, frames=frames, width=width)
    source = root.at(clip.source)
    clip = dataclasses.replace(clip, source=root.relative(clip.source))
    if source.name.lower().endswith(IMAGE_SUFFIXES) and not source.is_folder():
        return dataclasses.replace(clip, frames=1, files=[root.relative(source.path)])
    if source.is_folder():
        paths = in_numeric_order([root.relative(path) for path in files_in(source)])
        flow_x, flow_y = (
            [path for path in paths if posixpath.basename(path).lower().startswith(f"flow_{axis}")] for axis in "xy"
        )
        flow = {*flow_x, *flow_y}
        files = [path for path in paths if path not in flow]
        if not paths or len(flow_x) != len(flow_y):
            raise ValueError(f"it holds {len(files)} frames, {len(flow_x)} of flow_x and {len(flow_y)} of flow_y")
        return dataclasses.replace(clip, frames=len(files), files=files, flow_x=flow_x, flow_y=flow_y)
    if source.name.lower().endswith(".npy"):
        frames, width = read_vectors(source.read_within()).shape
        return dataclasses.replace(clip, frames=frames, width=width)
    with video.opened(source) as opened:
        return dataclasses.replace(clip, frames=opened.count())
