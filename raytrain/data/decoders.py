"""The bytes of an image or mask file become an array of fixed shape."""

import io
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageFile, ImageOps

from raytrain.data.canvas import PADDING, Canvas
from raytrain.data.columns import sibling
from raytrain.data.labels import outlines
from raytrain.data.media.rendering import DEFAULT, Rendering
from raytrain.errors import InputError, some
from raytrain.recipe.input_spec import Fit

IGNORE = 255
MAX_PIXELS = 80_000_000
_ASPECT_SLACK = 0.01
_JPEG_TINT = 16  # how far the channels of a grey picture may part
Pixels = NDArray[Any]
Colour = tuple[int, int, int]
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

pillow_heif.register_heif_opener(thumbnails=False)


class Decoder(Protocol):
    """Gives an array of its `shape` and `dtype`, which is uint8 by default. Its `repr` and its code name its cache.

    If it has `context`, the names of other columns, it is also given the row's values of those. If it has `covers`, the
    name of a file column, its file must be a picture with the proportions of that column's.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __call__(self, content: bytes, *context: Any) -> Pixels: ...


class PartsDecoder:
    """For files that each hold many rows, such as a video's frames: a file is opened once for all that are wanted."""

    dtype: Any = np.uint8

    def parts(self, file: IO[bytes], contexts: Sequence[tuple[Any, ...]], out: Pixels) -> None:
        raise NotImplementedError

    def __call__(self, content: bytes, *context: Any) -> Pixels:
        out = np.empty((1, *self.shape), self.dtype)  # type: ignore[attr-defined]
        self.parts(io.BytesIO(content), [context], out)
        return out[0]


def context_of(decoder: Decoder, column: str) -> list[str]:
    return [sibling(column, name) for name in getattr(decoder, "context", ())]


def covered_by(decoder: Decoder, column: str = "") -> str | None:
    covered = getattr(decoder, "covers", None)
    return covered and sibling(column, covered)


class Refused(ValueError):
    """A readable file would give wrong values. Skipping unreadable files does not cover it."""


class NoSuchClass(Refused):
    """A mask holds a value that is no class."""


class InColour(NoSuchClass):
    """A mask that is read as values holds colours."""


@dataclass(frozen=True)
class ImageDecoder:
    size: tuple[int, int]
    rendering: Rendering = DEFAULT
    fit: Fit = "stretch"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, 3)

    def __call__(self, content: bytes, *context: Any) -> Pixels:
        if self.fit == "stretch":
            return self._placed(open_rgb(content, self.size, self.rendering), self.size)
        inner_size = Canvas(self.size, self.fit).inner_size(upright_size(io.BytesIO(content)))
        return self._placed(open_rgb(content, inner_size, self.rendering), inner_size)

    def resized(self, image: Image.Image) -> Pixels:
        return self._placed(image, Canvas(self.size, self.fit).inner_size(image.size[::-1]))

    def _placed(self, image: Image.Image, inner_size: tuple[int, int]) -> Pixels:
        if image.size != inner_size[::-1]:
            image = image.resize(inner_size[::-1], Image.Resampling.BILINEAR)
        return Canvas(self.size).padded(np.asarray(image), PADDING)


@dataclass(frozen=True)
class MaskCoding:
    """What the values or colours in mask files mean."""

    classes: tuple[str, ...]
    meanings: Mapping[int | Colour, int]
    """A value or a colour, to its class index or `IGNORE`."""
    ignore_others: bool = False
    stretches: bool = False
    """Whether a mask may have other proportions than its image."""

    @property
    def by_colour(self) -> bool:
        return any(isinstance(value, tuple) for value in self.meanings)

    def refuse_unknown(self, found: Set[int | Colour]) -> None:
        if not self.ignore_others and (unknown := sorted(found - self.meanings.keys())):
            raise NoSuchClass(
                f"the mask holds {some(unknown)}, which is no class (known: {some(list(self.meanings), 12)}). "
                "Fix the mask, or list the value under the data's classes or ignore"
            )


@dataclass(frozen=True)
class MaskDecoder:
    size: tuple[int, int]
    coding: MaskCoding
    fit: Fit = "stretch"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    @property
    def covers(self) -> str | None:
        return None if self.coding.stretches else "image"

    def __call__(self, content: bytes, *context: Any) -> Pixels:
        mask, canvas = open_mask(content, self.coding.by_colour), Canvas(self.size, self.fit)
        return canvas.padded(self._classes(mask, canvas.inner_size(mask.size[::-1])), IGNORE)

    def whole(self, content: bytes, *context: Any) -> Pixels:
        """At the file's own size."""
        mask = open_mask(content, self.coding.by_colour)
        return self._classes(mask, mask.size[::-1])

    def _classes(self, mask: Image.Image, size: tuple[int, int]) -> Pixels:
        found = mask_values(mask)
        self.coding.refuse_unknown(found)
        small = np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST))
        classes = np.full(size, IGNORE, np.uint8)
        for value in found & self.coding.meanings.keys():
            same = small == value
            classes[same.all(axis=-1) if self.coding.by_colour else same] = self.coding.meanings[value]
        return classes


