"""What shows that a folder holds boxes or masks of some format, where the files' names alone do not."""

import posixpath
import re
from collections.abc import Callable, Sequence

from raytrain.data.decoders import UNREADABLE, open_rgb
from raytrain.formats import bdd100k, coco, labelme, voc
from raytrain.formats.base import IMAGE_SUFFIXES, having, in_folder
from raytrain.formats.finding.folder_names import IMAGE_WORDS
from raytrain.formats.finding.images import has_label_mark
from raytrain.formats.finding.pairs import sort_pictures
from raytrain.formats.inventory import Inventory, head_of, name_of
from raytrain.storage import MAX_TEXT_BYTES

Test = Callable[[Inventory], bool]
_FILES_SEEN, _MASKS_SEEN, _POLYGONS_SEEN = 60, 4, 50
_COMMON_COLOURS, _SHARE_OF_COMMON_COLOURS = 32, 0.7
_YOLO_LINE = re.compile(r'(?m)^[ \t"]*\d+(?:\.0*)?(?:[ \t,;"]+-?[01]?\.?\d+(?:[eE][-+]?\d+)?){4}')
_SEGMENTATION = re.compile(rb'"segmentation"\s*:\s*(?:\{|\[[\s\[]*([-\d][^\]]*))')


def exported(suffix: str, signature: re.Pattern[str], pattern: bytes = b"") -> Test:
    """Some file of a tool's export holds the pattern, however far in."""

    def holds(files: Inventory) -> bool:
        return any(re.search(pattern, _content(files, path)) for path in _starting(files, suffix, signature))

    return holds


def in_labelme(pattern: str) -> Test:
    def holds(files: Inventory) -> bool:
        heads = (head_of(files.root.at(path)) for path in _starting(files, ".json", labelme.SIGNATURE))
        return any(re.search(pattern, head) for head in heads)

    return holds


def bdd100k_masks(use: str) -> Test:
    """Beside its images, since `lane/masks` could be anyone's."""
    return lambda files: bool(
        in_folder(files.root, files.pictures, *bdd100k.MASK_FOLDERS[use])
        and in_folder(files.root, files.pictures, "100k", "10k", "labels")
    )


def bdd100k_boxes(files: Inventory) -> bool:
    return bool(_starting(files, ".json", bdd100k.BOX_SIGNATURE))


def voc_boxes(files: Inventory) -> bool:
    heads = (head_of(files.root.at(path)) for path in _starting(files, ".xml", voc.SIGNATURE))
    return any("<bndbox" in head.lower() for head in heads)


def voc_masks(files: Inventory) -> bool:
    return bool(in_folder(files.root, files.pictures, *voc.MASK_FOLDERS))


def cityscapes(files: Inventory) -> bool:
    return any(re.search(r"(?i)_gt(?:fine|coarse)_label", path) for path in files.pictures)


def coco_boxes(files: Inventory) -> bool:
    return bool(_coco_files(files))


def coco_masks(files: Inventory) -> bool:
    """Converters from boxes fill in each box's corners, which are no outline."""
    for path in _coco_files(files)[:2]:
        for match, _ in zip(_SEGMENTATION.finditer(_content(files, path)), range(_POLYGONS_SEEN), strict=False):
            if not match[1] or len(set(re.findall(rb"[-\d.]+", match[1])[::2])) > 2:
                return True
    return False


def yolo_labels(files: Inventory) -> bool:
    own = [path for path in having(files.paths, (".txt",)) if name_of(path) in files.names]
    return any(_YOLO_LINE.search(head_of(files.root.at(path))) for path in _spread(own, _FILES_SEEN))


def paired_masks(files: Inventory) -> bool:
    """Without a folder that is named for images, `mask` beside `bare` may be two classes of photos."""
    if voc_masks(files) or cityscapes(files) or any(bdd100k_masks(use)(files) for use in bdd100k.MASK_FOLDERS):
        return False
    images, masks = sort_pictures(files.root, having(files.pictures, IMAGE_SUFFIXES))
    if not (images and masks):
        return False
    image_folder, mask_folder = (posixpath.dirname(files.root.relative(paths[0])) for paths in (images, masks))
    if image_folder != mask_folder and not IMAGE_WORDS.isdisjoint(image_folder.lower().split("/")):
        return True
    is_unnamed = image_folder == mask_folder and not has_label_mark(masks[0])
    if is_unnamed and any(_is_flat(files, path) for path in _spread(images, _MASKS_SEEN)):  # drawings and their copies
        return False
    return all(_is_flat(files, path) for path in _spread(masks, _MASKS_SEEN))


def _is_flat(files: Inventory, path: str) -> bool:
    try:
        picture = open_rgb(files.root.at(path).read_within())
        counts = sorted(count for count, _ in picture.getcolors(picture.width * picture.height) or ())
    except UNREADABLE:
        return False
    return sum(counts[-_COMMON_COLOURS:]) > _SHARE_OF_COMMON_COLOURS * sum(counts)


def _coco_files(files: Inventory) -> list[str]:
    paths = _starting(files, ".json", coco.SIGNATURE)
    paths = [path for path in paths if not re.search("caption|panoptic|stuff|image_info", posixpath.basename(path))]
    return [path for path in paths if re.search(r'"(?:file_name|image_id)"', head_of(files.root.at(path)))]


def _starting(files: Inventory, suffix: str, signature: re.Pattern[str]) -> list[str]:
    return [path for path in _candidates(files, suffix) if signature.search(head_of(files.root.at(path)))]


def _candidates(files: Inventory, suffix: str) -> list[str]:
    """Some of the files that each belong to a picture, and some of the others."""
    paths = having(files.paths, (suffix,))
    kinds = ([path for path in paths if (name_of(path) in files.names) == is_own] for is_own in (True, False))
    return [path for kind in kinds for path in _spread(kind, _FILES_SEEN)]


def _spread(paths: Sequence[str], most: int) -> Sequence[str]:
    return paths[:: len(paths) // most + 1]


def _content(files: Inventory, path: str) -> bytes:
    try:
        return files.root.at(path).read_within(MAX_TEXT_BYTES)
    except OSError:
        return b""
