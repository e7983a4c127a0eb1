"""The table of a task on clips: a row per frame, and a column per stream."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from raytrain.data.decoders import Decoder
from raytrain.data.samples import Dataset
from raytrain.encoders.base import Features
from raytrain.errors import InputError, some
from raytrain.inputs.clips import sampler
from raytrain.inputs.clips.input import ClipInput
from raytrain.inputs.clips.spec import ClipSpec
from raytrain.plan.seeds import Indices
from raytrain.tasks.base import Task
from raytrain.tasks.clips import frames
from raytrain.tasks.splitters import GroupSplitter

MAIN = "image"


class ClipTask(Task):
    spec: ClipSpec
    input: ClipInput
    splitter = GroupSplitter()
    remembered: ClassVar[tuple[str, ...]] = ("classes", "widths")

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        self.others, self.reads_only_pooled = spec.other_streams, spec.uses_encoder
        self.widths: dict[str, int] = {}
        self._read: dict[str, tuple[Dataset, pa.Table]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": {}}

    def learn(self, dataset: Dataset) -> None:
        whole = pa.concat_tables([dataset.train, dataset.val])
        others = {column: self._other(column, whole, dataset, whole=True) for column in self.others}
        self.widths = {column: videos["width"][0].as_py() for column, videos in {MAIN: whole, **others}.items()}

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        counts = frames.frame_counts(samples, self.spec.kind)
        lengths = -(-counts // self.spec.stride)
        self._refuse_short(samples, lengths)
        which = np.repeat(np.arange(len(samples)), lengths)
        numbers = (np.arange(len(which)) - np.repeat(np.cumsum(lengths) - lengths, lengths)) * self.spec.stride
        columns = frames.stream_columns(MAIN, samples, self.spec.kind, which, numbers)
        for column, stream in self.others.items():
            other = self._other(column, samples, dataset, whole=False)
            same_time = numbers * frames.frame_counts(other, stream.kind)[which] // counts[which]
            columns |= frames.stream_columns(column, other, stream.kind, which, same_time)
        # What belongs to a whole video stands in its first row.
        firsts = pa.array(which, mask=numbers > 0)
        return pa.table(
            columns | {"video": which, **{name: samples[name].take(firsts) for name in ("name", "captions")}}
        )

    def _other(self, column: str, main: pa.Table, dataset: Dataset, whole: bool) -> pa.Table:
        """Another stream's videos, in the order of `main`, with paths that count from the main stream's root."""
        if column not in self._read:
            found = self.others[column].data.read()
            if "frames" not in found.train.column_names or found.root.head != dataset.root.head:
                raise InputError(f"{column} needs a video format, in the same storage as the main stream")
            self._read[column] = found, pa.concat_tables([found.train, *([found.val] if found.val else [])])
        found, videos = self._read[column]
        videos, prefix = frames.joined(column, main, videos, whole), dataset.root.relative(found.root.path)

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return [moved(path) for path in value]
            return f"{prefix}/{value}" if isinstance(value, str) else value

        for name in ("image", "files", "flow_x", "flow_y"):
            values = pa.array(moved(videos[name].to_pylist()), videos[name].type)
            videos = videos.set_column(videos.schema.get_field_index(name), name, values)
        return videos

    def _refuse_short(self, samples: pa.Table, lengths: Indices) -> None:
        needed = sampler.frames_needed(self.spec)
        if self.spec.short != "compromise" and (short := np.flatnonzero(lengths < needed).tolist()):
            named = [f"{samples['name'][index].as_py()} ({lengths[index]})" for index in short]
            listed = some(named, 1 if self.spec.short == "abort" else len(named), "\n  ")
            raise InputError(
                f"at stride {self.spec.stride}, these have fewer than {needed} frames:\n  {listed}\n"
                "Lower clip or stride, or set short: compromise"
            )

    def decoders(self, dataset: Dataset) -> dict[str, Decoder]:
        decoders: dict[str, Decoder] = {}
        for column, kind in self.input.streams.items():
            width = self.widths.get(column, 0)
            decoders |= frames.stream_decoders(column, kind, self.spec.size, width, self.input.rendering)
        return decoders

    def stream_widths(self, features: Features) -> list[int]:
        return [self.widths[column] or features.channels[-1] for column in self.input.streams]
