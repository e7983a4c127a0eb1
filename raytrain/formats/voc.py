"""Pascal VOC: an XML file of boxes for each image, masks in `SegmentationClass/`, and lists in `ImageSets/`."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal
from xml.etree.ElementTree import Element

import pyarrow as pa

from raytrain.data.labels.objects import Role
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import IMAGE_SUFFIXES, having, in_folder
from raytrain.formats.class_names import typed_classes
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.pairs import photos_among
from raytrain.formats.inventory import head_of
from raytrain.formats.labels.boxes import Box, Frame, box_labels, scales_to, turned_corners
from raytrain.formats.labels.documents import number_in, read_xml
from raytrain.formats.labels.label_files import LabelFiles
from raytrain.formats.labels.masks import MaskFormat
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

SIGNATURE = re.compile(r"(?i)<annotation[\s>]")
MASK_FOLDERS = ("SegmentationClass", "SegmentationClassPNG", "SegmentationClassAug")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class Voc(LabelFiles, MaskFormat):
    use_by_task = {"detection": "boxes", "segmentation": "masks"}  # noqa: RUF012

    use: Literal["boxes", "masks"] | None = None
    """Which labels to read. By default those of the task's type."""

    def read(self) -> Dataset:
        root = self.folder()
        files = self.all_files(root)
        pictures, xml_files = having(files, IMAGE_SUFFIXES), having(files, (".xml",))
        finder = ImageFinder(root, in_folder(root, pictures, "JPEGImages") or photos_among(root, pictures))
        use = self.use or ("boxes" if xml_files else "masks")
        labels = xml_files if use == "boxes" else in_folder(root, pictures, *MASK_FOLDERS)
        if not (finder.images and labels):
            expected = {"boxes": "an XML file for each image", "masks": "JPEGImages/ and SegmentationClass/"}
            raise self.wrong_layout(expected.get(self.use or "") or ", or ".join(expected.values()))
        text_files = having(files, (".txt",))
        if use == "masks":
            return self.masked(finder, labels, files, in_folder(root, text_files, "Segmentation", "Main") or text_files)
        return self._boxes(finder, labels, in_folder(root, text_files, "Main") or text_files)

    def _boxes(self, finder: ImageFinder, xml_files: Sequence[str], lists: Sequence[str]) -> Dataset:
        root, remarks = finder.root, Remarks()
        own = [path for path in xml_files if finder.of_label(path) or SIGNATURE.search(head_of(root.at(path)))]
        file_of, splits = self.labelled_splits(finder, own, lists, remarks, lambda path: _stated_image(root.at(path)))

        def table(images: Sequence[str]) -> pa.Table:
            def boxes_of(index: int, frame: Frame) -> Iterator[Box]:
                if file := file_of.get(images[index]):
                    yield from _objects(root.at(file), frame)

            return self.table(root, images, boxes_of, remarks)

        tables = [table(images) for images in splits if images]
        labels = box_labels(tables)
        classes = {name: number for number, name in enumerate(typed_classes(root, labels, self.exact_labels), 1)}
        return Dataset(root, tables[0], tables[1] if splits[1] else None, classes=classes, **remarks.fields())


def _stated_image(file: StoragePath) -> str:
    annotation = read_xml(file)
    return annotation.findtext("filename") or annotation.findtext("path") or ""


def _objects(file: StoragePath, frame: Frame) -> Iterator[Box]:
    annotation, name = read_xml(file), str(file)
    if annotation.tag.lower() != "annotation":
        raise InputError(f"{name} is not Pascal VOC's XML: it starts with <{annotation.tag}>, not <annotation>")
    for element in annotation.iter():
        element.tag = element.tag.lower()
    sides = {side: (annotation.findtext(f"size/{side}") or "").strip() or "0" for side in ("height", "width")}
    stated = [number_in(text, side, name) for side, text in sides.items()]
    scales = scales_to(frame, stated, f"{name}: its image")
    for number, element in enumerate(annotation.findall("object"), 1):
        where = f"{name}, object {number}"
        if not (label := (element.findtext("name") or "").strip()):
            raise InputError(f"{where} has no name")
        if (difficult := _FLAGS.get((element.findtext("difficult") or "").strip().lower())) is None:
            raise InputError(f"{where}: difficult should be 0 or 1")
        corners = [coordinate * scale for coordinate, scale in zip(_corners(element, where), scales * 2, strict=True)]
        yield Box(where, corners, label, Role.NEIGHBOUR if difficult else Role.COUNTED)


def _corners(element: Element, where: str) -> Sequence[float]:
    """Of the object itself, and not of its parts. CVAT gives a turned box unturned, with an attribute."""
    if (box := element.find("bndbox")) is None:
        raise InputError(f"{where} has no bndbox")
    corners = [number_in(box.findtext(name), name, where) for name in _CORNERS]
    for attribute in element.iterfind("attributes/attribute"):
        if attribute.findtext("name") == "rotation":
            corners = turned_corners(corners, number_in(attribute.findtext("value"), "rotation", where)).tolist()
    return corners
