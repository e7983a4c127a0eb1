"""The metrics of each column, over its known cells, and their means."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from raytrain.tasks.attributes.columns import Column
from raytrain.tasks.attributes.layout import Layout, decided

_METRICS = {"flag": ("accuracy", "map"), "tags": ("accuracy", "map"), "category": ("accuracy",), "number": ("mae",)}


def metric_names(columns: Sequence[Column]) -> tuple[str, ...]:
    keys = _keys(columns)
    by_column = [(metric, keys[column.name]) for column in columns for metric in _METRICS[column.kind]]
    means = dict.fromkeys(metric for metric, _ in by_column)
    return ("score", *means, "loss", *(f"{metric}/{key}" for metric, key in by_column))


def scores(layout: Layout, values: np.ndarray, targets: Mapping[str, object]) -> dict[str, float]:
    """`values` are each sample's probabilities and then its numbers. What cannot be scored is NaN."""
    keys, by_column, headlines = _keys(layout.columns), dict[tuple[str, str], float](), []
    for column in layout.columns:
        truths, is_known = layout.targets_of(column, targets)
        found = dict.fromkeys(_METRICS[column.kind], math.nan)
        if is_known.any():
            found, headline = _of_column(column, values[is_known, layout.output_spans[column.name]], truths[is_known])
            headlines.append(headline)
        by_column |= {(metric, keys[column.name]): value for metric, value in found.items()}
    means = {
        wanted: _mean(value for (metric, _), value in by_column.items() if metric == wanted)
        for wanted in dict.fromkeys(metric for metric, _ in by_column)
    }
    score = float(np.mean(headlines)) if np.isfinite(values).all() else math.nan
    return {"score": score, **means, **{"/".join(name): value for name, value in by_column.items()}}


def average_precision(probabilities: np.ndarray, truths: np.ndarray) -> float:
    """Equal probabilities share a threshold. NaN unless both answers occur, since any ranking would then do."""
    if truths.all() or not truths.any():
        return math.nan
    order = np.argsort(-probabilities, kind="stable")
    ends = np.flatnonzero(np.diff(probabilities[order], append=-1))
    hits = truths[order].cumsum()[ends]
    return float((np.diff(hits, prepend=0) * hits / (ends + 1)).sum() / hits[-1])


def _of_column(column: Column, values: np.ndarray, truths: np.ndarray) -> tuple[dict[str, float], float]:
    """Also its part in the headline, from 0 to 1."""
    if column.kind == "number":
        mae = float(np.abs(values - truths).mean())
        return {"mae": mae}, column.std / (column.std + mae)
    accuracy = float((decided(column, values) == truths).mean())
    if column.kind == "category":
        return {"accuracy": accuracy}, accuracy
    precision = _mean(map(average_precision, values.T, truths.T.astype(bool)))
    return {"accuracy": accuracy, "map": precision}, accuracy if math.isnan(precision) else precision


def _mean(values: Iterable[float]) -> float:
    scored = [value for value in values if not math.isnan(value)]
    return sum(scored) / len(scored) if scored else math.nan


def _keys(columns: Sequence[Column]) -> dict[str, str]:
    """For each column a distinct name that MLflow and the command line take."""
    keys: dict[str, str] = {}
    for column in columns:
        key = re.sub(r"[^\w-]+", "_", column.name)[:80]
        while key in keys.values():
            key += "_"
        keys[column.name] = key
    return keys
