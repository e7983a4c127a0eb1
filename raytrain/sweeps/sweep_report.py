"""What a user sees of a sweep: the table of trials, live and at the end, and `report.html`."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from rich.table import Table

from raytrain.folders.sweep import ENDED, SweepFolder, Trial
from raytrain.recipe.sweep import Range, Sweep
from raytrain.sweeps.objective import Scorer
from raytrain.tracking import page
from raytrain.tracking.display import Display, number, table

_LIVE_ROWS = 20


def trial_table(trials: Sequence[Trial], sweep: Sweep, best: Trial | None = None) -> Table:
    return table(_columns(sweep), [_cells(trial, best) for trial in trials])


@contextlib.contextmanager
def live_table(display: Display, trials: Sequence[Trial], sweep: Sweep) -> Iterator[None]:
    """A table on a terminal, and elsewhere a line for each change."""
    last_seen = {trial.id: (trial.status, trial.steps) for trial in trials}

    def draw() -> Table:
        for trial in list(trials):
            if last_seen.get(trial.id) != (trial.status, trial.steps):
                last_seen[trial.id] = trial.status, trial.steps
                if trial.status == "failed":
                    display.say(f"trial {trial.id} failed: {trial.error}")
                elif trial.steps and not display.console.is_terminal:
                    display.say("  ".join(map("{} {}".format, _columns(sweep), _cells(trial, None))))
        recent = sorted(trials, key=lambda trial: trial.status not in ENDED)[-_LIVE_ROWS:]
        return trial_table(sorted(recent, key=lambda trial: trial.id), sweep)

    with display.live(draw):
        yield


def write_report(
    folder: SweepFolder,
    trials: Sequence[Trial],
    best: Trial | None,
    sweep: Sweep,
    scorer: Scorer,
    headlines: Sequence[str],
) -> None:
    scored = [trial for trial in trials if trial.score is not None]
    groups = {
        "finished": [trial for trial in scored if trial.status == "finished" and trial is not best],
        "best": [best] if best else [],
        "ended early": [trial for trial in scored if trial.status != "finished" and trial is not best],
    }
    by_key = []
    for key, span in sweep.space.items():
        points = {
            name: [(_axis_position(span, trial.config[key]), trial.score or 0) for trial in group]
            for name, group in groups.items()
        }
        by_key.append(page.chart("score", points, _axis_name(key, span), joined=False))
    trade_offs = []
    for x, y in itertools.combinations(headlines, 2):
        points = {
            name: [(trial.metrics[x], trial.metrics[y]) for trial in group if {x, y} <= trial.metrics.keys()]
            for name, group in groups.items()
        }
        trade_offs.append(page.chart(y, points, x, joined=False))
    sections = {
        f"Trials, by {scorer.description}": page.table(_columns(sweep), [_cells(trial, best) for trial in trials]),
        "Score against each key": "".join(by_key),
        "The trade-off between tasks": "".join(trade_offs),
        "The learned schedule": _schedules(best) if best and sweep.scheduler == "pbt" else "",
        "The best trial's score": page.chart("score", {"": best.scores}) if best else "",
        "Failures": "".join(page.listing(f"trial {trial.id}: {trial.error}") for trial in trials if trial.error),
    }
    folder.report_file.write(page.page(sweep.name, sections))


def _columns(sweep: Sweep) -> list[str]:
    return ["trial", "status", "steps", "score", *sweep.space]


def _cells(trial: Trial, best: Trial | None) -> list[object]:
    status = f"{trial.status} (best)" if trial is best else trial.status
    return [trial.id, status, trial.steps, number(trial.score), *trial.config.values()]


def _is_numeric(span: Range) -> bool:
    return all(type(option) in (int, float) for option in span.options or ())


def _axis_position(span: Range, value: float) -> float:
    return math.log10(value) if span.loguniform else value if _is_numeric(span) else (span.options or []).index(value)


def _axis_name(key: str, span: Range) -> str:
    if not _is_numeric(span):
        return f"{key}: " + ", ".join(f"{index} = {option}" for index, option in enumerate(span.options or ()))
    return f"log10 of {key}" if span.loguniform else key


def _schedules(trial: Trial) -> str:
    spans = list(zip(trial.history, [*(step for step, _ in trial.history[1:]), trial.steps], strict=True))
    return "".join(
        page.chart(key, {"": [(step, config[key]) for (start, config), end in spans for step in (start, end)]})
        for key in trial.config
    )
