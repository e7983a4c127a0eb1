"""UCF101 with its official lists. The class is the folder's name, which the file's does not always spell alike."""

from typing import Literal

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, suggest
from raytrain.formats.base import child, fields_of, stem
from raytrain.formats.videos import Clip, VideoFormat, clip_of
from raytrain.storage import StoragePath


class Ucf101(VideoFormat):
    split: Literal[1, 2, 3] = 1
    """Which of the official splits. Its test list validates."""
    videos: str | None = None
    """The folder within `root` of the classes' folders, with videos or their frames. By default `UCF-101`."""

    def read(self) -> Dataset:
        root, unreadable = self.folder(), list[str]()
        lists = child(root, "ucftraintestlist") or root
        usual = ([f"trainlist0{self.split}"], [f"testlist0{self.split}"])
        train, val = self.splits(lists, (".txt",), usual, {"test": usual[1][0]})
        index = child(lists, "classind.txt")
        if not (train and index):
            raise self.wrong_layout(f"UCF-101/, and ucfTrainTestlist/ with classInd.txt and {usual[0][0]}.txt")
        numbers = {fields[-1]: fields[0] for _, fields in fields_of(index)}
        videos = root / self.videos if self.videos else child(root, "ucf-101", "ucf101", "videos") or root
        train_table = self.table(root, _listed(root, videos, train, numbers), unreadable)
        val_table = val and self.table(root, _listed(root, videos, val, numbers), unreadable)
        return Dataset(root, train_table, val_table, unreadable=unreadable)


def _listed(root: StoragePath, videos: StoragePath, file: StoragePath, numbers: dict[str, str]) -> list[Clip]:
    clips, bases = list[Clip](), set()
    for where, (path, *label) in fields_of(file):
        path = path.replace("\\", "/")
        name, slash, _ = path.partition("/")
        if not (slash or clips):  # a header
            continue
        if name not in numbers:
            raise InputError(f"{where}: the class '{name}' is not in classInd.txt; {suggest(name, numbers)}")
        if label and label[0].isdecimal() and numbers[name].isdecimal():
            bases.add(int(numbers[name]) - int(label[0]))
            if len(bases) > 1 or not bases <= {0, 1, -1}:  # a list may count from 0, if all of it does
                raise InputError(
                    f"{where}: the label is {label[0]}, but classInd.txt gives {name} the number {numbers[name]}"
                )
        video, frames = videos / path, videos / stem(path)
        source = frames if not video.is_file() and frames.is_folder() else video
        clips.append(clip_of(root, source.path, name))
    if not clips:
        raise InputError(f"{file} lists no videos")
    return clips
