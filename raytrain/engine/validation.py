"""Scores every validation sample exactly once. Workers take uneven shares, so nothing is padded or dropped."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image

from raytrain.data.augment import Augmenter
from raytrain.data.device import Batch, Uploader
from raytrain.data.feed import Feed
from raytrain.data.reader import Source
from raytrain.engine.job import TaskData
from raytrain.engine.model import CPU, Model
from raytrain.engine.team import Team
from raytrain.plan.sharding import group_count, owned
from raytrain.tasks.base import Outputs, Tally, Task


def metric_names(tasks: Mapping[str, Task]) -> list[str]:
    return ["val/score", *(f"val/{name}/{metric}" for name, task in tasks.items() for metric in task.metric_names)]


def headlines(tasks: Mapping[str, Task]) -> dict[str, str]:
    return {name: f"val/{name}/{task.metric_names[0]}" for name, task in tasks.items() if task.metric_names}


class Validator:
    def __init__(
        self, data: Mapping[str, TaskData], model: Model, augment: Mapping[str, Augmenter], team: Team, source: Source
    ) -> None:
        self.data, self.model, self.augment, self.team, self.source = data, model, augment, team, source
        self.upload = Uploader(team.device)

    @torch.no_grad()
    def __call__(self) -> tuple[dict[str, float], dict[str, Image.Image]]:
        """The finite metrics, on every worker, and the previews, on the leader."""
        metrics: dict[str, float] = {}
        previews, merits = {}, []
        feeds = {name: self._feed(each) for name, each in self.data.items()}
        try:
            for name, each in self.data.items():
                self.model.begin(name, training=False)
                tallies = self.team.collect(self._tally(name, feeds[name]))
                if not self.team.is_leader:
                    continue
                tally = _merged(tallies)
                found = each.task.metrics(tally)
                scores = {metric: found[metric] for metric in (*each.task.metric_names, *found)}
                scores["samples"] = len(tally.rows["row"])
                metrics |= {f"val/{name}/{metric}": value for metric, value in scores.items()}
                headline = next(iter(scores))
                merits.append(-scores[headline] if headline.endswith("loss") else scores[headline])
                if preview := each.task.preview(tally, lambda rows, name=name: self._look(name, rows)):  # type: ignore[misc]
                    previews[name] = preview
        finally:
            for feed in feeds.values():
                feed.close()
        if self.team.is_leader:
            metrics["val/score"] = statistics.fmean(merits)
        finite = {
            name: value if isinstance(value, int) else float(value)
            for name, value in metrics.items()
            if math.isfinite(value)
        }
        return self.team.from_leader(finite), previews

    def _own_rows(self, data: TaskData) -> range:
        return owned(0, len(data.val), self.team.rank, self.team.size)

    def _batch_size(self, data: TaskData) -> int:
        return int(data.task.spec.batch // group_count(data.task.spec, self.team.size))

    def _feed(self, data: TaskData) -> Feed:
        return Feed(data.val, self.source, self._own_rows(data), lambda rows: {"row": rows}, self._batch_size(data))

    def _tally(self, name: str, feed: Feed) -> Tally:
        data = self.data[name]
        tallies: list[Tally] = []
        count, size = len(self._own_rows(data)), self._batch_size(data)
        for start in range(0, count, size):
            batch = self.augment[name].normalize(self.upload(feed.take(min(size, count - start))))
            tally = data.task.tally(self.model(name, batch["image"]), batch)
            # Copies: a view would keep its whole block of images alive.
            tally.rows = {key: values.clone() for key, values in {**tally.rows, "row": batch["row"]}.items()}
            if tallies:
                tally.sums, tallies[-1].sums = _added([tallies[-1], tally]), {}
            tallies.append(tally)
        return _merged(tallies)

    def _look(self, name: str, rows: Sequence[int]) -> tuple[Batch, Outputs]:
        batch = self.upload(self.data[name].val.read(np.array(rows)))
        images = self.augment[name].normalize(batch)["image"]
        pieces = [self.model(name, piece) for piece in images.split(self._batch_size(self.data[name]))]
        outputs = {key: torch.cat([piece[key].to(CPU) for piece in pieces]) for key in pieces[0]}
        return {key: values.to(CPU) for key, values in batch.items()}, outputs


def _added(tallies: Sequence[Tally]) -> dict[str, torch.Tensor]:
    sums: dict[str, torch.Tensor] = {}
    for tally in tallies:
        sums |= {key: sums[key] + value if key in sums else value for key, value in tally.sums.items()}
    return sums


def _merged(tallies: Sequence[Tally]) -> Tally:
    """One tally on the CPU, with its rows in the table's order. A worker without samples brings an empty one."""
    tallies = [tally for tally in tallies if tally.rows]
    if not tallies:
        return Tally()
    rows = {key: torch.cat([tally.rows[key] for tally in tallies]).to(CPU) for key in tallies[0].rows}
    order = rows["row"].argsort()
    sums = {key: value.to(CPU) for key, value in _added(tallies).items()}
    return Tally(sums, {key: values[order] for key, values in rows.items()})
