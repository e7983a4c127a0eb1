"""A run's `report.html`."""

import itertools
import json

from raytrain.recipe.schema import Recipe
from raytrain.tracking import page
from raytrain.tracking.display import duration, number
from raytrain.tracking.metrics_file import Row, read_rows
from raytrain.tracking.profile import Profile
from raytrain.tracking.run_folder import RunFolder

Curves = dict[str, list[tuple[float, float]]]
_MOST_SHARE_POINTS = 25


def write_report(run: RunFolder, recipe: Recipe) -> None:
    rows, curves = read_rows(run.metrics_file), Curves()
    for row in rows:
        for name, value in row.items():
            curves.setdefault(name, []).append((row["step"], value))
    last = {name: points[-1][1] for name, points in curves.items() if name.startswith("val/")}
    sections = {"Last validation": page.columns([_scores(task, last) for task in recipe.tasks])}
    for task in recipe.tasks:
        sections[f"Task {task}"] = _curves(task, curves) + _pictures(run, task)
    mining = {task: curves.get(f"train/{task}/mining_ratio", []) for task in recipe.tasks}
    charts = [page.chart("share of the steps", _shares(rows, list(recipe.tasks))), page.chart("mining ratio", mining)]
    charts += [page.chart(name, {"": curves.get(name, [])}) for name in ("train/lr", "train/gradient_norm")]
    sections |= {"The run": "".join(charts), "Where the time went": _time(rows, curves)}
    sections["Recipe"] = page.listing(run.recipe_file.read_text())
    run.report_file.write(page.page(recipe.name, sections))


def _scores(task: str, last: Row) -> str:
    own = [[name.split("/", 2)[2], number(value)] for name, value in last.items() if name.startswith(f"val/{task}/")]
    return page.table([task, ""], own) if own else ""


def _curves(task: str, curves: Curves) -> str:
    own = [name for name in curves if name.startswith(f"train/{task}/") and name.endswith("loss")]
    charts = [page.chart("training", {name.split("/", 2)[2]: curves[name] for name in own})]
    for name in [name for name in curves if name.startswith(f"val/{task}/")][:2]:
        smoothed = curves[name.replace("val/", "smoothed/", 1)]
        charts.append(page.chart(name.split("/", 2)[2], {"raw": curves[name], "smoothed": smoothed}))
    return "".join(charts)


def _pictures(run: RunFolder, task: str) -> str:
    previews = [
        file for file in next(reversed(run.previews_by_step().values()), []) if file.name.rpartition("-")[0] == task
    ]
    parts = [page.picture("Validation samples", file.read()) for file in previews]
    if worst := run.worst_file(task).read_if_there():
        parts.append(page.picture("The worst validation samples", worst))
    details, tables = json.loads(run.details_file(task).read_if_there() or "{}"), []
    if details.get("worst"):
        tables.append(
            page.table(
                ["the worst samples", "loss or error"], [[name, number(each)] for name, each in details["worst"]]
            )
        )
    if details.get("confusion"):
        tables.append(page.confusion(details["classes"], details["confusion"]))
    return "".join(parts) + page.columns(tables)


def _shares(rows: list[Row], tasks: list[str]) -> Curves:
    """Over stretches of rows, since a few random steps say little."""
    marks: list[Row] = [{"step": 0}, *rows[:: -max(1, len(rows) // _MOST_SHARE_POINTS)][::-1]]

    def share(task: str, before: Row, after: Row) -> float:
        name = f"train/{task}/updates"
        return (after.get(name, 0) - before.get(name, 0)) / (after["step"] - before["step"])

    return {
        task: [(after["step"], share(task, before, after)) for before, after in itertools.pairwise(marks)]
        for task in tasks
    }


def _time(rows: list[Row], curves: Curves) -> str:
    profile = Profile.of(rows)
    spent = {
        "training": profile.training,
        "waiting for data": profile.waiting,
        "validating and saving": profile.otherwise,
    }
    whole = sum(spent.values()) or 1
    tables = [
        page.table(
            ["", "time", "share"], [[name, duration(each), f"{each / whole:.0%}"] for name, each in spent.items()]
        )
    ]
    tables += [page.table(*profile.table())] if profile.milliseconds else []
    verdict = profile.verdict() if profile.milliseconds else "On a GPU, profile=true divides a step into its phases."
    charts = [page.chart(name, {"": curves.get(name, [])}) for name in ("speed/samples_per_second", "speed/data_wait")]
    return page.columns(tables) + page.paragraph(verdict) + "".join(charts)
