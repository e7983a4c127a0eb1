"""Scores every sample exactly once, in batches that do not depend on the workers. Nothing is padded or dropped."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from raytrain.data.batch import Batch, Uploader, select
from raytrain.data.prefetcher import Prefetcher
from raytrain.data.reader import Source
from raytrain.data.split import Split
from raytrain.devices import inference_batch
from raytrain.distributed.context import DistributedContext
from raytrain.evaluation.previews import View, view_of
from raytrain.inputs.preprocessing import Inputs
from raytrain.models.multitask import CPU, Model
from raytrain.plan.sharding import whole_batches
from raytrain.tasks.base import Outputs, Tally


@dataclass
class Scores:
    metrics: dict[str, float] = field(default_factory=dict)
    """The finite ones."""
    speeds: dict[str, float] = field(default_factory=dict)
    views: dict[str, View] = field(default_factory=dict)


@dataclass(frozen=True)
class Share:
    """One worker's part of one task's split."""

    tally: Tally
    seconds_per_sample: list[float]


class Validator:
    def __init__(self, splits: Mapping[str, Split], model: Model, source: Source, prefix: str = "val") -> None:
        self.splits, self.model, self.source, self.prefix = splits, model, source, prefix
        self.inputs = {name: Inputs(model.tasks[name], model) for name in splits}
        self.upload = Uploader(model.device)

    def __call__(self, dist: DistributedContext, drawing: bool = True) -> Scores:
        """Every worker gets the metrics, and the leader the rest too."""
        shares = dist.collect(self.share(dist.rank, dist.world_size))
        scores = self.scores(shares, drawing) if dist.is_rank_zero else Scores()
        scores.metrics = dist.broadcast_object(scores.metrics)
        return scores

    @torch.no_grad()
    def share(self, rank: int, workers: int) -> dict[str, Share]:
        with contextlib.ExitStack() as stack:
            feeds = {}  # all at once, so that the later ones are read meanwhile
            for name, split in self.splits.items():
                size = self._batch_size(name)
                rows = whole_batches(split.sample_count, size, rank, workers)
                feed = Prefetcher(split, self.source, rows, split.describe, size)
                feeds[name] = stack.enter_context(contextlib.closing(feed)), len(rows)
            return {name: self._tally(name, *feeds[name]) for name in self.splits}

    @torch.no_grad()
    def scores(self, shares: Sequence[Mapping[str, Share]], drawing: bool) -> Scores:
        scores, merits = Scores(), []
        for name in self.splits:
            task, tally = self.model.tasks[name], self._whole(name, shares)
            found = task.metrics(tally)
            own = {metric: found[metric] for metric in (*task.metric_names, *found)} | {
                "samples": found.get("samples", len(tally))
            }
            scores.metrics |= {f"{self.prefix}/{name}/{metric}": value for metric, value in own.items()}
            headline = next(iter(own))
            merits.append(-own[headline] if task.direction(headline) == "min" else own[headline])
            seconds = statistics.median(each for share in shares for each in share[name].seconds_per_sample)
            scores.speeds[f"speed/{name}/ms_per_image"] = 1000 * seconds
            if drawing:
                scores.views[name] = view_of(task, tally, functools.partial(self._look, name))
        scores.metrics[f"{self.prefix}/score"] = statistics.fmean(merits)
        scores.metrics = {
            name: value if isinstance(value, int) else float(value)
            for name, value in scores.metrics.items()
            if math.isfinite(value)
        }
        return scores

    @torch.no_grad()
    def files(self, name: str, shares: Sequence[Mapping[str, Share]]) -> Iterator[tuple[str, bytes]]:
        yield from self.model.tasks[name].files(self._whole(name, shares), lambda rows: self._look(name, rows))

    def _whole(self, name: str, shares: Sequence[Mapping[str, Share]]) -> Tally:
        self.model.begin(name, training=False)
        tally = _merged([each[name].tally for each in shares])
        tally.split, tally.head = self.splits[name], self.model.parts[f"heads.{name}"]
        return tally

    def _batch_size(self, name: str) -> int:
        split = self.splits[name]
        members = 1 if split.members is None else split.members.shape[1]
        return inference_batch(members * math.prod(split.reader.decoders["image"].shape[:2]), self.model.device)

    def _tally(self, name: str, feed: Prefetcher, count: int) -> Share:
        self.model.begin(name, training=False)
        tallies: list[Tally] = []
        size, seconds = self._batch_size(name), []
        for start in range(0, count, size):
            block, started = feed.take(min(size, count - start)), time.perf_counter()
            batch = self.inputs[name].plain(self.upload(block))
            tally = self.model.tasks[name].tally(self.model(name, batch), batch)
            # Copies: a view would keep its whole block of images alive. They also wait for the device.
            tally.rows = {key: each.to(CPU, copy=True) for key, each in {**tally.rows, "row": batch["row"]}.items()}
            seconds.append((time.perf_counter() - started) / len(tally))
            if tallies:
                tally.sums, tallies[-1].sums = _added([tallies[-1], tally]), {}
            tallies.append(tally)
        return Share(_merged(tallies), seconds)

    def _look(self, name: str, rows: Sequence[int]) -> tuple[Batch, Outputs]:
        self.model.begin(name, training=False)
        batch, size = self.upload(self.splits[name].read(np.array(rows))), self._batch_size(name)
        pieces = [select(batch, slice(start, start + size)) for start in range(0, len(rows), size)]
        found = [self.model(name, self.inputs[name].plain(piece)) for piece in pieces]
        outputs = {key: torch.cat([piece[key].to(CPU) for piece in found]) for key in found[0]}
        return {key: values.to(CPU) for key, values in batch.items()}, outputs


def _added(tallies: Sequence[Tally]) -> dict[str, torch.Tensor]:
    sums: dict[str, torch.Tensor] = {}
    for tally in tallies:
        sums |= {key: sums[key] + value if key in sums else value for key, value in tally.sums.items()}
    return sums


def _merged(tallies: Sequence[Tally]) -> Tally:
    """One tally on the CPU. A worker without samples brings an empty one."""
    tallies = [tally for tally in tallies if tally.rows]
    if not tallies:
        return Tally()
    rows = {key: torch.cat([tally.rows[key] for tally in tallies]) for key in tallies[0].rows}
    return Tally({key: value.to(CPU) for key, value in _added(tallies).items()}, rows)
