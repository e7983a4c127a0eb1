"""Which values a sweep's trials try. Like the rest of the plan, these are functions of the seed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.plan.seeds import key_of, uniform
from raytrain.recipe.sweep import Range

Config = dict[str, Any]
Space = Mapping[str, Range]

_RESAMPLE_CHANCE = 0.25
_MUTATION_FACTOR = 1.25
_CLONED_SHARE = 0.25


def value_in(span: Range, quantile: float) -> Any:
    low, high = span.bounds
    if span.loguniform:
        return _short(low * (high / low) ** quantile, span)
    point = low + (high - low) * quantile
    return _short(point, span) if span.uniform else span.options[int(point)] if span.options else math.floor(point)


def random_config(space: Space, seed: int, trial: int) -> Config:
    config, grid_point = {}, trial
    for key, span in space.items():
        if span.grid:
            grid_point, index = divmod(grid_point, len(span.grid))
            config[key] = span.grid[index]
        else:
            config[key] = value_in(span, float(uniform(key_of(seed, "search", key), trial)))
    return config


def optuna_config(space: Space, seed: int, trial: int, total: int, scored: Sequence[tuple[Config, float]]) -> Config:
    """The choice of Optuna's TPE sampler, given scores to maximise. The study is rebuilt, so there is none to store."""
    config = random_config(space, seed, trial)
    if len(scored) < min(10, max(3, total // 3)):
        return config
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    def distribution(span: Range) -> Any:
        if span.options:
            return CategoricalDistribution(range(len(span.options)))
        if span.randint:
            return IntDistribution(span.randint[0], span.randint[1] - 1)
        return FloatDistribution(*span.bounds, log=bool(span.loguniform))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    free = {key: span for key, span in space.items() if not span.grid}
    distributions = {key: distribution(span) for key, span in free.items()}
    sampler = optuna.samplers.TPESampler(seed=key_of(seed, "optuna", trial) % 2**32, n_startup_trials=0)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for tried, score in scored:
        params = {key: span.options.index(tried[key]) if span.options else tried[key] for key, span in free.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    for key, value in study.ask(distributions).params.items():
        span = free[key]
        config[key] = span.options[value] if span.options else value if span.randint else _short(value, span)
    return config


def clone_pairs(scores: Mapping[int, float | None], seed: int, step: int) -> dict[int, int]:
    """Each trial of the worst quarter, and each without a score, to its donor among the best quarter."""
    ranked = sorted((trial for trial in scores if scores[trial] is not None), key=lambda trial: -(scores[trial] or 0))
    count = min(math.ceil(len(scores) * _CLONED_SHARE), len(scores) // 2)
    donors, unscored = ranked[:count], [trial for trial in scores if scores[trial] is None]
    clones = {*unscored, *[*ranked, *unscored][-count:]} if donors else set()
    return {trial: donors[int(uniform(key_of(seed, "donor", step), trial) * len(donors))] for trial in sorted(clones)}


def mutated(space: Space, config: Config, seed: int, step: int, trial: int) -> Config:
    """Each value is drawn anew, or moved one notch up or down within its range."""
    changed = {}
    for key, span in space.items():
        resample, quantile = uniform(key_of(seed, "mutation", step, trial, key), [0, 1]).tolist()
        notches = [_notch(span, config[key], up) for up in (quantile < 0.5, quantile >= 0.5)]
        moved = next((value for value in notches if value != config[key]), None)
        changed[key] = value_in(span, quantile) if resample < _RESAMPLE_CHANCE or moved is None else moved
    return changed


def as_schedules(history: Sequence[tuple[int, Config]]) -> Config:
    """The recipe keys of a trial that took each of these configurations from its step on."""
    keys = dict(history[0][1])
    for key, first in keys.items() if len(history) > 1 else ():
        points = {0: first}
        for step, config in history[1:]:
            points |= {step - 1: points[max(points)], step: config[key]}
        keys[key] = points
    return keys


def _notch(span: Range, value: Any, up: bool) -> Any:
    low, high = span.bounds
    if span.options:
        return span.options[min(max(span.options.index(value) + (1 if up else -1), 0), len(span.options) - 1)]
    scaled = value * _MUTATION_FACTOR if up else value / _MUTATION_FACTOR
    if span.randint:
        return min(max(math.ceil(scaled) if up else math.floor(scaled), low), high - 1)
    return _short(scaled, span)


def _short(value: float, span: Range) -> float:
    """Few enough digits to read and type, and still within the range."""
    low, high = span.bounds
    digits = 3 + max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(max(float(f"{value:.{digits}g}"), low), high)
