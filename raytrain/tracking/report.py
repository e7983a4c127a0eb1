"""A run's `report.html`."""

from raytrain.recipe.schema import Recipe
from raytrain.tracking import page
from raytrain.tracking.display import number
from raytrain.tracking.metrics_file import read_rows
from raytrain.tracking.run_folder import RunFolder


def write_report(run: RunFolder, recipe: Recipe) -> None:
    rows = read_rows(run.metrics_file)
    curves: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, value in row.items():
            curves.setdefault(name, []).append((row["step"], value))
    last = {name: points[-1][1] for name, points in curves.items() if name.startswith("val/")}
    previews = next(reversed(run.previews_by_step().values()), [])
    sections = {"Last validation": page.table(["metric", "value"], [[name, number(last[name])] for name in last])}
    for task in recipe.tasks:
        losses = {
            name.split("/")[2]: curves[name]
            for name in curves
            if name.startswith(f"train/{task}/") and name.endswith("loss")
        }
        charts = [page.chart("training", losses)]
        for name in [name for name in last if name.startswith(f"val/{task}/")][:2]:
            smoothed = curves[name.replace("val/", "smoothed/", 1)]
            charts.append(page.chart(name.split("/", 2)[2], {"raw": curves[name], "smoothed": smoothed}))
        pictures = [page.picture(file.name, file.read()) for file in previews if file.name.rpartition("-")[0] == task]
        sections[f"Task {task}"] = "".join(charts + pictures)
    overall = ("train/lr", "train/gradient_norm", "speed/samples_per_second", "speed/data_wait")
    sections["The run"] = "".join(page.chart(name, {"": curves.get(name, [])}) for name in overall)
    sections["Recipe"] = page.listing(run.recipe_file.read_text())
    run.report_file.write(page.page(recipe.name, sections))
