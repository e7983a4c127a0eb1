from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from raytrain.data.batch import Batch
from raytrain.data.decoders import Decoder
from raytrain.data.samples import Dataset
from raytrain.encoders.base import Encoder, Features, Maps
from raytrain.errors import InputError, some
from raytrain.plan.seeds import Indices
from raytrain.tasks import tables
from raytrain.tasks.base import Task
from raytrain.tasks.clips import frames, inputs, sampling
from raytrain.tasks.clips.spec import ClipSpec

MAIN = "image"


class ClipTask(Task):
    """Its table has a row per frame, and a sample is the rows of one clip."""

    spec: ClipSpec
    remembered: ClassVar[tuple[str, ...]] = ("classes", "widths")
    kept_apart, split_by = ("image", "group"), "group"
    crops, scored_count = 1, 1
    """Of each clip, and clips of each video, outside training."""

    def __init__(self, spec: Any, others: Mapping[str, Any] | None = None) -> None:
        """`others` are further streams, each with `data` and `kind`."""
        super().__init__(spec)
        self.others = {f"streams.{name}": each for name, each in (others or {}).items()}
        self.kinds = {column: each.kind for column, each in {MAIN: spec, **self.others}.items()}
        self.image_columns = tuple(column for column, kind in self.kinds.items() if kind != "vectors")
        self.pools = self.uses_encoder
        self.widths: dict[str, int] = {}
        self._read: dict[str, tuple[Dataset, pa.Table]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": {}}

    def split(self, samples: pa.Table) -> tuple[pa.Table, pa.Table]:
        """A group of clips from one recording stays on one side."""
        return tables.hold_out_groups(samples, self.spec.data, by_label="label" in self.columns)

    def learn(self, dataset: Dataset) -> None:
        whole = pa.concat_tables([dataset.train, dataset.val])
        others = {column: self._other(column, whole, dataset, whole=True) for column in self.others}
        self.widths = {column: each["width"][0].as_py() for column, each in {MAIN: whole, **others}.items()}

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
                return [moved(each) for each in value]
            return f"{prefix}/{value}" if isinstance(value, str) else value

        for name in ("image", "files", "flow_x", "flow_y"):
            values = pa.array(moved(videos[name].to_pylist()), videos[name].type)
            videos = videos.set_column(videos.schema.get_field_index(name), name, values)
        return videos

    def _refuse_short(self, samples: pa.Table, lengths: Indices) -> None:
        needed = sampling.frames_needed(self.spec)
        if self.spec.short != "compromise" and (short := np.flatnonzero(lengths < needed).tolist()):
            named = [f"{samples['name'][index].as_py()} ({lengths[index]})" for index in short]
            listed = some(named, 1 if self.spec.short == "abort" else len(named), "\n  ")
            raise InputError(
                f"at stride {self.spec.stride}, these have fewer than {needed} frames:\n  {listed}\n"
                "Lower clip or stride, or set short: compromise"
            )

    def decoders(self, dataset: Dataset) -> dict[str, Decoder]:
        own = (
            frames.stream_decoders(column, kind, self.spec.size, self.widths.get(column, 0), self.rendering)
            for column, kind in self.kinds.items()
        )
        return {name: decoder for each in own for name, decoder in each.items()}

    def epoch_length(self, table: pa.Table) -> int:
        return self.order(table, 0).kind_count

    def members(self, table: pa.Table) -> Indices:
        lengths = frames.lengths_of(table)
        firsts = np.cumsum(lengths) - lengths
        return np.concatenate(
            [first + self.clips_to_score(length) for first, length in zip(firsts, lengths.tolist(), strict=True)]
        )

    def clips_to_score(self, length: int) -> Indices:
        return sampling.scored_clips(self.spec, length, self.scored_count)

    def frames_to_predict(self, count: int) -> Indices:
        return self.spec.stride * self.clips_to_score(-(-count // self.spec.stride))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The streams follow one another along the frames."""
        if len(self.image_columns) < len(self.kinds):
            raise InputError(
                "a task with a stream of vectors can be evaluated, but predict and export take only pictures"
            )
        count = self.spec.clip * len(self.image_columns)
        return (*[count] * (count > 1), *self.spec.size, 3)

    def gathered_input(self, batch: Batch) -> Batch:
        streams = [
            inputs.as_flow(batch[each], batch[f"{each}.y"]) if self.kinds[each] == "flow" else batch[each]
            for each in self.image_columns
        ]
        return batch | {MAIN: streams[0] if len(streams) == 1 else torch.cat(streams, 1)} if streams else batch

    def normalizer(self, encoder: Encoder) -> nn.Module:
        if not self.uses_encoder:
            return nn.Identity()
        is_flow = [self.kinds[column] == "flow" for column in self.image_columns for _ in range(self.spec.clip)]
        return inputs.Crops(super().normalizer(encoder), self.crops, is_flow)  # type: ignore[arg-type]

    def augmenter(self, normalizer: Any, device: torch.device) -> Callable[[Batch, float], Batch]:
        if not self.uses_encoder:
            return lambda batch, _: batch
        return inputs.ClipAugmenter(
            self.spec, [self.kinds[each] for each in self.image_columns], normalizer.normalizer, device
        )

    def stream_widths(self, features: Features) -> list[int]:
        return [self.widths[column] or features.channels[-1] for column in self.kinds]

    def sequences(self, maps: Maps, batch: Batch, crops: int) -> list[Tensor]:
        """Each stream as (clips x crops) x frames x values."""
        found = {}
        if self.uses_encoder:
            pooled = maps[-1].float().mean((2, 3)).unflatten(0, (-1, len(self.image_columns), self.spec.clip))
            found = dict(zip(self.image_columns, pooled.unbind(1), strict=True))
        for column in self.kinds.keys() - found.keys():
            found[column] = batch[column].contiguous().view(torch.float32).repeat_interleave(crops, 0)
        return [found[column] for column in self.kinds]
