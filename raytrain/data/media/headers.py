"""The size of a plain JPEG or PNG, many times as quickly as Pillow opens one: that counts for 100,000 files."""

import struct

HEAD_BYTES = 8192
_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_FRAME_MARKERS, _METADATA_MARKER = (0xC0, 0xC1, 0xC2), 0xE1
_TABLE_MARKERS = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}
_ORIENTATION_TAGS = (b"\x01\x12", b"\x12\x01", b"Orientation")  # EXIF's in either byte order, and XMP's


def plain_size(head: bytes) -> tuple[int, int] | None:
    """Height and width. None for a file that may have an EXIF rotation, or that `head` does not settle."""
    if head.startswith(_PNG):
        before_pixels, has_pixels, _ = head.partition(b"IDAT")
        if not has_pixels or len(before_pixels) < len(_PNG) + 8 or b"exif" in before_pixels.lower():
            return None
        width, height = struct.unpack_from(">II", head, len(_PNG))
        return height, width
    position = 2 if head.startswith(b"\xff\xd8") else len(head)
    size = None
    while position + 9 <= len(head) and head[position] == 0xFF:
        marker, end = head[position + 1], position + 2 + int.from_bytes(head[position + 2 : position + 4])
        if marker in _FRAME_MARKERS:
            size = struct.unpack_from(">HH", head, position + 5)
        elif marker not in _TABLE_MARKERS:
            return size if marker == 0xDA else None  # the pixels begin
        elif marker == _METADATA_MARKER and any(tag in head[position:end] for tag in _ORIENTATION_TAGS):
            return None
        position = end
    return None
