import time

import pytest
import yaml
from helpers import recipe, task

from raytrain import InputError
from raytrain.recipe import files, yaml_text
from raytrain.recipe.changes import refuse_changes
from raytrain.recipe.loading import load_recipe, load_stages

TEXT = """\
steps: 10
optimizer: {lr: 1e-3}
tasks:
  no:
    type: segmentation
    data: {format: mask_folder, root: pictures, classes: [no, 01, 2]}
"""


def written(path, text=TEXT):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_yaml_means_what_people_mean(tmp_path):
    loaded = load_recipe(written(tmp_path / "street.yaml", "\ufeff" + TEXT.replace("\n", "\r\n")))
    assert (loaded.name, loaded.optimizer.lr, loaded.tasks["no"].data.classes) == ("street", 0.001, ["no", "01", "2"])


def test_a_resolved_recipe_reads_back_the_same_here_and_in_any_yaml_reader(tmp_path):
    loaded = load_recipe(written(tmp_path / "a.yaml"), ["name='1e3'", "tasks.no.weight={0: 1, 5: 1e-5}"])
    assert load_recipe(written(tmp_path / "b.yaml", loaded.as_yaml())) == loaded
    assert load_recipe(yaml.safe_load(loaded.as_yaml())) == loaded


def test_paths_count_from_the_file_or_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = written(tmp_path / "recipes/a.yaml")
    assert load_recipe("recipes/a.yaml").tasks["no"].data.root == str(tmp_path / "recipes/pictures")
    assert load_recipe(path, ["tasks.no.data.root=other"]).tasks["no"].data.root == str(tmp_path / "other")


def test_a_dataset_by_name_keeps_its_own_folder_and_takes_overrides(tmp_path):
    written(tmp_path / "datasets/mine.yaml", "format: image_folder\nroot: ../pictures\n")
    path = written(tmp_path / "tasks/a.yaml", "steps: 1\ntasks: {a: {type: classification, data: mine}}")
    data = load_recipe(path, ["tasks.a.data.val_fraction=0.3"]).tasks["a"].data
    assert (data.root, data.val_fraction) == (str(tmp_path / "pictures"), 0.3)


