"""For layouts with a mask or label file per image: which pictures are the images, and which split each pair is in."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raytrain.errors import InputError, some
from raytrain.formats.base import HELD_OUT, IMAGE_SUFFIXES, FolderFormat, having, lines_of, stem
from raytrain.formats.finding.folder_names import SplitName, role_of, split_of, words_of
from raytrain.formats.finding.images import ImageFinder, has_label_mark, without_last_word
from raytrain.formats.finding.splits import by_split, entry_named_for
from raytrain.storage import StoragePath

_PREVIEW_WORDS = frozenset({"visualization", "visualizations", "visualisation", "overlays", "colormaps"})
_PAIRED_SHARE = 0.8
_HEADINGS = ("id", "image", "images", "name", "file", "filename", "file_name", "path", "image_id")


class Pictures(NamedTuple):
    images: list[str]
    masks: list[str]


def sort_pictures(root: StoragePath, pictures: Sequence[str]) -> Pictures:
    """By their folders' names or, where those name no masks, by a mark such as `_mask`, or by coming in pairs.

    Beside a folder that is named for images, other pictures are previews or the like, and are in neither list.
    """
    folder_of = {path: root.relative(path).rpartition("/")[0] for path in pictures}
    folders = set(folder_of.values())
    around_all = len(posixpath.commonprefix([folder.split("/") for folder in folders]))
    names = {folder: folder.split("/")[around_all:] for folder in folders}
    roles = {
        folder: role_of(own) if _PREVIEW_WORDS.isdisjoint(words_of(" ".join(own))) else "previews"
        for folder, own in names.items()
    }
    masks = [path for path in pictures if roles[folder_of[path]] == "labels"]
    if not masks and len(marked := list(filter(has_label_mark, pictures))) < len(pictures):
        masks = marked or second_of_pairs(pictures)
    wanted, taken = "images" if "images" in roles.values() else None, set(masks)
    return Pictures([path for path in pictures if roles[folder_of[path]] == wanted and path not in taken], masks)


def second_of_pairs(pictures: Sequence[str]) -> list[str]:
    """If nearly all lie in pairs: each `a.png` beside an `a.jpg`, or each `a_x.png` beside an `a.png`."""
    jpegs, stems = set(map(stem, having(pictures, (".jpg", ".jpeg")))), set(map(stem, pictures))
    by_ending: dict[str, list[str]] = {}
    for path in pictures:
        if (first := without_last_word(name := stem(path))) != name and first in stems:
            by_ending.setdefault(name[len(first) :], []).append(path)
    kinds = [[path for path in having(pictures, (".png",)) if stem(path) in jpegs], *by_ending.values()]
    return next((seconds for seconds in kinds if 2 * len(seconds) >= _PAIRED_SHARE * len(pictures)), [])


def photos_among(root: StoragePath, pictures: Sequence[str]) -> list[str]:
    """The images for label files that are no pictures. There `gt_1.jpg` may well be a photo."""
    images, masks = sort_pictures(root, pictures)
    beside = {posixpath.dirname(path) for path in images}
    return sorted([*images, *(path for path in masks if posixpath.dirname(path) in beside)])


def split_images(
    spec: FolderFormat, finder: ImageFinder, labels: Mapping[str, str], text_files: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The training and validation images: by their folders, their labels' folders, or lists among `text_files`."""
    root, images = finder.root, finder.images
    lists = _lists(root, text_files)
    given_lists = [_given_list(root, lists, given) for given in (spec.train, spec.val)]
    groups = by_split(root, images)
    if not (any(given_lists) or ("val" not in groups and not spec.val and entry_named_for("val", lists))):
        if groups.keys() - {None}:
            return spec.splits_by_folder(root, images)
        if by_split(root, list(labels.values())).keys() - {None}:
            image_of = {label: image for image, label in labels.items()}
            train, val = (
                sorted(image_of[label] for label in side) for side in spec.splits_by_folder(root, [*image_of])
            )
            return [*train, *(image for image in images if image not in labels)], val

    def side(given: str | None, file: StoragePath | None, split: SplitName) -> list[str]:
        if file or not given:
            file = file or entry_named_for(split, lists)
            return listed_images(file, finder) if file else []
        return [] if given == HELD_OUT else spec.named_files(root, images, given)

    train, val = side(spec.train, given_lists[0], "train"), side(spec.val, given_lists[1], "val")
    if not train:
        whole = next((file for file, name in lists.items() if "".join(words_of(name)) == "trainval"), None)
        rest = listed_images(whole, finder) if whole else groups.get("train") or groups.get(None, [])
        others = {*val, *([] if whole else side(None, None, "test"))}
        train = [image for image in rest if image not in others]
    if not train:
        raise InputError(f"{root} has no images left to train on. Name a folder or a list with train")
    return train, val


def listed_images(file: StoragePath, finder: ImageFinder) -> list[str]:
    """A line has an image's name or path. It may go on with the label's, or with a number."""
    images = []
    for index, (number, line) in enumerate(lines_of(file)):
        first_field = line.replace(",", " ").replace(";", " ").split()[0]
        names = dict.fromkeys(name.strip("\"' \t,;") for name in (line, first_field))
        if image := next(filter(None, (finder.named(name, file) for name in names)), None):
            images.append(image)
        elif index or first_field.strip('"').lower() not in _HEADINGS:
            raise InputError(f"{file}, line {number}: there is no image '{line[:200]}' in {finder.root}")
    if not images:
        raise InputError(f"{file} lists no images")
    return images


def refuse_left_over(
    spec: FolderFormat,
    finder: ImageFinder,
    splits: Sequence[Sequence[str]],
    labels: Mapping[str, str],
    orphans: Sequence[str],
) -> None:
    """Labels without an image among those of the samples, and validation files that gave no split."""
    used = [labels[image] for side in splits for image in side if image in labels]
    folders = {posixpath.dirname(label) for label in used}
    if lost := [label for label in orphans if posixpath.dirname(label) in folders]:
        raise InputError(f"{finder.root} has no image for {some(lost)}. Add those, or name the files under exclude")
    if not splits[1]:
        files = [*having(spec.all_files(finder.root), IMAGE_SUFFIXES), *labels.values(), *orphans]
        spec.refuse_unused_validation(finder.root, files, {*splits[0], *used})


def _lists(root: StoragePath, text_files: Sequence[str]) -> dict[StoragePath, str]:
    """The files of the highest folders that have a split's list, each with its name."""
    names = {path: stem(posixpath.basename(path)) for path in text_files}
    depths = [path.count("/") for path, name in names.items() if split_of(name) or name.lower() == "trainval"]
    depth = min(depths or [path.count("/") for path in names], default=0)
    return {root.at(path): name for path, name in names.items() if path.count("/") == depth}


def _given_list(root: StoragePath, lists: Mapping[StoragePath, str], given: str | None) -> StoragePath | None:
    if not given or given == HELD_OUT:
        return None
    if (root / given).is_file():
        return root / given
    named = [file for file, name in lists.items() if given.lower() in (name.lower(), file.name.lower())]
    is_folder = (root / given).is_folder() or (root / "images" / given).is_folder()
    return named[0] if named and not is_folder else None
