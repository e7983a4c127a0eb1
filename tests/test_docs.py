import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import recipe, train
from PIL import Image

from raytrain import InputError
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


@pytest.fixture
def counted_dots(tmp_path, monkeypatch):
    """The example's files, with pictures of 1 to 9 dots."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dots").mkdir()
    chance, lines = np.random.default_rng(0), [block("extending.md", "csv").splitlines()[0]]
    for index in range(300):
        cells = chance.permutation(16).reshape(4, 4) < (count := chance.integers(1, 10))
        dot = np.pad(np.full((6, 6), 255, np.uint8), 3)
        Image.fromarray(np.kron(cells, dot)).save(f"dots/{index}.png")
        lines.append(f"{index}.png,{count}")
    (tmp_path / "dots/train.csv").write_text("\n".join(lines))
    (tmp_path / "counting.py").write_text(block("extending.md", "python"))
    return recipe(yaml.safe_load(block("extending.md", "yaml"))["tasks"], steps=150, optimizer={"lr": 0.02})


def test_the_example_task_learns_a_number_from_a_csv_and_is_mined(counted_dots, tmp_path):
    keys = {"tasks.dots.size": 48, "tasks.dots.mining": {"schedule": "step", "base": 2, "step": 100}}
    result = train(tmp_path / "run", counted_dots, keys)
    assert result.metrics["val/dots/mean_error"] < 0.7  # a constant errs by 2.2


def test_a_target_that_is_still_text_is_named_before_training(counted_dots, tmp_path):
    example = (tmp_path / "counting.py").read_text()
    (tmp_path / "as_text.py").write_text(example.replace("def table(", "def unused("))
    with pytest.raises(InputError, match=r"tasks.dots: its losses ask for 'count', but the batch has image.*`table`"):
        train(tmp_path / "run", counted_dots, {"tasks.dots.type": "as_text:Counting"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "page", [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
