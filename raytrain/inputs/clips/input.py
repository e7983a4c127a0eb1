from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from raytrain.data.augment import Normalizer
from raytrain.data.batch import Batch
from raytrain.data.fields import Field, Geometry
from raytrain.encoders.base import Encoder, Maps
from raytrain.errors import InputError
from raytrain.inputs.base import Augment, Input
from raytrain.inputs.clips.sampler import ClipSampler, scored_clips, video_lengths
from raytrain.inputs.clips.spec import ClipSpec
from raytrain.inputs.clips.transforms import ClipAugmenter, Crops, as_flow
from raytrain.plan.samplers import Sampler
from raytrain.plan.seeds import Indices


class ClipInput(Input):
    """Its table has a row per frame and a column per stream. A sample is the rows of one clip."""

    spec: ClipSpec
    eval_crops, eval_clips = 1, 1
    """Of each clip, and of each video; 0 clips stands for all."""

    def __init__(self, spec: ClipSpec, geometry: Mapping[str, Geometry]) -> None:
        super().__init__(spec, geometry)
        self.streams = {"image": spec.kind} | {column: stream.kind for column, stream in spec.other_streams.items()}
        """What each column holds."""
        self.image_columns = tuple(column for column, kind in self.streams.items() if kind != "vectors")
        self._images_per_clip = spec.clip * len(self.image_columns)
        self.kind = "images" if self._images_per_clip == 1 else "clips"

    @property
    def shape(self) -> tuple[int, ...]:
        """The streams follow one another along the frames."""
        if len(self.image_columns) < len(self.streams):
            raise InputError(
                "a task with a stream of vectors can be evaluated, but predict and export take only pictures"
            )
        return (self._images_per_clip, *super().shape) if self.kind == "clips" else super().shape

    def sampler(self, table: pa.Table, key: int) -> Sampler:
        return ClipSampler(self.spec, video_lengths(table), key)

    def epoch_length(self, table: pa.Table) -> int:
        return self.sampler(table, 0).item_count

    def eval_rows(self, table: pa.Table) -> Indices:
        lengths = video_lengths(table)
        videos = zip(np.cumsum(lengths) - lengths, lengths.tolist(), strict=True)
        return np.concatenate([first + scored_clips(self.spec, length, self.eval_clips) for first, length in videos])

    def frames_to_predict(self, count: int) -> Indices:
        """Clips x frames, for a video of so many frames."""
        return self.spec.stride * scored_clips(self.spec, -(-count // self.spec.stride), self.eval_clips)

    def images(self, batch: Batch) -> Tensor:
        streams = [
            as_flow(batch[column], batch[f"{column}.y"]) if self.streams[column] == "flow" else batch[column]
            for column in self.image_columns or ["image"]
        ]
        return streams[0] if len(streams) == 1 else torch.cat(streams, 1)

    def normalizer(self, encoder: Encoder) -> nn.Module:
        if not self.uses_encoder:
            return nn.Identity()
        is_flow = [self.streams[column] == "flow" for column in self.image_columns for _ in range(self.spec.clip)]
        return Crops(Normalizer(encoder.mean, encoder.std, self.centre_crop), self.eval_crops, is_flow)

    def train_transform(self, encoder: Encoder, fields: Mapping[str, Field], device: torch.device) -> Augment:
        if not self.uses_encoder:
            return lambda batch, _: batch
        kinds = [self.streams[column] for column in self.image_columns]
        augment = ClipAugmenter(self.spec, kinds, Normalizer(encoder.mean, encoder.std, None), device)
        return lambda batch, resolution: batch | {"image": augment(self.images(batch), batch["draws"], resolution)}

    def crop_count(self, maps: Maps, clips: int) -> int:
        """How many crops of each of so many clips the encoder was given."""
        return len(maps[-1]) // (clips * self._images_per_clip) if self.uses_encoder else 1

    def sequences(self, maps: Maps, batch: Batch, crops: int) -> list[Tensor]:
        """Each stream as (clips x crops) x frames x values."""
        encoded = {}
        if self.uses_encoder:
            pooled = maps.pooled.unflatten(0, (-1, len(self.image_columns), self.spec.clip))
            encoded = dict(zip(self.image_columns, pooled.unbind(1), strict=True))
        return [encoded[name] if name in encoded else batch[name].repeat_interleave(crops, 0) for name in self.streams]
