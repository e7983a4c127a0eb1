"""What a folder's or a list's name says: which split it is, and whether it holds images or labels."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

SplitName = Literal["train", "val", "test"]
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "validate", "validating")
TEST_NAMES = ("test", "testing")
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "rgb"})
MASK_WORDS = frozenset({"mask", "masks", "gt", "gts", "groundtruth", "segmentation", "segmentations", "trimaps"})
LABEL_WORDS = MASK_WORDS | {"label", "labels", "annotation", "annotations", "ann", "anns", "anno", "annot", "lbl"}
_FILLERS = frozenset({"set", "data", "dataset", "split", "list", "dir", "folder", "files", "seg", "v", "jpg", "png"})
_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(TRAIN_NAMES, "train"),
    **dict.fromkeys(VAL_NAMES, "val"),
    **dict.fromkeys(TEST_NAMES, "test"),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_RUN_TOGETHER = re.compile(f"({'|'.join(_SPLITS)})({'|'.join(sorted(_FILLERS | IMAGE_WORDS | LABEL_WORDS))})")


@functools.lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """In lower case: `TrainSet2`, `train_set-2` and `trainset2` all give train, set and 2."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(re.sub(r"(?i)ground[ _-]?truths?", "_groundtruth_", name))):
        joined = _RUN_TOGETHER.fullmatch(word)
        words += joined.groups() if joined else [word]
    return tuple(words)


def split_in(name: str) -> SplitName | None:
    """By a word anywhere in the name, as in `instances_val2017`. For label files, which are never a class's name."""
    splits = {_SPLITS[word] for word in words_of(name) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def split_of(name: str, siblings: Collection[str] = ()) -> SplitName | None:
    """`valid`, `training_set`, `train2017` and `train_images` are splits, and `train_station` is not.

    `cars_train` is one if `siblings` has another split of the same name, such as `cars_test`. Pascal VOC's
    `train_train` lists a class.
    """
    if not (split := split_in(name)) or sum(word in _SPLITS for word in words_of(name)) > 1:
        return None
    own_words = _own_words(name)
    has_twin = (split_in(other) not in (None, split) and _own_words(other) == own_words for other in siblings)
    return split if not own_words or any(has_twin) else None


def role_of(names: Sequence[str]) -> Literal["images", "labels"] | None:
    """Of a folder, by the last name in its path that has one. `mask_images` holds labels."""
    for name in reversed(names):
        if not LABEL_WORDS.isdisjoint(words_of(name)):
            return "labels"
        if not IMAGE_WORDS.isdisjoint(words_of(name)):
            return "images"
    return None


def holds_labels(name: str) -> bool:
    """As `masks`, `train_labels` and `SegmentationClass` do."""
    return role_of([name]) == "labels"


def without_role(name: str) -> str:
    """What a folder of images and that of its labels have in common: `train` of `train_images` and `TrainMasks`."""
    words = words_of(name)
    if role_of([name]) or split_of(name):
        return " ".join(_SPLITS[word] for word in words if word in _SPLITS)
    return " ".join(words)


def splits_of_folders(folders: Iterable[str]) -> dict[str, tuple[SplitName, str] | None]:
    """For relative paths of folders: the split that each lies in, and that split's folder. The deepest name counts."""
    paths = {folder: folder.split("/") for folder in folders}
    named: dict[str, set[str]] = {}
    for parts in paths.values():
        for depth, name in enumerate(parts):
            if split_in(name):
                named.setdefault("/".join(parts[:depth]), set()).add(name)

    def deepest(parts: list[str]) -> tuple[SplitName, str] | None:
        for depth in reversed(range(len(parts))):
            if split := split_of(parts[depth], named.get("/".join(parts[:depth]), ())):
                return split, "/".join(parts[: depth + 1])
        return None

    return {folder: deepest(parts) for folder, parts in paths.items()}


def _own_words(name: str) -> list[str]:
    usual = (_SPLITS, _FILLERS, IMAGE_WORDS, LABEL_WORDS)
    return [word for word in words_of(name) if not (word.isdecimal() or any(word in words for words in usual))]
