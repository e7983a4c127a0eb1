"""What each file under a folder is, by its name and its first lines: a picture, a label file, or neither."""

import collections
import functools
import posixpath
import re
from collections.abc import Sequence

from raytrain.data.media.video import VIDEO_SUFFIXES
from raytrain.formats.base import ANY_IMAGE_SUFFIX, IMAGE_SUFFIXES, UNOPENED_SUFFIXES, files_in, stem
from raytrain.formats.finding.folder_names import holds_labels
from raytrain.storage import StoragePath

_PICTURE_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_BINARY_LABELS = (
    *(".arrow", ".h5", ".mat", ".npy", ".npz", ".parquet", ".pq", ".record", ".tfrecord"),
    *(".ods", ".xls", ".xlsx", ".nii", ".nii.gz", ".nrrd", ".shp"),
)
_IRRELEVANT = re.compile(
    r"(?i)(?:^|/)(?:(?:readme|licen[cs]e|copying|citation|changelog|terms)[^/]*|(?:sample_?)?submission[^/]*"
    r"|thumbs\.db|ehthumbs\.db|desktop\.ini|icon\r|dataset_infos?\.json"
    r"|(?:raytrain\.schema|sweep)\.json|mlflow\.db"
    r"|[^/]*\.(?:md|rst|pdf|docx?|html?|bib|py|pyc|ipynb|sh|bat|m|ya?ml|toml|cfg|log|cache|bak|tmp|url|lnk|aae|xmp"
    r"|md5|sha\d*|dvc|zip|tar|tgz|tar\.gz|rar|7z|pt|pth|onnx|safetensors|weights))$"
)
_PICTURE_NAME = re.compile(rf"(?i)(?:{ANY_IMAGE_SUFFIX}|{'|'.join(map(re.escape, VIDEO_SUFFIXES))})(?!\w)")
_LABEL_KEYS = re.compile(r'"(?:image_id|bbox|box2d|annotations|shapes|segmentation)"\s*:|<(?:annotations?|bndbox)>')
_HEAD_BYTES, _LINES_SEEN, _MAX_TABLES_IN_A_FOLDER = 1 << 16, 40, 50


def unopened_among(paths: Sequence[str]) -> list[str]:
    """Pictures of a kind that is not read. A RAW file beside its JPEG is the same picture, and so not among them."""
    unopened = [path for path in paths if path.lower().endswith(UNOPENED_SUFFIXES)]
    readable = {stem(path) for path in paths if is_picture_name(path)} if unopened else ()
    return [path for path in unopened if stem(path) not in readable]


def is_picture_name(path: str) -> bool:
    """Of an image or a video."""
    return path.lower().endswith(_PICTURE_SUFFIXES)


def is_irrelevant(path: str) -> bool:
    """Documents, code, archives and the like."""
    return not is_picture_name(path) and bool(_IRRELEVANT.search(path))


def name_of(path: str) -> str:
    """What a picture and its label file have in common."""
    return stem(path.rpartition("/")[2]).lower()


def head_of(file: StoragePath) -> str:
    """Empty for a file that cannot be opened."""
    try:
        content = file.peek(_HEAD_BYTES)
    except OSError:
        return ""
    return content.decode("utf-8-sig", "replace").replace("\0", "")  # so that UTF-16 is noticed, and refused


class Inventory:
    def __init__(self, root: StoragePath, paths: Sequence[str] | None = None) -> None:
        self.root = root
        self.paths = files_in(root, ("",)) if paths is None else paths

    def within(self, folder: StoragePath) -> "Inventory":
        return Inventory(folder, [path for path in self.paths if path.startswith(f"{folder.path}/")])

    @functools.cached_property
    def pictures(self) -> list[str]:
        """Images and videos."""
        return list(filter(is_picture_name, self.paths))

    @functools.cached_property
    def names(self) -> set[str]:
        return set(map(name_of, self.pictures))

    def tables(self, suffixes: tuple[str, ...]) -> list[str]:
        """The files with a line for each of many pictures, and not those that each belong to one."""
        paths = [path for path in self.paths if path.lower().endswith(suffixes)]
        crowds = collections.Counter(map(posixpath.dirname, paths))
        few = [path for path in paths if crowds[posixpath.dirname(path)] <= _MAX_TABLES_IN_A_FOLDER]
        return [path for path in few if not is_irrelevant(path) and self._is_table(path)]

    def is_label_file(self, path: str) -> bool:
        name, folder = name_of(path), posixpath.basename(posixpath.dirname(self.root.relative(path)))
        if name in self.names or stem(name) in self.names or path.lower().endswith(_BINARY_LABELS):
            return True
        if holds_labels(folder) and not re.search("class|names|map", name):
            return True
        head = head_of(self.root.at(path))
        quoted = self.names.intersection(re.findall(r'"([^"\n]*)"', head.lower()))
        names_many = len(_PICTURE_NAME.findall(head)) > 2 or len(quoted) >= self._enough_names
        return names_many or bool(_LABEL_KEYS.search(head)) or self._lists_pictures(_lines(head))

    def is_bare_list(self, path: str) -> bool:
        """Whether it only names pictures, as the list of a split does."""
        lines = _lines(head_of(self.root.at(path)))
        return self._lists_pictures(lines) and self._are_bare(lines)

    def _is_table(self, path: str) -> bool:
        if path.lower().endswith(_BINARY_LABELS):
            return True
        lines = _lines(head_of(self.root.at(path)))
        return self._lists_pictures(lines) and not self._are_bare(lines)

    @property
    def _enough_names(self) -> int:
        """Where pictures are numbered, a list of classes names a few by chance."""
        return min(_LINES_SEEN // 2, max(1, len(self.pictures) // 3))

    def _lists_pictures(self, lines: Sequence[str]) -> bool:
        with_suffix = sum(bool(_PICTURE_NAME.search(line)) for line in lines)
        without = sum(not self.names.isdisjoint(_fields(line)) for line in lines)
        return 2 * with_suffix >= len(lines) > 0 or (2 * without >= len(lines) and without >= self._enough_names)

    def _are_bare(self, lines: Sequence[str]) -> bool:
        """A header may come first. A name may hold spaces."""
        entries = [line.strip(' \t,;"') for line in lines[1:] or lines]
        return all(not re.search(r"[\s,;|<]", entry) or self._is_name(entry) for entry in entries)

    def _is_name(self, entry: str) -> bool:
        name = entry.replace("\\", "/").rpartition("/")[2]
        name = stem(name) if name.endswith(_PICTURE_SUFFIXES) else name
        return name in self.names and not re.search(r"[\t,;|]|^\d+ \S*/", entry)  # that is a label before a path


def _lines(head: str) -> list[str]:
    return [line.lower() for line in head.splitlines() if line.strip(' \t,;"') and line[0] != "#"][:_LINES_SEEN]


def _fields(line: str) -> list[str]:
    fields = [*re.split(r'[,;\t|"]', line), *line.split()]
    return [field.strip().replace("\\", "/").rpartition("/")[2] for field in fields]
