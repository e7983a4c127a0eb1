"""Lists of `path label`, `folder frames label` (TSN's), `path caption`, or `0.1,0.5,0.2 label` for vectors."""

import dataclasses
import io
import posixpath
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, csv_fields, lines_of, numbers_of
from raytrain.formats.videos import MEDIA_SUFFIXES, Clip, VideoFormat, clip_of
from raytrain.storage import StoragePath

_SUFFIX = "|".join(map(re.escape, (*MEDIA_SUFFIXES, *IMAGE_SUFFIXES)))
_LINE = re.compile(rf"""(?i)(?:"([^"]+)"|(.+?(?:{_SUFFIX}))|([^\t]+(?=\t))|([^\s,;]+))(?:([\s,;]+)(.*?))?[\s,;]*""")
_VECTOR = re.compile(r"(?i)((?:[-+.\de]+,)+[-+.\de]+)\s+(.*)")


class VideoList(VideoFormat):
    """A path is a video, a folder of frames, one picture or a `.npy` file, and counts from the list's folder."""

    names: str | None = None
    """A file within `root` that names what the lists' numbers stand for: classes, or the words of captions."""
    first: Literal[0, 1] | None = None
    """The number of the first of those names, if neither that file nor the lists show it."""

    def read(self) -> Dataset:
        root, unreadable = self.folder(), list[str]()
        train, val = (file and _listed(root, file) for file in self.splits(root, (".txt", ".csv", ".tsv")))
        if not train:
            raise self.wrong_layout("train.txt, or the list's name under the key train")
        splits = self._named(root, _with_labels([train, val] if val else [train]))
        tables = [self.table(root, _merged(clips), unreadable) for clips in splits]
        return Dataset(root, tables[0], tables[1] if val else None, unreadable=unreadable)

    def _named(self, root: StoragePath, splits: list[list[Clip]]) -> list[list[Clip]]:
        if not self.names:
            return splits
        lines = [line.split(maxsplit=1) for _, line in lines_of(root / self.names)]
        if all(len(fields) == 2 and fields[0].isdecimal() for fields in lines):
            names = dict(lines)
        else:
            used = {word for clips in splits for clip in clips for word in clip.captions[0].split()}
            inferred = 0 if "0" in used else 1 if str(len(lines)) in used else None
            first = inferred if self.first is None else self.first
            if first is None:
                raise InputError(f"the lists do not show whether {self.names} counts from 0 or from 1; set first")
            names = {str(number): " ".join(fields) for number, fields in enumerate(lines, first)}

        def named(clip: Clip) -> Clip:
            label = str(clip.label).split()
            if unknown := [word for word in label if word not in names]:
                raise InputError(f"{clip.name}: {unknown[0]} is not in {root / str(self.names)}")
            text = " ".join(names[word] for word in label)
            return dataclasses.replace(clip, label=text, captions=[text])

        return [[named(clip) for clip in clips] for clips in splits]


def _listed(root: StoragePath, file: StoragePath) -> list[Clip]:
    clips, ids = list[Clip](), file.parent / f"{file.name}.ids"
    names = [line for _, line in lines_of(ids)] if ids.is_file() else None
    for number, line in lines_of(file):
        where = f"{file}, line {number}"
        if vector := _VECTOR.fullmatch(line):
            content = io.BytesIO()
            np.save(content, np.array(numbers_of(vector[1].split(","), where), np.float32))
            if names is not None and len(names) <= len(clips):
                raise InputError(f"{where}: {ids} has only {len(names)} names")
            clips.append(Clip(content.getvalue(), names[len(clips)] if names else f"{file.name}:{number}", vector[2]))
        elif match := _LINE.fullmatch(line):
            source = file.parent / next(filter(None, match.groups())).replace("\\", "/")
            if clips or source.is_file() or source.is_folder() or re.search(r"[/.\d]", line):  # else a header
                clips.append(clip_of(root, source.path, _label(match[5] or "", match[6] or "", where)))
        else:
            raise InputError(f"{where}: expected a path and a label, not '{line[:200]}'")
    if not clips or len({type(clip.source) for clip in clips}) > 1:
        raise InputError(f"{file} should list either paths or vectors")
    unlabelled = [clip.name for clip in clips if not clip.label]
    if 0 < len(unlabelled) < len(clips):
        raise InputError(f"{file} has labels, but none for {some(unlabelled)}")
    return _without_frame_counts(root, clips)


def _label(separator: str, rest: str, where: str) -> str | None:
    fields = csv_fields(rest, separator.strip()[0]) if separator.strip() else [rest.strip('"')]
    if len(fields) > 1 and not (len(fields) == 2 and all(map(str.isdecimal, fields))):  # TSN's two numbers
        raise InputError(f"{where}: more than a label follows the path; quote a caption that has commas")
    return " ".join(fields) or None


def _without_frame_counts(root: StoragePath, clips: list[Clip]) -> list[Clip]:
    """TSN's lists have two numbers on every line, of which the first is about the folder's number of frames."""
    pairs = [re.fullmatch(r"(\d+)[\s,;]+(\d+)", clip.label or "") for clip in clips]
    if not (all(pairs) and isinstance(clips[0].source, str) and pairs[0]):
        return clips
    if not 0 < int(pairs[0][1]) <= len(root.at(clips[0].source).children()) + 1:
        return clips
    return [dataclasses.replace(clip, label=pair and pair[2]) for clip, pair in zip(clips, pairs, strict=True)]


def _with_labels(splits: list[list[Clip]]) -> list[list[Clip]]:
    """A line without a label takes that of the training videos in its folder or, if none has one, the folder's name."""
    by_folder: dict[str, set[str | None]] = {}
    for clip in splits[0]:
        by_folder.setdefault(_folder(clip), set()).add(clip.label or _folder(clip) or None)

    def labelled(clip: Clip) -> Clip:
        known = by_folder.get(_folder(clip), set()) - {None}
        if not clip.label and len(known) != 1:
            raise InputError(f"{clip.name} is listed without a label, and its folder does not tell one")
        label = str(clip.label or known.pop())
        return dataclasses.replace(clip, label=label, captions=[label])

    return [[labelled(clip) for clip in clips] for clips in splits]


def _folder(clip: Clip) -> str:
    return posixpath.basename(posixpath.dirname(clip.name))


def _merged(clips: Sequence[Clip]) -> list[Clip]:
    """A video on several lines has several captions, and no single label."""
    by_name: dict[str, Clip] = {}
    for clip in clips:
        if earlier := by_name.get(clip.name):
            label = clip.label if clip.label == earlier.label else None
            clip = dataclasses.replace(clip, label=label, captions=[*earlier.captions, *clip.captions])
        by_name[clip.name] = clip
    return list(by_name.values())