@pytest.mark.parametrize("path", sorted((files.SHIPPED / "tasks").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_load_by_name_and_look_for_data_here(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = load_recipe(path.stem)
    assert loaded.name == path.stem
    assert all(getattr(spec.data, "root", str(tmp_path)).startswith(str(tmp_path)) for spec in loaded.tasks.values())


def test_overrides():
    shared = task("classification")
    overrides = ["epochs=2", "tasks.a.augment.flip=0", "optimizer.multipliers.encoder.layer1=0.5", "encoder=resnet34"]
    loaded = load_recipe(recipe({"a": shared, "b": shared}), [*overrides, "freeze=encoder.conv1"])
    assert (loaded.steps, loaded.epochs, loaded.encoder.model, loaded.freeze) == (
        None,
        2,
        "resnet34",
        ["encoder.conv1"],
    )
    assert loaded.optimizer.multipliers == {"encoder.layer1": 0.5}
    assert (loaded.tasks["a"].augment.flip, loaded.tasks["a"].augment.shift) == (0, (0.08, 0.08))
    assert loaded.tasks["b"].augment.flip == 0.5
    assert load_recipe(recipe(), ["tasks.shape.augment=false"]).tasks["shape"].augment.shift == (0, 0)


def test_only_named_weights_are_downloaded():
    assert not load_recipe(recipe(encoder={})).encoder.pretrained
    assert load_recipe(recipe(encoder="resnet18.a1_in1k")).encoder.pretrained


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "optimiser: unknown key; did you mean 'optimizer'?"),
        ("every.validat=1", "every.validat: unknown key; did you mean 'validate'?"),
        ("tasks.shape.bach=1", "tasks.shape.bach: unknown key; did you mean 'batch'?"),
        ("tasks.shape.augment.flop=1", "tasks.shape.augment.flop: unknown key; did you mean 'flip'?"),
        ("tasks.shape.data.sample=1", "tasks.shape.data.sample: unknown key; did you mean 'samples'?"),
        ("tasks.shape.type=segmentaton", "did you mean 'segmentation'?"),
        ("tasks.shape.type=nowhere:Task", "cannot load 'nowhere:Task'"),
        ("tasks.shape.type=os:system", "is not a subclass"),
        ("tasks.shape.data.format=market", "did you mean 'market1501'?"),
        ("tasks.shape.data=market", "did you mean 'market1501'?"),
        ("tasks.shape.batch=0", "tasks.shape.batch: input should be greater than or equal to 1, not 0"),
        ("tasks.shape.batch=true", "tasks.shape.batch: expected a number"),
        ("tasks.shape.micro_batch=3", "micro_batch 3 does not divide batch 8"),
        ("optimizer.lr=fast", "optimizer.lr: expected a number or a schedule"),
        ("optimizer.lr=.nan", "optimizer.lr: expected steps and values of 0 or more"),
        (
            "selection={policy: random, weights: {shap: 1}}",
            "selection.weights.shap: no such task; did you mean 'shape'",
        ),
        ("selection={policy: cycle, weights: {shape: 0.5}}", "whole numbers"),
        ("selection.weights.shape=2", "weights need policy"),
        ("steps", "write key=value"),
    ],
)
def test_mistakes_name_the_key_and_the_remedy(override, message):
    with pytest.raises(InputError) as error:
        load_recipe(recipe(), [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "steps: 3\n", "line 7: the key 'steps' is repeated"),
        ("tasks:\n\ta: 1\n", "line 2: .* not tabs"),
        ("", "key: value"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: the tag .* is not read"),
        ("a: " + "[" * 100_000, "nested more than"),
        ("a: &a [*a]", "aliases expand"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases expand"),
        ("#" * (yaml_text.MAX_CHARACTERS + 1), "longer than"),
    ],
    ids=range(9),
)
def test_bad_files_are_refused_quickly(tmp_path, text, message):
    started = time.monotonic()
    with pytest.raises(InputError, match=rf"a\.yaml.*{message}"):
        load_recipe(written(tmp_path / "a.yaml", text))
    assert time.monotonic() - started < 20


def test_a_run_may_grow_and_change_cadence_but_nothing_else():
    stored = load_recipe(recipe())
    refuse_changes(stored, load_recipe(recipe(), ["steps=9", "every.log=1", "cluster.workers=2"]), "out")
    with pytest.raises(InputError, match=r"tasks\.shape\.batch was 8 and is now 4"):
        refuse_changes(stored, load_recipe(recipe(), ["tasks.shape.batch=4"]), "out")
    with pytest.raises(InputError, match="steps was 6 and may only rise"):
        refuse_changes(stored, load_recipe(recipe(), ["steps=5"]), "out")


@pytest.mark.parametrize("name", ["1.10", "1e3", "1_000", "+1", "1.", ".5", "-0", "2.0", "12345678901234567890.5"])
def test_a_name_that_looks_like_a_number_stays_as_it_is_written(tmp_path, name):
    def classes(text, *overrides):
        path = written(tmp_path / "a.yaml", TEXT.replace("[no, 01, 2]", text))
        loaded = load_recipe(path, overrides)
        assert load_recipe(yaml.safe_load(loaded.as_yaml())) == loaded
        return loaded.tasks["no"].data.classes

    assert classes(f"[{name}, b]") == classes("2", f"tasks.no.data.classes=[{name}, b]") == [name, "b"]
    assert classes(f"{{{name}: 3, b: 4}}") == {name: 3, "b": 4}
    assert load_recipe(recipe(), [f"name={name}", f"tasks.shape.positive={name}"]).tasks["shape"].positive == [name]
    staged = written(tmp_path / "b.yaml", f"{TEXT}stages: [{{name: a, tracking.experiment: {name}}}]")
    assert load_stages(staged)["a"].tracking.experiment == name


def test_names_of_one_value_stay_apart_and_numbers_stay_numbers(tmp_path):
    path = written(tmp_path / "a.yaml", TEXT.replace("[no, 01, 2]", "{1.1: 1, 1.10: 2}"))
    loaded = load_recipe(path, ["steps=1_000", "optimizer.lr={0: 1.10, 1e3: 0}", "encoder.options={a: [1e-1, 2]}"])
    assert loaded.tasks["no"].data.classes == {"1.1": 1, "1.10": 2}
    assert repr([loaded.steps, loaded.optimizer.lr]) == "[1000, {0: 1.1, 1000: 0.0}]"
    assert [type(number) for number in (loaded.steps, *loaded.encoder.options["a"])] == [int, float, int]
    with pytest.raises(InputError, match="true, false and null need quotes"):
        load_recipe(recipe(), ["tasks.shape.positive=[true]"])


def test_a_folder_or_a_task_may_be_named_by_a_number(tmp_path):
    path = written(tmp_path / "a.yaml", TEXT.replace("pictures", "2024").replace("  no:", "  1:"))
    changed = load_recipe(path, ["tasks.1.batch=4"])
    extended = load_recipe(written(tmp_path / "b.yaml", "extends: a.yaml\ntasks: {1: {batch: 4}}"))
    assert changed.tasks == extended.tasks
    assert (changed.tasks["1"].batch, changed.tasks["1"].data.root) == (4, str(tmp_path / "2024"))


def test_null_in_an_override_takes_a_named_entry_away():
    keys = recipe(
        {name: task("classification") for name in "abc"},
        selection={"policy": "random", "weights": {"a": 2, "b": 3}},
        optimizer={"multipliers": {"encoder.layer1": 0.1}},
        stages=[{"name": "one", "tasks.a": None, "tasks.c": None}, {"name": "two"}, {"name": "three"}],
    )
    overrides = ["tasks.a=null", "optimizer.multipliers.encoder.layer1=null", "every.checkpoint_seconds=null"]
    loaded = load_recipe(keys, overrides)
    assert (list(loaded.tasks), loaded.selection.weights) == (["b", "c"], {"b": 3, "c": 1})
    assert (loaded.optimizer.multipliers, loaded.every.checkpoint_seconds) == ({}, None)
    stages = load_stages(keys, ["tasks.a=null", "stages.three=null"])
    assert {name: list(stage.tasks) for name, stage in stages.items()} == {"one": ["b"], "two": ["b", "c"]}
    with pytest.raises(InputError, match=r"tasks\.shap=null: there is no such entry .* did you mean 'shape'"):
        load_recipe(recipe(), ["tasks.shap=null"])
