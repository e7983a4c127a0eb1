"""The scorers' base classes, and the matching of prediction files to ground-truth files."""

import posixpath
from collections.abc import Callable, Mapping
from typing import Literal

from raytrain.errors import InputError, some
from raytrain.formats.base import files_in, stem
from raytrain.recipe.fields import Section
from raytrain.storage import StoragePath

Say = Callable[[str], None]


class Scorer(Section):
    """Its fields are the `key=value` options of `raytrain score`."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        raise NotImplementedError


class FileScorer(Scorer):
    """Each image has a ground-truth file and a prediction file."""

    missing: Literal["refuse", "skip", "empty"] = "refuse"
    """An image without a prediction file is an error, is left out, or counts as having no predictions."""

    def paired(
        self, truths: Mapping[str, StoragePath], predicted: Mapping[str, StoragePath], folder: StoragePath, say: Say
    ) -> list[tuple[StoragePath, StoragePath | None]]:
        lacking = [name for name in truths if name not in predicted]
        if len(lacking) == len(truths):
            held = some(list(predicted), 3) or "no such files"
            raise InputError(f"{folder} matches no image: expected names such as {some(lacking, 3)}, found {held}")
        if lacking and self.missing == "refuse":
            raise InputError(
                f"{folder} has no predictions for {len(lacking):,} of {len(truths):,} images: {some(lacking)}. "
                "Add missing=skip to leave them out, or missing=empty to count them as without predictions"
            )
        if lacking:
            fate = "left out" if self.missing == "skip" else "taken to have none"
            say(f"{len(lacking):,} of {len(truths):,} images have no predictions and are {fate}: {some(lacking)}")
        if strays := [name for name in predicted if name not in truths]:
            say(f"{len(strays):,} files of predictions have no truth and are not scored: {some(strays)}")
        scored = [name for name in truths if name in predicted or self.missing == "empty"]
        return [(truths[name], predicted.get(name)) for name in scored]


def by_name(folder: StoragePath, suffixes: tuple[str, ...]) -> dict[str, StoragePath]:
    """The files at any depth, keyed by lower-case name without the extension."""
    if not folder.is_folder():
        raise InputError(f"{folder} is not a folder{'; unpack it first' * folder.is_file()}")
    named: dict[str, StoragePath] = {}
    for path in files_in(folder, suffixes):
        name = stem(posixpath.basename(path)).lower()
        other = named.setdefault(name, folder.at(path))
        if other.path != path:
            raise InputError(f"{other} and {path} have the same name; give the folder that holds only one of them")
    if not named:
        raise InputError(f"{folder} holds no {some(suffixes, 2, ' or ')} files")
    return named


def subfolder(folder: StoragePath, *paths: str) -> StoragePath:
    """The first of these subfolders that exists, or else the folder itself."""
    return next((folder / path for path in paths if (folder / path).is_folder()), folder)