def open_rgb(content: bytes, at_least: tuple[int, int] | None = None, rendering: Rendering = DEFAULT) -> Image.Image:
    """Upright. A JPEG decodes at a half, a quarter or an eighth of its size when that is still `at_least`."""
    image = _open(io.BytesIO(content))
    if at_least:
        image.draft("RGB", at_least if _orientation(image) > 4 else at_least[::-1])
    if rendering.bits != 16 and _has_16_bit_colour(image):
        colours = rendering.narrowed(_colour_values(content))
        if image.mode == "RGBA":
            colours.putalpha(_upright(image).getchannel("A"))
        return as_rgb(colours, rendering)
    return as_rgb(image, rendering)


def as_rgb(image: Image.Image, rendering: Rendering = DEFAULT) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # converting 16 bits directly would clip them
        return rendering.narrowed(grey_values(image)).convert("RGB")
    image = _upright(image)
    if image.has_transparency_data:
        return rendering.flattened(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def values_of_16_bits(file: IO[bytes]) -> np.ndarray | None:
    """None for an image of 8 bits, of which only the header is read."""
    image = _open(file)
    if _has_16_bit_colour(image):
        file.seek(0)
        return _colour_values(file.read())
    return grey_values(image) if image.mode.startswith("I") else None


def grey_values(image: Image.Image) -> NDArray[np.uint16]:
    """Of an image with more than 8 bits, upright."""
    values = np.asarray(_upright(image))
    if image.mode == "F" or values.min() < 0 or values.max() >= 1 << 16:
        raise ValueError("its pixels are floats or 32 bits, whose range is unknown; save it with 8 or 16 bits")
    return values.astype(np.uint16)


def _has_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    is_colour = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return is_colour and any(";16" in str(tile.args) for tile in image.tile[:1])


def _colour_values(content: bytes) -> np.ndarray:
    """Upright. Pillow reads only the high bytes of 16-bit colours."""
    import cv2

    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if values is None:
        raise ValueError("its 16-bit colours cannot be decoded")
    return np.asarray(values[..., ::-1])


def upright_size(file: IO[bytes], as_stored: bool = False) -> tuple[int, int]:
    """Height and width, from the header alone. `as_stored` is for labels by programs that ignore EXIF rotation."""
    image = _open(file)
    if as_stored and _orientation(image) != 1:
        raise ValueError("its labels are in the stored pixels, but it has an EXIF rotation; remove that tag")
    return image.size if _orientation(image) > 4 else image.size[::-1]


def open_mask(content: bytes, by_colour: bool) -> Image.Image:
    """A mask as RGB colours, or as one value per pixel: its palette index or grey level."""
    if outlines.is_packed(content):
        return Image.fromarray(outlines.painted(content, MAX_PIXELS))
    mask = _upright(_open(io.BytesIO(content)))
    if by_colour:
        return mask.convert("RGB")
    if mask.mode in ("RGBA", "LA") and _varies(mask.getchannel("A")) and not _varies(mask.convert("L")):
        raise NoSuchClass("the mask is only in its transparency; save that as a grey picture")
    if mask.mode in ("RGB", "RGBA"):
        red, green, blue = mask.split()[:3]
        tint = max(ImageChops.difference(red, other).getextrema()[1] for other in (green, blue))
        if tint > (_JPEG_TINT if content.startswith(b"\xff\xd8") else 0):  # type: ignore[operator]
            raise InColour("the mask is in colour; give each class's colour, as classes: {road: [255, 0, 255], ...}")
        return red
    if mask.mode == "P":
        # A palette of greys is a grey picture that was packed, in any order. Among colours, the index is the class.
        palette = mask.getpalette() or []
        mask.info.pop("transparency", None)
        return mask.convert("L") if any(palette) and palette[::3] == palette[1::3] == palette[2::3] else mask
    return mask.convert("I" if mask.mode.startswith("I") else "L")


def _varies(band: Image.Image) -> bool:
    return len(set(band.getextrema())) > 1


def mask_values(mask: Image.Image) -> set[int | Colour]:
    return set(mask_counts(mask))


def mask_counts(mask: Image.Image) -> dict[int | Colour, int]:
    counted = mask.getcolors(4096)
    if counted is None:
        raise NoSuchClass("the mask holds thousands of values; save masks without loss, as PNG")
    return {value: count for count, value in counted}  # type: ignore[misc]


def refuse_stretched(mask: object, mask_size: tuple[int, int], image_size: tuple[int, int]) -> None:
    """A resized copy keeps the proportions, up to rounding. Others hint at a crop, padding or a turn."""
    scales = [mask_side / image_side for mask_side, image_side in zip(mask_size, image_size, strict=True)]
    rounding = max(1, *scales) * sum(1 / side for side in image_size)
    if abs(scales[0] - scales[1]) > rounding + _ASPECT_SLACK * max(scales):
        raise InputError(
            f"{mask} is {mask_size[1]} wide and {mask_size[0]} high, but upright its image is {image_size[1]} and "
            f"{image_size[0]}. It may be cropped, padded, or drawn without the image's EXIF rotation; save it at the "
            "image's size. In a mask_folder, stretch_masks: true under data says that it covers the whole image"
        )


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        image = Image.open(file)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError("not an image file") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is more than {MAX_PIXELS:,} pixels")
    return image


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG" and "exif" not in image.info:  # looking further would decode it
        return 1
    return int(image.getexif().get(ExifTags.Base.Orientation, 1))


def _upright(image: Image.Image) -> Image.Image:
    return image if _orientation(image) == 1 else ImageOps.exif_transpose(image)
