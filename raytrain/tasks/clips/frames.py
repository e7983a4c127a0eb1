"""From a row per video to a row per frame. Further streams are columns of the same rows, and so stay in step."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.decoders import Decoder
from raytrain.data.media.rendering import Rendering
from raytrain.data.video_decoders import WHOLE_FILE, FrameDecoder, VectorDecoder
from raytrain.errors import InputError, some
from raytrain.plan.seeds import Indices


def frame_counts(videos: pa.Table, kind: str) -> Indices:
    is_vectors = videos["width"][0].as_py() > 0
    if is_vectors != (kind == "vectors"):
        raise InputError(f"kind is {kind}, but the data holds {'vectors' if is_vectors else 'pictures'}")
    flows = pc.list_value_length(videos["flow_x"]).to_numpy() * (kind == "flow")
    counts = np.where(flows > 0, flows, videos["frames"].to_numpy())
    if not counts.all():
        raise InputError(f"{some(videos['name'].filter(counts == 0).to_pylist())} hold only flow; set kind: flow")
    return counts


def stream_columns(column: str, videos: pa.Table, kind: str, which: Indices, frames: Indices) -> dict[str, pa.Array]:
    """For each row's video and frame: the file, and the frame's number in it. Flow has a second file for y."""

    def columns_of(name: str, lists: Sequence[str]) -> dict[str, pa.Array]:
        files, numbers = videos["image"].take(which).combine_chunks(), frames
        for file_lists in (videos[key].combine_chunks() for key in lists):
            lengths = file_lists.value_lengths().to_numpy()
            if (is_listed := lengths[which] > 0).any():
                places = np.where(is_listed, (np.cumsum(lengths) - lengths)[which] + frames, 0)
                listed = file_lists.flatten().take(places.clip(max=lengths.sum() - 1))
                files, numbers = pc.if_else(is_listed, listed, files), np.where(is_listed, WHOLE_FILE, numbers)
        return {name: files, f"{name}:frame": pa.array(numbers)}

    if kind == "flow":
        return columns_of(column, ("files", "flow_x")) | columns_of(f"{column}.y", ("files", "flow_y"))
    return columns_of(column, ("files",))


def stream_decoders(
    column: str, kind: str, size: tuple[int, int], width: int, rendering: Rendering
) -> dict[str, Decoder]:
    if kind == "vectors":
        return {column: VectorDecoder(width, (f"{column}:frame",))}
    names = (column, f"{column}.y") if kind == "flow" else (column,)
    return {name: FrameDecoder(size, (f"{name}:frame",), rendering) for name in names}


def joined(stream: str, main: pa.Table, other: pa.Table, whole: bool) -> pa.Table:
    """The other stream's videos in the order of the main one's. With `whole`, it may have no more than those."""
    ours, theirs = _ids(main, 1), _ids(other, 1)
    if len(set(ours)) < len(ours) or len(set(theirs)) < len(theirs):  # then the class's folder tells them apart
        ours, theirs = _ids(main, 2), _ids(other, 2)
    places = {name: index for index, name in enumerate(theirs)}
    lacking, extra = [name for name in ours if name not in places], sorted(places.keys() - set(ours)) if whole else []
    if lacking or extra or len(places) < len(theirs):
        raise InputError(
            f"{stream} disagrees in its videos: it lacks {some(lacking) or 'none'}, has beyond the first "
            f"stream's {some(extra) or 'none'}, and has {len(theirs) - len(places)} twice"
        )
    aligned = other.take([places[name] for name in ours])
    labels = zip(ours, main["label"].to_pylist(), aligned["label"].to_pylist(), strict=True)
    if differing := [f"{name} is {other}, not {label}" for name, label, other in labels if label != other]:
        raise InputError(f"{stream} disagrees in its labels: {some(differing, separator='; ')}")
    return aligned


def _ids(videos: pa.Table, depth: int) -> list[str]:
    return ["/".join(name.split("/")[-depth:]) for name in videos["name"].to_pylist()]
