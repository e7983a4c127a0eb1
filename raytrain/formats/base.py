"""What a format is, and the pieces that layouts have in common."""

import posixpath
from collections.abc import Iterator, Sequence

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.recipe.fields import Location
from raytrain.recipe.task_spec import DataSpec
from raytrain.storage import Place

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif")
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation")


class Format(DataSpec):
    """A dataset layout. Its fields are the keys under a task's `data`."""

    def read(self) -> Dataset:
        raise NotImplementedError


class FolderFormat(Format):
    root: Location
    """The dataset's folder."""

    def folder(self) -> Place:
        place = Place.parse(self.root)
        if not place.is_folder():
            raise InputError(f"root {place} is not a folder")
        return place

    def wrong_layout(self, expected: str) -> InputError:
        root = Place.parse(self.root)
        found = some([child.name for child in root.children()], 8) or "nothing"
        return InputError(f"{root} is not in the {self.format} layout: expected {expected}, found {found}")


def is_stray(relative_path: str) -> bool:
    """Hidden files and folders, and what operating systems leave beside a user's own."""
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in relative_path.split("/"))


def files_in(folder: Place, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    start = len(folder.path) + 1
    return [path for path in folder.files() if path.lower().endswith(suffixes) and not is_stray(path[start:])]


def child(folder: Place, *names: str) -> Place | None:
    """The first of `names` that the folder holds, in any letter case."""
    children = {each.name.lower(): each for each in folder.children()}
    return next((children[name] for name in names if name in children), None)


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def lines_of(file: Place) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list, without blank ones and # comments."""
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if line.strip(" \t,;") and not line.lstrip().startswith("#"):
            yield number, line.strip()


def text_column(values: Sequence[str | None]) -> pa.Array:
    return pa.array(values, pa.large_string())


def path_column(root: Place, paths: Sequence[str]) -> pa.Array:
    """Paths are kept as they count from the root, so that they are short and the same on every machine."""
    return text_column([root.relative(path) for path in paths])
