"""Flickr8k and Flickr30k: lines of `name.jpg#0<tab>caption`, or Kaggle's `image,caption`, and maybe split lists."""

import posixpath
import re

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import ANY_IMAGE_SUFFIX, HELD_OUT, FolderFormat, csv_fields, files_in, lines_of, stem
from raytrain.formats.videos import Clip, clip_table
from raytrain.storage import StoragePath

_LINE = re.compile(rf"""(?i)"?(.+?(?:{ANY_IMAGE_SUFFIX})(?:\.\d)?)"?(?:#\d+|\s*\|\s*\d+)?([\s,;|])\s*(.*)""")
_CAPTION_FILE = re.compile(r"(?i)(?<!lemma\.)token(\.txt)?$|/(captions|results)\.(txt|csv)$")


def is_caption_list(lines: list[str]) -> bool:
    return any(map(_LINE.fullmatch, lines))


def read_captions(file: StoragePath) -> dict[str, list[str]]:
    """By the image's file name."""
    captions: dict[str, list[str]] = {}
    for index, (number, line) in enumerate(lines_of(file)):
        if match := _LINE.fullmatch(line):
            text, *more = (csv_fields(match[3], match[2]) or [""]) if match[2] in ",;" else [match[3]]
            if more:
                raise InputError(f"{file}, line {number}: more than a caption follows the name; quote its commas")
            if not text.strip():
                raise InputError(f"{file}, line {number}: the caption is empty")
            captions.setdefault(match[1], []).append(text)
        elif index:  # else a header
            raise InputError(f"{file}, line {number}: expected an image's name and a caption, not '{line[:200]}'")
    return captions


class Flickr(FolderFormat):
    captions: str | None = None
    """The file of captions within `root`. By default `*.token.txt`, `*.token`, `captions.txt` or `results.csv`."""

    def read(self) -> Dataset:
        root = self.folder()
        texts = files_in(root, (".txt", ".token", ".csv"))
        usual = next((root.at(path) for path in texts if _CAPTION_FILE.search(path)), None)
        file = root / self.captions if self.captions else usual
        images = {posixpath.basename(path): root.relative(path) for path in files_in(root)}
        if not (file and images):
            raise self.wrong_layout("a folder of images, and Flickr8k.token.txt or captions.txt")
        captions = read_captions(file)
        val = None if self.val == HELD_OUT else _listed(root, texts, self.val, "dev")
        train = _listed(root, texts, self.train, "train") or sorted(captions.keys() - set(val or ()))

        def table(names: list[str]) -> pa.Table:
            for what, known in (("caption", captions), ("image", images)):
                if missing := [name for name in names if name not in known]:
                    raise InputError(f"{root} has no {what} for {some(missing)}")
            clips = [Clip(images[name], stem(name), None, captions[name], 1, 0, [images[name]]) for name in names]
            return clip_table(clips)

        return Dataset(root, table(train), table(val) if val else None)


def _listed(root: StoragePath, texts: list[str], given: str | None, usual: str) -> list[str] | None:
    ends = (f"{given or usual}images.txt".lower(), f"/{given or usual}.txt".lower(), f"/{given}".lower())
    path = next((path for path in texts if path.lower().endswith(ends)), None)
    if given and not path:
        raise InputError(f"{root} has no split '{given}'")
    return [line for _, line in lines_of(root.at(path))] if path else None
