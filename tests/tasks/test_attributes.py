"""Kinds of columns, the loss against a plain loop, metrics against scikit-learn, and what a trained model gives."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import batches, job_of, recipe, save_image, task, train, trainer_of, weights
from sklearn import metrics
from torch.nn import functional

import raytrain
from raytrain import InputError
from raytrain.data.samples import Dataset, array_of
from raytrain.encoders.base import Features, Maps
from raytrain.formats.table import Table
from raytrain.models.multitask import MultiTaskModel
from raytrain.models.warm_start import warm_start
from raytrain.recipe.schema import WarmStart
from raytrain.storage import StoragePath
from raytrain.tasks.attributes.spec import AttributesSpec
from raytrain.tasks.attributes.task import Attributes
from raytrain.tasks.reporting import Collected

CHANNELS = 6


def learned(columns, /, **keys):
    """The task, and all rows as a batch."""
    count = len(next(iter(columns.values())))
    cells = {f"attribute:{name}": pa.array(texts, pa.large_string()) for name, texts in columns.items()}
    places = [f"train.csv, line {row + 2}" for row in range(count)]
    dataset = Dataset(StoragePath("/"), pa.table({"image": list(map(str, range(count))), **cells, "place": places}))
    attributes = Attributes(AttributesSpec(type="attributes", data={"format": "shapes"}, **keys))
    attributes.learn(dataset)
    table = attributes.table(dataset, dataset.train, True)
    batch = {name: torch.tensor(array_of(table, name)) for name in table.column_names[1:-1]}
    return attributes, batch | {"known_cells": torch.tensor(table["known_cells"].to_numpy())}


def head_of(attributes):
    torch.manual_seed(0)
    return attributes.head(Features([CHANNELS], [32]))


def truths_of(attributes, batch):
    rows = range(len(batch["known_cells"]))
    return [attributes.layout.truths({name: values[row] for name, values in batch.items()}) for row in rows]


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1.0", "0", "Yes", "FALSE", "n"], [True, False, True, False, False]),
        (["-1", "1"], [False, True]),
        (["-1", "0", "1"], [-1.0, 0.0, 1.0]),
        (["0,25", "-1,500", "2", "1e3"], [0.25, -1.5, 2.0, 1000.0]),
        (["5", "5"], [5.0, 5.0]),
        (["f", "m", "n", "n", "n"], ["f", "m", "n", "n", "n"]),
        (["a|b", "b; c", "none", "[]", "['c', 'a']", '["a,b"]'], [["a", "b"], ["b", "c"], [], [], ["a", "c"], ["a,b"]]),
        (["rain, fog", "fog"], [["fog", "rain"], ["fog"]]),
    ],
)
def test_kinds_are_inferred(texts, values):
    found = [row["a"] for row in truths_of(*learned({"a": texts}))]
    assert list(map(type, found)) == list(map(type, values))
    assert found == (pytest.approx(values, abs=1e-4) if isinstance(values[0], float) else values)


@pytest.mark.parametrize(
    ("texts", "error"),
    [
        (["1.5", "2.5", "3.o"], "line 4, column 'a': '3.o' is not a plain number"),
        (["1,5", "2,5", "3,5", "x"], "line 5, column 'a': 'x' is not a plain number"),
        (["yes", "no", "yse"], "line 4, column 'a': 'yse' is neither yes nor no"),
        (["0", "1"] * 10 + ["11"], "line 22, column 'a': '11' is neither yes nor no"),
        (["12%", "15%"], "line 2, column 'a': '12%' is not a plain number"),
        (["1,234", "12"], "line 2, .* decimal comma or one for thousands"),
        (["1.5", "2,5"], "line 3, .* a comma, and other cells a point"),
        (["1", "2e99"], "line 3, .* beyond the limit"),
        ([str(row) for row in range(30)], "looks like an id"),
        ([f"note {row}" for row in range(30)], "30 values in 30 cells"),
        (["Paris, France", "Rome, Italy"], "one value or several"),
        (["red", "blue", "Red"], "line 4, .* another spelling of 'red'"),
        (["red", "blue", "red."], "line 4, .* another spelling of 'red'"),
        (["1.5", "2.5", "3|5"], "line 4, .* is not a plain number"),
        (["red", "blue", "green;"], "line 4, .* one value or several"),
        (["x", None, "x"], "only value"),
    ],
)
def test_an_ambiguous_column_is_refused(texts, error):
    with pytest.raises(InputError, match=error):
        learned({"a": texts})


def test_kinds_can_be_given():
    columns = {"floor": ["10", "2.0"], "notes": ["x", "x"], "sky": ["haze cloud", "haze"], "empty": [None, None]}
    attributes, _ = learned(columns, columns={"Floor": "category", "notes": "ignore"}, tag_separator=" ")
    assert attributes.classes == ["sky=cloud", "sky=haze", "floor=2", "floor=10"]
    with pytest.raises(InputError, match="columns: the data has no column 'shap'; did you mean 'shape'"):
        job_of(recipe({"a": task("attributes", columns={"shap": "ignore"})}))
    with pytest.raises(InputError, match="mirror_negates is for numbers, not large"):
        job_of(recipe({"a": task("attributes", mirror_negates="large")}))


def mixed_columns(count=60):
    """Of every kind, with a third of the cells unknown. The last row has none."""
    rng = np.random.default_rng(0)
    choices = {
        "mass": ["1000", "1500.5", "4000"],
        "colour": ["blue", "green", "red"],
        "hat": ["0", "0", "1"],
        "side": ["back", "front"],
        "sky": ["[]", "fog", "rain", "fog|rain"],
    }
    return {
        name: [str(rng.choice(texts)) if rng.random() > 1 / 3 else None for _ in range(count)] + [None]
        for name, texts in choices.items()
    }


def scored(**keys):
    """The task, its batch, a random head and features, and the rows that have a known cell."""
    attributes, batch = learned(columns := mixed_columns(), **keys)
    rows = [row for row in zip(*columns.values(), strict=True) if any(row)]
    head = head_of(attributes).eval()
    head.linear.weight.data.normal_()
    maps = Maps.of_pooled(torch.randn(20, CHANNELS)[torch.arange(len(rows)) % 20])  # with ties
    return attributes, batch, head, maps, [dict(zip(columns, row, strict=True)) for row in rows]


def test_the_loss_is_that_of_a_plain_loop_over_known_cells():
    attributes, batch, head, maps, rows = scored(balance=0)
    masses = np.array([float(row["mass"]) for row in rows if row["mass"]])
    expected = []
    for row, raw in zip(rows, head(maps)["raw"], strict=True):
        output, cells = dict(zip(attributes.classes, raw, strict=True)), []
        for name, text in row.items():
            logits = {key.partition("=")[2]: value for key, value in output.items() if key.partition("=")[0] == name}
            if text and name == "mass":
                target = torch.tensor((float(text) - masses.mean()) / masses.std()).float()
                cells.append(functional.smooth_l1_loss(output[name], target, beta=0.5))
            elif text and name in ("colour", "side"):
                cells.append(torch.stack(list(logits.values())).logsumexp(0) - logits[text])
            elif text:
                signed = [logit if (tag or "1") in text else -logit for tag, logit in logits.items()]
                cells.append(-functional.logsigmoid(torch.stack(signed)).mean())
        expected.append((sum(cells).item(), len(cells)))
    losses = attributes.losses(attributes.outputs(head, maps, batch), batch)["loss"]
    np.testing.assert_allclose(torch.stack([losses, attributes.counts(batch)["loss"]], 1).detach(), expected, 1e-5)


@torch.no_grad()
def test_metrics_are_those_of_scikit_learn():
    attributes, batch, head, maps, rows = scored()
    found = attributes.metrics(attributes.tally(attributes.outputs(head, maps, batch), batch))
    values = torch.cat(list(attributes.served(head, maps).values()), 1).numpy()

    def known(name):
        outputs = [index for index, key in enumerate(attributes.classes) if key.partition("=")[0] == name]
        return [row[name] for row in rows if row[name]], values[[bool(row[name]) for row in rows]][:, outputs]

    texts, guesses = known("mass")
    expected = {"mae/mass": metrics.mean_absolute_error(masses := list(map(float, texts)), guesses)}
    for name, tags in (("hat", ["1"]), ("sky", ["fog", "rain"])):
        texts, chances = known(name)
        truths = np.array([[tag in text for tag in tags] for text in texts])
        expected[f"map/{name}"] = metrics.average_precision_score(truths, chances)
        expected[f"accuracy/{name}"] = 1 - metrics.hamming_loss(truths, chances > 0.5)
    for name in ("colour", "side"):
        texts, chances = known(name)
        expected[f"accuracy/{name}"] = metrics.accuracy_score(texts, np.unique(texts)[chances.argmax(1)])
    for metric in ("accuracy", "map", "mae"):
        expected[metric] = np.mean([value for name, value in expected.items() if name.startswith(f"{metric}/")])
    parts = [expected[name] for name in ("map/hat", "map/sky", "accuracy/colour", "accuracy/side")]
    expected["score"] = np.mean([*parts, 1 / (1 + expected["mae"] / np.std(masses))])
    assert found.keys() == {*attributes.metric_names} == {*expected, "loss"}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert {name for name, way in attributes.directions.items() if way == "min"} == {"mae", "mae/mass", "loss"}


@torch.no_grad()
def test_a_flag_that_is_never_true_still_has_a_headline_and_odd_names_are_safe():
    attributes, batch = learned({"a/b": ["0", "0"], "a..b": ["0", "0"]})
    outputs = attributes.outputs(head_of(attributes).eval(), Maps.of_pooled(torch.randn(2, CHANNELS)), batch)
    found = attributes.metrics(attributes.tally(outputs, batch))
    assert found["score"] == found["accuracy/a_b"] == found["accuracy/a_b_"] == 1
    assert math.isnan(found["map"])


@pytest.mark.parametrize("balance", [0.5, 1])
def test_rare_values_weigh_more_and_their_probabilities_stay_calibrated(balance):
    attributes, batch = learned({"hat": ["1"] + ["0"] * 49, "age": ["old"] * 5 + ["young"] * 45}, balance=balance)
    assert batch["flags_weights"][0] / batch["flags_weights"][1] == pytest.approx(49**balance)
    assert batch["flags_weights"].mean() == pytest.approx(1) == batch["categories_weights"].mean()
    head, maps = head_of(attributes), Maps.of_pooled(torch.zeros(50, CHANNELS))
    optimizer = torch.optim.SGD([head.linear.bias], lr=2)
    for _ in range(100):
        optimizer.zero_grad()
        attributes.losses(head(maps), batch)["loss"].mean().backward()
        optimizer.step()
    assert attributes.served(head, maps)["probabilities"][0].tolist() == pytest.approx([0.02, 0.1, 0.9], abs=1e-3)


def test_a_flip_negates_only_the_numbers_that_say_so():
    attributes, batch = learned({"left turn": ["3.5", "1.5"], "speed": ["3.5", "1.5"]}, mirror_negates="Left turn")
    flipped = truths_of(attributes, attributes.augmented(batch | {"mirrored": torch.tensor([True, False])}))
    assert flipped == [
        pytest.approx({"left turn": -3.5, "speed": 3.5}),
        pytest.approx({"left turn": 1.5, "speed": 1.5}),
    ]
    assert attributes.input.spec.augment.flip == 0.5
    for sided in ({"left_lamp": ["0", "1"]}, {"turn": ["left", "straight"]}):
        assert learned(sided)[0].input.spec.augment.flip == 0


def test_the_offset_of_a_shape_follows_its_flipped_picture():
    with trainer_of(recipe({"a": task("attributes", batch=30)})) as trainer:
        batch, table = next(batches(trainer, "a")), trainer.job.data["a"].train.table
    unflipped = torch.tensor(array_of(table, "numbers"))[batch["row"]]
    assert 0 < batch["mirrored"].sum() < 30
    assert torch.equal(batch["numbers"], torch.where(batch["mirrored"][:, None], -unflipped, unflipped))


def table_task(root, colours=("=cmd", "<b>")):
    lines = ["image,height,hat,colour,sky"]
    for index in range(8):
        save_image(root / f"{index}.png", index)
        colour, sky = colours[index % len(colours)], "fog|rain" if index % 2 else "[]"
        lines.append(f"{index}.png,{5000.5 + index},{index % 2},{colour},{sky}")
    (root / "train.csv").write_text("\n".join(lines))
    return task("attributes", data={"format": "table", "root": str(root), "val_fraction": 0.3}, mirror_negates=[])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("attributes")
    return root, train(root / "run", recipe({"a": table_task(root)}, steps=2))


def test_check_shows_the_kinds_and_counts(run, capsys):
    found = raytrain.check(recipe({"a": table_task(run[0])})).tasks["a"]
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("hat: flag", "height: number", "sky: tags (fog, rain)", "colour: category"))
    totals = {name: found.counts["train"][name] + found.counts["val"][name] for name in found.classes}
    assert totals == {"hat": 4, "sky=fog": 4, "sky=rain": 4, "colour=<b>": 4, "colour==cmd": 4, "height": 8}


def test_predictions_are_in_their_own_units_and_can_be_read_back(run, tmp_path):
    root, result = run
    predicted = raytrain.predict(result.folder, [root / "0.png"], out=tmp_path, overlays=True, quiet=True)
    (row,) = pq.read_table(predicted.table)["a/attributes"].to_pylist()
    assert 4990 < row["height"] < 5020
    assert raytrain.load(result.folder)(root / "0.png")["a"]["attributes"] == row
    written = Table(format="table", root=tmp_path / "a/attributes.csv").read().train
    assert written["attribute:colour"].to_pylist() == [row["colour"]]
    assert float(written["attribute:height"][0].as_py()) == pytest.approx(row["height"])
    assert "<b>" not in (root / "run/report.html").read_text()


def test_a_spreadsheet_runs_no_predicted_text(tmp_path):
    attributes, _ = learned({"@a": ["=cmd", "b"], "c": ["-1.5", "2"]})
    rows = pa.record_batch({"input": ["1.png"], "attributes": [{"@a": "=cmd", "c": -1.5}]})
    attributes.Reporter(attributes).collect(Collected(1, 0, iter([rows])), StoragePath.parse(tmp_path), ())
    assert (tmp_path / "attributes.csv").read_text() == "image,'@a,c\n1.png,'=cmd,-1.5\n"


def test_a_warm_start_finds_outputs_by_name(run, tmp_path):
    job = job_of(recipe({"a": table_task(tmp_path, colours=("0a", "=cmd", "z"))}))
    model = MultiTaskModel(job.recipe, job.tasks)
    report = warm_start(model, WarmStart(source=run[1].folder))
    assert report.classes == {"heads.a": (5, 7)}
    stored = weights(run[1])["heads.a.linear.weight"]
    assert torch.equal(model.head("a").linear.weight[[0, 1, 2, 4, 6]], stored[[0, 1, 2, 4, 5]])
