"""Which frames make a clip. Frames count from 0 among those that the stride keeps."""

import numpy as np
import pyarrow as pa

from raytrain.inputs.clips.spec import ClipSpec
from raytrain.plan.seeds import Indices, mix, permute, uniform


def video_lengths(table: pa.Table) -> Indices:
    """The rows of each video."""
    return np.bincount(table["video"].to_numpy())


def clip_counts(spec: ClipSpec, lengths: Indices) -> Indices:
    """How many clips each video gives in an epoch."""
    if spec.sampler == "iterative":
        return 1 + (lengths - spec.clip).clip(min=0) // (spec.clip + spec.gap)
    return np.full_like(lengths, spec.clips)


def frames_needed(spec: ClipSpec) -> int:
    return spec.clip + (spec.clips - 1 if spec.sampler == "rand_clips" else 0)


def drawn_clip(spec: ClipSpec, length: int, number: int, key: int) -> Indices:
    """A video's clip of that `number` in an epoch. `key` is the video's for that epoch."""
    if length < spec.clip and spec.sampler == "rand_clips":
        return _from(length - spec.clip, spec)
    if length < spec.clip:
        repeats = (uniform(mix(key, number), np.arange(spec.clip - length)) * length).astype(int)
        return np.sort(np.append(np.arange(length), repeats))
    if spec.sampler == "rand_frames":
        return np.sort(np.argsort(uniform(mix(key, number), np.arange(length)))[: spec.clip])
    if spec.sampler == "iterative":
        return _from(number * (spec.clip + spec.gap), spec)
    pool = np.arange(0)
    for draw in uniform(key, np.arange(number + 1)).tolist():
        pool = pool if len(pool) else np.arange(length - spec.clip + 1)
        start = pool[int(draw * len(pool))]
        pool = pool[np.abs(pool - start) >= spec.clip]
    return _from(start, spec)


def scored_clips(spec: ClipSpec, length: int, count: int | None) -> Indices:
    """Clips x frames: `count` evenly spread ones, or else one after another."""
    if count and spec.sampler == "rand_frames":
        phases = (np.arange(count)[:, None] + 0.5) / count
        return np.unique(((np.arange(spec.clip) + phases) * length / spec.clip).astype(int), axis=0)
    last = length - spec.clip
    if last <= 0:
        return _from(last, spec)[None]
    starts = (
        np.unique(((np.arange(count) + 0.5) / count * (last + 1)).astype(int))
        if count
        else range(0, last + 1, spec.clip + spec.gap)
    )
    return np.stack([_from(start, spec) for start in starts])


def _from(start: int, spec: ClipSpec) -> Indices:
    """A negative start repeats the first frame in front."""
    return np.arange(start, start + spec.clip).clip(min=0)


class ClipSampler:
    """Every clip of every video once per epoch, in a new order and from new places each epoch.

    `visits` says how many clips each video gives; by default as the sampler has it.
    """

    unit = 1

    def __init__(self, spec: ClipSpec, lengths: Indices, key: int, visits: Indices | None = None) -> None:
        self.spec, self.lengths, self.key, self.first_rows = spec, lengths, key, np.cumsum(lengths) - lengths
        self.ends = np.cumsum(clip_counts(spec, lengths) if visits is None else visits)
        self.item_count = int(self.ends[-1])

    def items(self, positions: Indices) -> Indices:
        epochs, index = np.divmod(positions, self.item_count)
        return permute(index, self.item_count, mix(self.key, 2 * epochs))

    def rows(self, positions: Indices) -> Indices:
        items = self.items(positions)
        videos = np.searchsorted(self.ends, items, "right")
        lengths, keys = self.lengths[videos], mix(mix(self.key, 2 * (positions // self.item_count) + 1), videos)
        numbers = items - np.append(0, self.ends)[videos]
        numbers = numbers % clip_counts(self.spec, lengths) if self.spec.sampler == "iterative" else numbers
        clips = [drawn_clip(self.spec, *clip) for clip in zip(lengths.tolist(), numbers.tolist(), keys, strict=True)]
        return np.asarray(self.first_rows[videos, None] + np.stack(clips))
