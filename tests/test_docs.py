import re
import runpy
from pathlib import Path

import pytest
import yaml
from helpers import recipe, task, train

from raytrain.recipe.loading import load_recipe
from raytrain.recipe.sweep import load_sweep

DOCS = Path(__file__).parent.parent / "docs"


def block(page, language):
    return re.search(rf"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())[1]


def test_the_page_of_keys_is_up_to_date():
    assert runpy.run_path(str(DOCS / "write_keys.py"))["text"]() == (DOCS / "keys.md").read_text()


def test_the_example_recipe_and_sweep_load():
    assert load_recipe(yaml.safe_load(block("recipes.md", "yaml"))).selection.weights["people"] == {0: 1, 1000: 3}
    assert load_sweep(yaml.safe_load(block("sweeps.md", "yaml"))).sweep.search == "optuna"


def test_the_example_of_extends_loads():
    text = (DOCS / "recipes.md").read_text().partition("## Extending")[2]
    assert list(load_recipe(yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", text)[1])).tasks) == ["road"]


def test_the_example_task_learns_and_is_mined(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "brightness.py").write_text(block("extending.md", "python"))
    tasks = {"a": task("brightness:Brightness", mining={"schedule": "step", "base": 2, "step": 100})}
    first, later = (
        train(tmp_path / str(steps), recipe(tasks, steps=steps, seed=1, optimizer={"lr": 0.01})) for steps in (1, 150)
    )
    assert later.metrics["val/a/loss"] < 0.5 * first.metrics["val/a/loss"]


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
