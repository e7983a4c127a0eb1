"""Sweep files and the choice of trials, without Ray."""

import numpy as np
import pytest
from helpers import recipe, task, train

import raytrain
from raytrain import InputError
from raytrain.plan import search
from raytrain.plan.schedules import value_at
from raytrain.recipe import files
from raytrain.recipe.sweep import Range, Sweep, load_sweep
from raytrain.sweeps import checks
from raytrain.sweeps.objective import scorer_of

LR = {"optimizer.lr": {"loguniform": [1e-4, 1e-2]}}
SPACE = {
    "a": Range(uniform=(1, 3)),
    "b": Range(loguniform=(1e-4, 1)),
    "c": Range(randint=(0, 3)),
    "d": Range(choice=[0.5, 1, 2]),
}


def test_random_values_fill_their_ranges():
    a, b, c, d = np.array([list(search.random_config(SPACE, 0, trial).values()) for trial in range(2000)]).T
    assert np.quantile(a, [0, 0.25, 0.5, 1]) == pytest.approx([1, 1.5, 2, 3], abs=0.07)
    assert np.log10(np.quantile(b, [0, 0.25, 0.5, 1])) == pytest.approx([-4, -3, -2, 0], abs=0.15)
    assert (set(c), set(d)) == ({0, 1, 2}, {0.5, 1, 2})
    assert abs(np.corrcoef(a, np.log(b))[0, 1]) < 0.07


def test_grids_are_covered_evenly():
    grids = {"x": {"grid": [1, 2, 3]}, "y": {"grid": [[8, 8], [9, 9]]}}
    assert Sweep(recipe="demo", space=grids, trials=50).trial_count == 6
    sweep = Sweep(recipe="demo", space=grids | LR, trials=7)
    configs = [search.random_config(sweep.space, 0, trial) for trial in range(sweep.trial_count)]
    assert sorted((config["x"], config["y"][0]) for config in configs) == sorted(
        [(x, y) for x in (1, 2, 3) for y in (8, 9)] * 2
    )


def test_optuna_closes_in_where_random_search_does_not():
    def merit(config):
        return -abs(config["a"] - 2.5) - abs(np.log10(config["b"]) + 3) - (config["d"] != 2)

    scored = []
    for trial in range(40):
        config = search.optuna_config(SPACE, 0, trial, 40, scored)
        scored.append((config, merit(config)))
    by_chance = np.mean([merit(search.random_config(SPACE, 0, trial)) for trial in range(200)])
    assert np.mean([score for _, score in scored[25:]]) > by_chance / 2


def test_the_worst_quarter_and_the_failed_clone_the_best_quarter():
    pairs = search.clone_pairs({0: 0.5, 1: 0.9, 2: 0.1, 3: 0.8, 4: 0.2, 5: 0.6, 6: 0.4, 7: 0.3}, 0, 10)
    assert (set(pairs), set(pairs.values()) <= {1, 3}) == ({2, 4}, True)
    assert search.clone_pairs({0: None, 1: None, 2: -3.0, 3: None}, 0, 10) == {0: 2, 1: 2, 3: 2}
    assert search.clone_pairs({0: None, 1: None}, 0, 10) == {}


def test_mutations_move_and_stay_in_range():
    config, moved = search.random_config(SPACE, 0, 0), 0
    for step in range(300):
        before, config = config, search.mutated(SPACE, config, 0, step, 1)
        moved += sum(before[key] != config[key] for key in SPACE)
        assert (1 <= config["a"] <= 3, 1e-4 <= config["b"] <= 1) == (True, True)
        assert (config["c"] in (0, 1, 2), config["d"] in (0.5, 1, 2)) == (True, True)
    assert moved > 0.9 * 4 * 300


def test_a_history_becomes_a_schedule_that_holds_each_value():
    schedule = search.as_schedules([(0, {"k": 1}), (1, {"k": 5}), (4, {"k": 2})])["k"]
    assert [value_at(schedule, step) for step in range(6)] == [1, 5, 5, 5, 2, 2]


