"""Evidence that a dataset's folders are not its classes, but its splits, or images and their masks."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raytrain.data.decoders import UNREADABLE, open_rgb
from raytrain.errors import some
from raytrain.formats.base import IMAGE_SUFFIXES, having
from raytrain.formats.finding.folder_names import IMAGE_WORDS, LABEL_WORDS, holds_labels, split_in, split_of, words_of
from raytrain.formats.finding.images import ImageFinder, has_label_mark, without_last_word
from raytrain.formats.inventory import name_of
from raytrain.storage import StoragePath

IF_CLASSES = "If the folders are classes, set exact_labels: true under data"
_MAY_BE_CLASSES = {"mask", "masks", "photos", "pictures", "rgb", "label", "gt", "gts", "ann"}
_MAX_FOLDERS_COMPARED, _FILES_SEEN, _MAX_MASK_COLOURS = 8, 3, 64


def why_no_classes(folder: StoragePath, images: Sequence[str]) -> str | None:
    """For the images below `folder`, each in a folder of its own there."""
    by_class: dict[str, list[str]] = {}
    for path in images:
        by_class.setdefault(path[len(folder.path) + 1 :].partition("/")[0], []).append(path)
    inner = {path[len(folder.path) + 1 :].rpartition("/")[0] for path in images} - by_class.keys()
    if splits := _named_like_splits(list(by_class)):
        seen = f"{some(splits)} would be classes, but are named like splits. A split needs a folder for each class"
    elif roles := _named_like_roles(list(by_class)):
        seen = f"{some(roles)} would be classes, but are named like folders of images and labels"
    elif nested := sorted(name for name in inner if _is_role(last := name.rpartition("/")[2]) and holds_labels(last)):
        seen = f"the pictures in {some(nested, 3)} would be samples, but that is a name for labels"
    elif not (seen := why_masks(folder, images) or _paired_folders(folder, by_class) or ""):
        return None
    return f"{folder}: {seen}. Choose the format that fits, or list them under exclude. {IF_CLASSES}"


def why_masks(folder: StoragePath, images: Sequence[str]) -> str | None:
    """Whether some of the images are named as the masks of others."""
    marked = [path for path in having(images, IMAGE_SUFFIXES) if has_label_mark(path)]
    finder = ImageFinder(folder, sorted(set(images) - set(marked)) if marked else [])
    for mask in marked[:_FILES_SEEN]:
        if (image := finder.of_label(mask)) and _is_like_a_mask(folder.at(mask)):
            return f"{folder.relative(mask)} would be a sample, but looks like the mask of {folder.relative(image)}"
    return None


def why_splits(folder: StoragePath, samples: pa.Table) -> str | None:
    """Splits under any names hold the same subfolders. So may identities with a folder per camera, who are many."""
    subfolders: dict[str, set[str]] = {}
    places = zip(samples["label"].to_pylist(), samples["image"].to_pylist(), strict=True)
    for label, inner in {(label, path.rpartition("/")[0]) for label, path in places}:
        subfolders.setdefault(label, set()).update(f"/{inner}/".partition(f"/{label}/")[2].split("/")[:-1])
    if len(subfolders) <= _MAX_FOLDERS_COMPARED:
        for (one, names), (other, other_names) in itertools.combinations(sorted(subfolders.items()), 2):
            if len(common := sorted(names & other_names)) > 1:
                return (
                    f"{folder}: {one} and {other} both hold {some(common, 3)}, as splits would. If they are, name "
                    f"them with the keys train and val under data. {IF_CLASSES}"
                )
    return None


def _named_like_splits(classes: list[str]) -> list[str]:
    """Trains are a class of things, and `valid` is one beside `invalid`."""
    siblings = list(filter(split_in, classes))
    splits = {name: split for name in siblings if (split := split_of(name, siblings))}
    is_verdict = "invalid" in map(str.lower, classes)
    return list(splits) if len(splits) > 1 or not (is_verdict or "train" in splits.values()) else []


def _named_like_roles(classes: list[str]) -> list[str]:
    roles = list(filter(_is_role, classes))
    return roles if len(roles) > 1 or not _MAY_BE_CLASSES.issuperset(map(str.lower, roles)) else []


def _is_role(name: str) -> bool:
    """As `images` and `train_masks` are, and `cat_images` is not."""
    words = {word for word in words_of(name) if not (word.isdecimal() or split_in(word) or word in ("jpeg", "png"))}
    return bool(words) and words <= IMAGE_WORDS | LABEL_WORDS


def _paired_folders(folder: StoragePath, by_class: dict[str, list[str]]) -> str | None:
    """Whatever they are called: the same file names in both, and only one holds pictures like masks."""
    if len(by_class) > _MAX_FOLDERS_COMPARED:
        return None
    by_name = {
        name: {without_last_word(name_of(path)): path for path in having(paths, IMAGE_SUFFIXES)}
        for name, paths in by_class.items()
    }
    for one, other in itertools.combinations(by_name, 2):
        common = sorted(by_name[one].keys() & by_name[other].keys())
        if 2 * len(common) > min(len(by_name[one]), len(by_name[other])):
            looks = [
                [_is_like_a_mask(folder.at(by_name[side][name])) for name in common[:_FILES_SEEN]]
                for side in (one, other)
            ]
            for masks, images, are_masks, are_not in ((one, other, *looks), (other, one, *looks[::-1])):
                if all(are_masks) and not any(are_not):
                    return (
                        f"{masks} would be a class, but looks like the masks of {images}, with the same file names. If "
                        f"so, set masks: {masks} under data, in the format mask_folder"
                    )
    return None


def _is_like_a_mask(file: StoragePath) -> bool:
    """A few colours, or black and white with soft edges."""
    try:
        picture = open_rgb(file.read_within())
        values = np.asarray(picture)
    except UNREADABLE:
        return False
    is_grey = np.ptp(values, axis=-1).max() <= 2
    return bool(picture.getcolors(_MAX_MASK_COLOURS) or (is_grey and np.mean((values < 32) | (values > 224)) > 0.8))
