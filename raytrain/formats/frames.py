"""A look at some of a dataset's pictures: how large they are, and which cannot be opened."""

import numpy as np

from raytrain.data import samples
from raytrain.data.decoders import UNREADABLE, upright_size
from raytrain.data.media import video
from raytrain.data.samples import Dataset

_IMAGES_OPENED, _COSTLY_OPENED = 2000, 25


def sample_frames(dataset: Dataset, limit: int = _IMAGES_OPENED) -> tuple[list[tuple[int, int]], list[str]]:
    """The heights and widths of samples from all over both splits, and the files that could not be opened."""
    frames, faults = [], []
    for table in filter(None, (dataset.train, dataset.val)):
        is_cheap = dataset.root.is_local and "frames" not in table.column_names
        most = limit if is_cheap and not samples.is_cell(table["image"][0].as_py()) else _COSTLY_OPENED
        columns = [name for name in ("image", "files", "width") if name in table.column_names]
        rows = np.linspace(0, len(table) - 1, min(len(table), most), dtype=int)
        for row in table.select(columns).take(rows).to_pylist():
            if row.get("width") or ("files" in row and isinstance(row["image"], bytes)):  # vectors, or a made-up video
                continue
            reference = row["files"][0] if row.get("files") else row["image"]
            try:
                frames.append(_frame(dataset, reference, is_video=row.get("files") == []))
            except UNREADABLE as error:
                cause = getattr(error, "strerror", None) or error
                faults.append(f"{samples.file_of(dataset.root, reference)}: {cause}")
    return frames, faults


def _frame(dataset: Dataset, reference: str, is_video: bool) -> tuple[int, int]:
    if is_video:
        with video.opened(dataset.root / reference) as opened:
            for image in opened.images():
                return image.height, image.width
        raise ValueError("it has no frames")
    with samples.opened_lazily(dataset.root, reference) as file:
        return upright_size(file)
