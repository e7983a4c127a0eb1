"""Finds the image that a label belongs to: by the name that a label file gives, or by the label file's own."""

import functools
import os
import posixpath
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, files_in, stem
from raytrain.formats.finding.folder_names import SplitName, role_of, split_in, splits_of_folders, without_role
from raytrain.storage import StoragePath

_LABEL_AFFIX = r"masks?|labels?|gt|seg|segmentation|anno|annotation|lesion|manual\d|drivable_id|gt(?:fine|coarse)_\w+"
_IMAGE_AFFIX = r"image|img|sat|rgb|training|leftimg8bit"
_LABEL_MARK, _IMAGE_MARK = (
    re.compile(rf"(?i)[_. -](?:{words})$|^(?:{words})(?:[_. -]|(?=\d)|$)") for words in (_LABEL_AFFIX, _IMAGE_AFFIX)
)
_LAST_WORD = re.compile(r"(?i)[_-][a-z][a-z\d]*$")
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
_MANY = 1000


class _Folder(NamedTuple):
    parts: list[str]
    split: SplitName | None
    holds_labels: bool
    place: tuple[str, ...]
    """The same for a folder of images and that of their labels."""


def has_label_mark(path: str) -> bool:
    """As `a_mask.png` and `gt_a.png` do."""
    return bool(_LABEL_MARK.search(stem(posixpath.basename(path))))


def without_last_word(name: str) -> str:
    """Which may be a mark of any kind, as CamVid's `_L` is."""
    return _LAST_WORD.sub("", name)