def test_overrides_reach_the_sweep_or_its_recipe():
    overrides = [
        "trials=3",
        "steps=7",
        "recipe.seed=4",
        "space.optimizer.lr={grid: [1]}",
        "space.selection.weights.outline=null",
    ]
    loaded = load_sweep("demo", overrides)
    assert (loaded.sweep.trials, loaded.recipe.steps, loaded.recipe.seed) == (3, 7, 4)
    assert list(loaded.sweep.space) == ["selection.weights.lookalike", "optimizer.lr"]


@pytest.mark.parametrize("path", sorted((files.SHIPPED / "tune_configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_sweeps_load_by_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = load_sweep(path.stem)
    checks.refuse_bad_space(loaded.sweep, loaded.recipe)
    assert loaded.sweep.name == path.stem


def test_a_mean_over_tasks_relative_to_each_alone(tmp_path):
    alone = train(tmp_path, recipe({"a": task("classification")}))
    names = {"a": "val/a/accuracy", "b": "val/b/miou"}
    metric = {"mean": {"a": 1, "val/b/miou": 3}, "relative_to": {"a": str(tmp_path), "b": 0.8}}
    scorer = scorer_of(Sweep(recipe="demo", space=LR, metric=metric), dict.fromkeys(names.values(), "max"), names)
    figures = {"val/a/accuracy": 2 * alone.metrics["val/a/accuracy"], "val/b/miou": 0.4}
    assert (scorer(figures), scorer.sign) == (pytest.approx((2 + 3 * 0.5) / 4), 1)
    assert scorer({"val/b/miou": 0.4}) is None


@pytest.mark.parametrize("metric", ["train/a/loss", "val/a/relative_error", "val/a/fpr95"])
def test_a_sweep_lowers_what_is_better_low(metric):
    assert scorer_of(Sweep(recipe="demo", space=LR, metric=metric), {metric: "min"}, {"a": metric}).sign == -1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"space": {"optimizer.rl": {"grid": [1]}}}, "space: optimizer.rl: unknown key"),
        ({"space": {"tasks.shap.weight": {"grid": [1]}}}, "no such task; did you mean 'shape'"),
        ({"space": {"optimizer.lr": {"unifrom": [1, 2]}}}, "did you mean 'uniform'"),
        ({"space": {"optimizer.lr": {"uniform": [2, 1]}}}, "the first bound must be below"),
        ({"space": {"optimizer.type": {"choice": ["sgd", "lion"]}}}, "not 'lion'"),
        ({"space": {"tasks.shape.batch": {"uniform": [4, 16]}}}, "tasks.shape.batch: input should be a valid integer"),
        ({"space": {"tasks.shape.mining.base": {"grid": [1, 2]}}}, "has no effect"),
        ({"space": {"tasks.shape.batch": {"choice": [4, 8]}}, "scheduler": "pbt"}, "cannot change tasks.shape.batch"),
        ({"space": {"tasks.shape.batch": {"choice": [4, 9]}}, "workers": 2}, "cannot share a batch of 9"),
        ({"metric": "val/shape/acuracy"}, "no task logs 'val/shape/acuracy'; did you mean 'val/shape/accuracy'"),
        ({"metric": {"shape": 1, "val/shape/loss": 1}}, "cannot mix"),
        ({"workers": 1024, "overrides": {"tasks.shape.batch": 2048}}, "can never be scheduled"),
        ({"scheduler": "pbt", "search": "optuna"}, "use search: random"),
        ({"metric": "seconds_to_target"}, "needs validation.target"),
        ({"scheduler": "pbt", "overrides": {"validation.target": 0.9}}, "validation.target would end trials"),
        ({"trails": 3}, "did you mean 'trials'"),
    ],
)
def test_mistakes_are_refused_before_any_trial(tmp_path, keys, message):
    with pytest.raises(InputError) as error:
        raytrain.tune({"recipe": recipe(), "space": LR, **keys}, out=tmp_path / "sweep")
    assert message in str(error.value)
    assert not (tmp_path / "sweep/trials").exists()
