"""A run's `report.html`."""

import itertools
import json

from raytrain.folders.metrics_file import Row, read_rows
from raytrain.folders.run import RunFolder
from raytrain.formats.merged import part_names
from raytrain.recipe.schema import Recipe
from raytrain.tracking import page
from raytrain.tracking.display import duration, number
from raytrain.tracking.profile import Profile

Curves = dict[str, list[tuple[float, float]]]
_MAX_SHARE_POINTS = 25


def write_report(run: RunFolder, recipe: Recipe) -> None:
    rows, curves = read_rows(run.metrics_file), Curves()
    for row in rows:
        for name, value in row.items():
            curves.setdefault(name, []).append((row["step"], value))
    best = run.checkpoints.best()
    step = best.state.step if best else 0
    scores = run.metrics_at(step)
    title = f"The delivered model, of step {step}"
    if not scores:  # the run was stopped between validations
        title, scores = "Last validation", {name: curves[name][-1][1] for name in curves if name.startswith("val/")}
    sections = {title: page.columns([_scores(task, scores) for task in recipe.tasks])}
    for task in recipe.tasks:
        sections[f"Task {task}"] = _curves(task, part_names(recipe.tasks[task].data), curves) + _pictures(
            run, task, step
        )
    mining = {task: curves.get(f"train/{task}/mining_ratio", []) for task in recipe.tasks}
    charts = [page.chart("share of the steps", _shares(rows, list(recipe.tasks))), page.chart("mining ratio", mining)]
    charts += [page.chart(name, {"": curves.get(name, [])}) for name in ("train/lr", "train/gradient_norm")]
    sections |= {"The run": "".join(charts), "Where the time went": _time(recipe, rows, curves)}
    sections["Recipe"] = page.listing(run.recipe_file.read_text())
    run.report_file.write(page.page(recipe.name, sections))


def _scores(task: str, last: Row) -> str:
    rows = [[name.split("/", 2)[2], number(value)] for name, value in last.items() if name.startswith(f"val/{task}/")]
    return page.table([task, ""], rows) if rows else ""


def _curves(task: str, parts: list[str], curves: Curves) -> str:
    losses = [name for name in curves if name.startswith(f"train/{task}/") and name.endswith("loss")]
    charts = [page.chart("training", {name.split("/", 2)[2]: curves[name] for name in losses})]
    for name in [name for name in curves if name.startswith(f"val/{task}/")][:2]:
        smoothed = curves[name.replace("val/", "smoothed/", 1)]
        charts.append(page.chart(name.split("/", 2)[2], {"raw": curves[name], "smoothed": smoothed}))
    if parts and (headline := next((name.split("/", 2)[2] for name in curves if name.startswith(f"val/{task}/")), "")):
        by_part = {part: curves.get(f"val/{task}/{part}/{headline}", []) for part in parts}
        charts.append(page.chart(f"{headline} by dataset", by_part))
    return "".join(charts)


def _pictures(run: RunFolder, task: str, step: int) -> str:
    """Of that step, or else of the last validation."""
    of_peak = json.loads(run.details_file(task, True).read_if_there() or "{}").get("step") == step
    details = json.loads(run.details_file(task, of_peak).read_if_there() or "{}")
    tables = []
    shown = details.get("step") or max(run.previews_by_step(), default=0)
    pictures = {
        "Validation samples": run.preview(task, shown),
        "The worst validation samples": run.worst_file(task, of_peak),
    }
    parts = [
        page.picture(f"{title}, at step {shown}", file.read()) for title, file in pictures.items() if file.is_file()
    ]
    for chart in details.get("charts", ()):
        lines = {name: list(zip(chart["x"], values, strict=True)) for name, values in chart["lines"].items()}
        parts.append(page.chart(chart["title"], lines, chart["x_label"]))
    if details.get("worst"):
        worst = [[name, number(error)] for name, error in details["worst"]]
        tables.append(page.table(["the worst samples", "loss or error"], worst))
    if details.get("confusion"):
        tables.append(page.confusion(details["classes"], details["confusion"]))
    return "".join(parts) + page.columns(tables)


def _shares(rows: list[Row], tasks: list[str]) -> Curves:
    """Over stretches of rows, since a few random steps say little."""
    marks: list[Row] = [{"step": 0}, *rows[:: -max(1, len(rows) // _MAX_SHARE_POINTS)][::-1]]

    def share(task: str, before: Row, after: Row) -> float:
        name = f"train/{task}/updates"
        return (after.get(name, 0) - before.get(name, 0)) / (after["step"] - before["step"])

    return {
        task: [(after["step"], share(task, before, after)) for before, after in itertools.pairwise(marks)]
        for task in tasks
    }


def _time(recipe: Recipe, rows: list[Row], curves: Curves) -> str:
    profile = Profile.of(rows)
    spent = {
        "training": profile.training,
        "waiting for data": profile.waiting,
        "validating and saving": profile.otherwise,
    }
    total = sum(spent.values()) or 1
    shares = [[name, duration(seconds), f"{seconds / total:.0%}"] for name, seconds in spent.items()]
    tables = [page.table(["", "time", "share"], shares)]
    tables += [page.table(*profile.table())] if profile.milliseconds else []
    verdict = profile.verdict(recipe) if profile.milliseconds else "On a GPU, profile=true times a step's phases."
    charts = [page.chart(name, {"": curves.get(name, [])}) for name in ("speed/samples_per_second", "speed/data_wait")]
    return page.columns(tables) + page.paragraph(verdict) + "".join(charts)
