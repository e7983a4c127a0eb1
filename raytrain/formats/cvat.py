"""CVAT's own XML: "CVAT for images 1.1", and "CVAT for video 1.1" with its frames."""

import re
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from raytrain.data.labels.outlines import Outline
from raytrain.errors import InputError
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.labels.documents import number_in, read_xml
from raytrain.formats.labels.drawn import Drawing, Shape, ellipse, polygon, rectangle, runs
from raytrain.formats.labels.exports import Export, ExportFormat
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


class Cvat(ExportFormat):
    suffix = ".xml"
    signature = re.compile(r"<annotations[\s>]")
    expected = "CVAT's annotations.xml and the images"

    def export(self, file: StoragePath, finder: ImageFinder, remarks: Remarks) -> Export:
        annotations = read_xml(file)
        if not (images := annotations.findall("image") or _frames(annotations, file, finder)):
            raise InputError(f"{file} lists no images. Export the format 'CVAT for images 1.1', with the images")
        # A project's images lie in a folder for each subset, and their names may repeat from one to the next.
        names = [f"{image.get('subset', '')}/{image.get('name', '')}".lstrip("/") for image in images]
        names = [
            name if finder.named(name, file) else image.get("name", "")
            for name, image in zip(names, images, strict=True)
        ]
        paths = finder.all_named(names, file, self.skip_unreadable)
        drawings = [_drawing(image, path, file, remarks) for image, path in zip(images, paths, strict=True)]
        subsets = {path: image.get("subset", "") for image, path in zip(images, paths, strict=True)}
        labels = [(name.text or "").strip() for name in annotations.iterfind("meta/*/labels/label/name")]
        return Export(drawings, subsets, labels)


def _frames(annotations: Element, file: StoragePath, finder: ImageFinder) -> list[Element]:
    """The tracks of a video, regrouped as its images' shapes. CVAT writes a track's shape for every frame."""
    if not (tracks := annotations.findall("track")):
        return []
    if annotations.find("meta/project") is not None:
        raise InputError(f"{file} holds the tracks of a whole project. Export it as 'CVAT for images 1.1'")
    size = {side: annotations.findtext(f"meta//original_size/{side}") or "0" for side in ("width", "height")}
    numbers = (re.search(r"/frame_(\d{6,9})\.\w+$", path) for path in finder.images)
    frames = {int(match[1]): Element("image", size, name=match[0][1:]) for match in numbers if match}
    for track in tracks:
        for shape in (shape for shape in track if shape.get("outside") != "1"):
            number = int(number_in(shape.get("frame"), "frame", f"{file}, track {track.get('id')}"))
            shape.set("label", track.get("label", ""))
            frames.setdefault(number, Element("image", size, name=f"frame_{number:06}")).append(shape)
    return list(frames.values())


def _drawing(image: Element, path: str, file: StoragePath, remarks: Remarks) -> Drawing:
    where = f"{file}, image {image.get('name')}"
    height, width = (number_in(image.get(side, "0"), side, where) for side in ("height", "width"))
    tags = [_label(tag, where) for tag in image.findall("tag")]
    shapes = _shapes((element for element in image if element.tag != "tag"), where, remarks)
    return Drawing(path, where, (height, width), [shape for _, shape in sorted(shapes, key=lambda pair: pair[0])], tags)


def _shapes(elements: Iterable[Element], image: str, remarks: Remarks) -> Iterator[tuple[float, Shape]]:
    """Each with its layer."""
    for number, element in enumerate(elements, 1):
        where = f"{image}, shape {number}"
        if element.tag in _WITH_AREA:
            shape = Shape(where, _label(element, where), _outline(element, where), element.tag == "box")
            yield number_in(element.get("z_order", "0"), "z_order", where), shape
        else:
            remarks.add(f"Shapes of the kind {element.tag}, left out", where)


def _label(element: Element, where: str) -> str:
    if not (label := element.get("label", "").strip()):
        raise InputError(f"{where}: a {element.tag} has no label")
    return label


def _outline(element: Element, where: str) -> Outline:
    def numbers(*names: str) -> list[float]:
        return [number_in(element.get(name), name, where) for name in names]

    def listed(text: str, name: str) -> list[float]:
        return [number_in(item, f"each of {name}", where) for item in text.split(",")]

    degrees = number_in(element.get("rotation", "0"), "rotation", where)
    if element.tag == "box":
        return rectangle(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if element.tag == "ellipse":
        return ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees)
    if element.tag == "polygon":
        return polygon([listed(point, "points") for point in element.get("points", "").strip("; ").split(";")], where)
    left, top, width, height = map(int, numbers("left", "top", "width", "height"))
    return runs([int(length) for length in listed(element.get("rle", ""), "rle")], (left, top, width, height), where)
