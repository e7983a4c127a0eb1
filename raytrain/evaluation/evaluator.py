"""Scores every sample exactly once, in batches that do not depend on the world size. Nothing is padded or dropped."""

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
from raytrain.devices import CPU, inference_batch
from raytrain.distributed.context import DistributedContext
from raytrain.evaluation.by_dataset import part_tallies
from raytrain.evaluation.metrics import direction_of
from raytrain.evaluation.previews import Preview, preview_of
from raytrain.formats.merged import part_names
from raytrain.models.multitask import MultiTaskModel
from raytrain.plan.sharding import whole_batches
from raytrain.tasks.base import Outputs, Tally, Task


@dataclass
class EvalResult:
    metrics: dict[str, float] = field(default_factory=dict)
    """The finite ones."""
    speeds: dict[str, float] = field(default_factory=dict)
    previews: dict[str, Preview] = field(default_factory=dict)


@dataclass(frozen=True)
class RankResult:
    """Of one rank's shard of each task's split."""

    tallies: dict[str, dict[int, Tally]] = field(default_factory=dict)
    """By task, and by the index of its dataset."""
    seconds_per_sample: dict[str, list[float]] = field(default_factory=dict)


class Evaluator:
    def __init__(self, splits: Mapping[str, Split], model: MultiTaskModel, source: Source, prefix: str = "val") -> None:
        self.splits, self.model, self.source, self.prefix = splits, model, source, prefix
        self.transforms = {
            name: model.tasks[name].input.eval_transform(model.backbone, model.device) for name in splits
        }
        self.upload = Uploader(model.device)

    def __call__(self, dist: DistributedContext, drawing: bool = True) -> EvalResult:
        """Every rank gets the metrics, and rank 0 the rest too."""
        by_rank = dist.gather_object(self.run_shard(dist.rank, dist.world_size))
        result = self.summarize(by_rank, drawing) if dist.is_rank_zero else EvalResult()
        result.metrics = dist.broadcast_object(result.metrics)
        return result

    @torch.no_grad()
    def run_shard(self, rank: int, world_size: int) -> RankResult:
        result, shards = RankResult(), {}
        with contextlib.ExitStack() as stack:
            for name, split in self.splits.items():  # all at once, so that the later ones are read meanwhile
                size = self._batch_size(name)
                samples = whole_batches(split.sample_count, size, rank, world_size)
                prefetcher = Prefetcher(split, self.source, samples, split.describe, size)
                shards[name] = stack.enter_context(contextlib.closing(prefetcher)), len(samples)
            for name, shard in shards.items():
                result.tallies[name], result.seconds_per_sample[name] = self._tally(name, *shard)
        return result

    @torch.no_grad()
    def summarize(self, by_rank: Sequence[RankResult], drawing: bool) -> EvalResult:
        result, metrics, headline_scores = EvalResult(), dict[str, float](), []
        for name in self.splits:
            task, tally = self.model.tasks[name], self._whole_tally(name, by_rank)
            ordered = _ordered_metrics(task, tally)
            metrics |= {f"{self.prefix}/{name}/{metric}": value for metric, value in ordered.items()}
            for index, part in enumerate(part_names(task.spec.data)):
                if len(part_tally := self._whole_tally(name, by_rank, index)):
                    of_part = _ordered_metrics(task, part_tally)
                    metrics |= {f"{self.prefix}/{name}/{part}/{metric}": value for metric, value in of_part.items()}
            headline, value = next(iter(ordered.items()))
            headline_scores.append(-value if direction_of(task, headline) == "min" else value)
            timings = [seconds for rank_result in by_rank for seconds in rank_result.seconds_per_sample[name]]
            result.speeds[f"speed/{name}/ms_per_image"] = 1000 * statistics.median(timings)
            if drawing:
                result.previews[name] = preview_of(task, tally, functools.partial(self._look, name))
        metrics[f"{self.prefix}/score"] = statistics.fmean(headline_scores)
        for name, value in metrics.items():
            if math.isfinite(value):
                result.metrics[name] = value if isinstance(value, int) else float(value)
        return result

    @torch.no_grad()
    def files(self, name: str, by_rank: Sequence[RankResult]) -> Iterator[tuple[str, bytes]]:
        task = self.model.tasks[name]
        yield from task.Diagnostics(task).files(self._whole_tally(name, by_rank), functools.partial(self._look, name))

    def _whole_tally(self, name: str, by_rank: Sequence[RankResult], part: int | None = None) -> Tally:
        """Of all the task's datasets, or of one. Their rows follow one another, so the samples stay in order."""
        by_part = [rank_result.tallies[name] for rank_result in by_rank]
        tally = _merged([tallies[index] for tallies in by_part for index in tallies if part in (None, index)])
        tally.split, tally.head = self.splits[name], self.model.eval().use_norm_stats([name]).head(name)
        return tally

    def _batch_size(self, name: str) -> int:
        split = self.splits[name]
        pixels = split.rows_per_sample * math.prod(split.reader.fields["image"].shape[:2])
        return inference_batch(pixels, self.model.device)

    def _tally(self, name: str, prefetcher: Prefetcher, count: int) -> tuple[dict[int, Tally], list[float]]:
        self.model.eval().use_norm_stats([name])
        by_part: dict[int, list[Tally]] = {}
        size, timings = self._batch_size(name), []
        for start in range(0, count, size):
            block, started = prefetcher.take(min(size, count - start)), time.perf_counter()
            batch = self.transforms[name](self.upload(block))
            outputs = self.model(batch, [name])[name]
            for part, tally in part_tallies(self.model.tasks[name], outputs, batch, self.splits[name]):
                # Copies: a view would keep its whole block of images alive. They also wait for the device.
                tally.rows = {key: values.to(CPU, copy=True) for key, values in tally.rows.items()}
                if tallies := by_part.setdefault(part, []):
                    # One running sum, since a confusion matrix per batch would fill the memory.
                    tally.sums, tallies[-1].sums = _summed([tallies[-1], tally]), {}
                tallies.append(tally)
            timings.append((time.perf_counter() - started) / len(batch["row"]))
        return {part: _merged(tallies) for part, tallies in by_part.items()}, timings

    def _look(self, name: str, samples: Sequence[int]) -> tuple[Batch, Outputs]:
        self.model.eval().use_norm_stats([name])
        batch, size = self.upload(self.splits[name].read(np.array(samples))), self._batch_size(name)
        chunks = [select(batch, slice(start, start + size)) for start in range(0, len(samples), size)]
        by_chunk = [self.model(self.transforms[name](chunk), [name])[name] for chunk in chunks]
        outputs = {key: torch.cat([chunk[key].to(CPU) for chunk in by_chunk]) for key in by_chunk[0]}
        return {key: values.to(CPU) for key, values in batch.items()}, outputs


def _ordered_metrics(task: Task, tally: Tally) -> dict[str, float]:
    computed = task.metrics(tally)
    ordered = {metric: computed[metric] for metric in (*task.metric_names, *computed)}
    ordered.setdefault("samples", len(tally))
    return ordered


def _summed(tallies: Sequence[Tally]) -> dict[str, torch.Tensor]:
    sums: dict[str, torch.Tensor] = {}
    for tally in tallies:
        sums |= {key: sums[key] + value if key in sums else value for key, value in tally.sums.items()}
    return sums


def _merged(tallies: Sequence[Tally]) -> Tally:
    """One tally on the CPU. A rank without samples brings an empty one."""
    tallies = [tally for tally in tallies if tally.rows]
    if not tallies:
        return Tally()
    rows = {key: torch.cat([tally.rows[key] for tally in tallies]) for key in tallies[0].rows}
    return Tally({key: value.to(CPU) for key, value in _summed(tallies).items()}, rows)