class ImageFinder:
    """Among `images`, by default all under `root`. Letter case counts only between otherwise equal matches."""

    def __init__(self, root: StoragePath, images: Sequence[str] | None = None, any_mark: bool = False) -> None:
        """With `any_mark`, a label's name may end in any further word, as it always may in a folder of labels."""
        self.root, self._any_mark = root, any_mark
        self._by_place: dict[int, dict[tuple[str, ...], list[str]]] = {}
        self.images = files_in(root) if images is None else images
        self._known = set(self.images)
        self._described: dict[str, _Folder] = {}

    def all_named(self, names: Sequence[str], file: StoragePath, keep_missing: bool = False) -> list[str]:
        """The path of each image that `file` names. With `keep_missing`, some may be paths at which there is none."""
        paths = self._in_one_folder(names, file) or [self.named(name, file) for name in names]
        if keep_missing and any(paths):
            paths = [
                path or (self.root / name.replace("\\", "/")).path for name, path in zip(names, paths, strict=True)
            ]
        if missing := [name[:200] for name, path in zip(names, paths, strict=True) if path is None]:
            raise InputError(f"{file} names images that are nowhere in {self.root}: {some(missing, 3)}")
        first_names: dict[str | None, str] = {}
        for name, path in zip(names, paths, strict=True):
            if (other := first_names.setdefault(path, name)) != name and _parts(other) != _parts(name):
                raise InputError(f"{file}: {other} and {name} could both be {path}. Add the missing image")
        return [path for path in paths if path]

    def named(self, name: str, file: StoragePath) -> str | None:
        """`name` may have a stale or foreign prefix, no folder, or no suffix or another one. It may be a URL."""
        name = name.strip().replace("\\", "/")
        return next(filter(None, (self._named(spelling, file) for spelling in _spellings(name))), None)

    def _named(self, name: str, file: StoragePath) -> str | None:
        for folder in (posixpath.dirname(file.path), self.root.path):
            path = posixpath.normpath(posixpath.join(folder, name))
            is_outside = not path.startswith(f"{self.root.path}/") and self.root.is_local
            if path in self._known or (is_outside and os.path.isfile(path)):
                return path
        *folders, base = _parts(name) or [""]
        candidates = self._by_name.get(base) or self._by_stem.get(base) or self._by_upload_name.get(base)
        if not candidates and base.endswith(IMAGE_SUFFIXES):  # converted since
            candidates = [path for path in self._by_stem.get(stem(base), ()) if not self._folder_of(path).holds_labels]
        near = self._folder_of(file.path)
        split = split_in(stem(file.name)) or near.split
        if folders and folders[-1] in self._folder_names:  # so `cat/1.jpg` is never `dog/1.jpg`
            candidates = [path for path in candidates or () if folders[-1] in self._folder_of(path).parts]
        elif split and split in self._splits:
            candidates = [path for path in candidates or () if self._folder_of(path).split in (split, None)]

        def rank(path: str) -> tuple[int, ...]:
            folder = self._folder_of(path)
            return (
                _shared(folders[::-1], folder.parts[::-1]),
                not folder.holds_labels,
                folder.split == split,
                bool(folder.parts) and _plain(stem(file.name)).endswith(folder.parts[-1]),  # `instances_default.json`
                _shared(near.parts, folder.parts),
                posixpath.basename(name) in posixpath.basename(path),
            )

        return _best(candidates or (), rank, f"{file}: '{name}'")

    def of_label(self, label: str) -> str | None:
        """The image of a mask or label file: of its name, perhaps without a mark such as `_mask`, wherever it lies."""
        written = stem(posixpath.basename(label))
        name, near = _plain(written), self._folder_of(label)
        candidates: list[str] = []
        for namesakes in self._namesakes(name, near):
            if candidates := self._pairable(near, namesakes):
                break

        def rank(path: str) -> tuple[int, ...]:
            folder = self._folder_of(path)
            return (
                not folder.holds_labels,
                _shared(near.place[::-1], folder.place[::-1]),
                _shared(near.parts, folder.parts),
                stem(posixpath.basename(path)) == written,
            )

        return _best(candidates, rank, f"the image of {self.root.at(label)}")

    def paired(
        self, labels: Sequence[str], stated: Callable[[str], str] | None = None
    ) -> tuple[dict[str, str], list[str]]:
        """Each image's mask or label file, and those files that have no image.

        `stated` reads the image's name from a label file, for when the file's own name leads to none.
        """
        by_image: dict[str, str] = {}
        orphans = []
        for label in labels:
            image = self.of_label(label) or (self.named(stated(label), self.root.at(label)) if stated else None)
            if image is None:
                orphans.append(label)
            elif (other := by_image.setdefault(image, label)) != label:
                raise InputError(f"{other} and {label} could each be the label of {image}. Name one under exclude")
        return by_image, orphans

    def _in_one_folder(self, names: Sequence[str], file: StoragePath) -> list[str | None]:
        """The usual case, and the quick one: all count from the folder that the first does."""
        first = self.named(names[0], file) if len(names) >= _MANY else None
        folder = first.removesuffix(names[0]) if first else ""
        paths: list[str | None] = [folder + name for name in names]
        is_alone = len(self._by_name.get(_plain(posixpath.basename(first or "")), ())) == 1
        return paths if folder.endswith("/") and is_alone and self._known.issuperset(paths) else []

    def _namesakes(self, name: str, folder: _Folder) -> Iterator[Sequence[str]]:
        """The images that a label file's name may mean, the likeliest first."""
        yield self._by_stem.get(name, ())
        yield self._by_name.get(name, ())
        bare = _LABEL_MARK.sub("", name)
        if bare == name and (folder.holds_labels or self._any_mark):
            bare = without_last_word(name)
        yield self._by_stem.get(bare, ())
        yield self._by_bare.get(bare, ())
        yield self._by_stem.get(_UPLOAD_PREFIX.sub("", name), ())

    def _pairable(self, label: _Folder, namesakes: Sequence[str]) -> list[str]:
        """Names repeat from one split or sequence to the next, so a label stays within its own if that has images."""
        if not (label.place and label.place in self._places):
            return [path for path in namesakes if not label.split or self._folder_of(path).split in (None, label.split)]
        if id(namesakes) not in self._by_place:  # grouped once, since every sequence may have an image of this name
            by_place = self._by_place[id(namesakes)] = {}
            for path in namesakes:
                by_place.setdefault(self._folder_of(path).place, []).append(path)
        return self._by_place[id(namesakes)].get(label.place, [])

    def _folder_of(self, path: str) -> _Folder:
        folder = path.rpartition("/")[0]
        if folder not in self._described:
            relative = posixpath.dirname(self.root.relative(path))
            names = relative.split("/")
            split = self._split_folders.get(relative) or splits_of_folders([relative])[relative]
            place = tuple(filter(None, map(without_role, names)))
            self._described[folder] = _Folder(_parts(relative), split and split[0], role_of(names) == "labels", place)
        return self._described[folder]

    @functools.cached_property
    def _split_folders(self) -> dict[str, tuple[SplitName, str] | None]:
        return splits_of_folders({self.root.relative(path).rpartition("/")[0] for path in self.images})

    @functools.cached_property
    def _folders(self) -> list[_Folder]:
        return [self._folder_of(path) for path in {path.rpartition("/")[0]: path for path in self.images}.values()]

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {folder.parts[-1] for folder in self._folders if folder.parts}

    @functools.cached_property
    def _splits(self) -> set[SplitName | None]:
        return {folder.split for folder in self._folders}

    @functools.cached_property
    def _places(self) -> set[tuple[str, ...]]:
        return {folder.place for folder in self._folders}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        return self._indexed(lambda name: name)

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        return self._indexed(stem)

    @functools.cached_property
    def _by_bare(self) -> dict[str, list[str]]:
        return self._indexed(lambda name: _IMAGE_MARK.sub("", stem(name)))

    @functools.cached_property
    def _by_upload_name(self) -> dict[str, list[str]]:
        """As a web form stores a file: with underscores for spaces, and without other signs."""
        return self._indexed(lambda name: re.sub(r"[^-\w.]", "", name.replace(" ", "_")))

    def _indexed(self, key: Callable[[str], str]) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for path in self.images:
            index.setdefault(key(_plain(path.rpartition("/")[2])), []).append(path)
        return index


def _best(candidates: Sequence[str], rank: Callable[[str], tuple[int, ...]], subject: str) -> str | None:
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    first, second, *_ = sorted(candidates, key=rank, reverse=True)
    if rank(first) == rank(second):
        raise InputError(f"{subject} could be {first} or {second}. Remove or rename one")
    return first


def _spellings(name: str) -> Iterator[str]:
    """Label Studio names a local file after `?d=`, and gives an upload a prefix that the user's own copy lacks."""
    yield name
    path = urllib.parse.unquote(name.partition("?d=")[2] or name.partition("?")[0])
    yield from (other for other in dict.fromkeys([path, _UPLOAD_PREFIX.sub("", path)]) if other != name)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _parts(path: str) -> list[str]:
    return [part for part in _plain(path.strip()).replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many items they start with in common."""
    return len(posixpath.commonprefix([list(first), list(second)]))
