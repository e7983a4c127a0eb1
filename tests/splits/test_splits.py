"""No task is scored on a sample that any task trains on, and a model is always scored on the same ones."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import image_folder, recipe, save_image, task, train
from PIL import Image

import raytrain
from raytrain import InputError
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.task_spec import DataSpec
from raytrain.splits.datasets import prepare_data
from raytrain.tasks.splitters import hold_out


def sides(tasks, say=print):
    """Per task, the names of the files that it trains on and of those that it is scored on."""
    data = prepare_data(load_recipe(recipe(tasks)), say)
    return {
        name: [
            {path.rpartition("/")[2] for path in split.table["image"].to_pylist()}
            for split in (task_data.train, task_data.val)
        ]
        for name, task_data in data.items()
    }


def masks_for(pets, root, place=shutil.copy):
    (root / "images").mkdir(parents=True)
    (root / "masks").mkdir()
    for file in pets.rglob("*.png"):
        place(file, root / "images" / file.name)
        Image.fromarray(np.eye(24, 32, dtype=np.uint8)).save(root / "masks" / file.name)
    return {"format": "mask_folder", "root": str(root)}


@pytest.mark.parametrize("seed", range(3))
def test_new_samples_move_no_other(seed):
    names = np.random.default_rng(seed).permutation([f"{number % 7}/{number}.jpg" for number in range(2000)])
    spec, held = DataSpec(format="any", split_seed=seed), []
    for table in (pa.table({"image": names[:count]}) for count in (1500, 2000)):
        strata = np.array([int(name[0]) for name in table["image"].to_pylist()])
        held.append(set(hold_out(table, spec, strata)[1]["image"].to_pylist()))
    assert held[0] == held[1] & set(names[:1500])
    assert 160 < len(held[1]) < 240


def test_little_data_still_has_both_sides_and_every_class_trains():
    table, strata = pa.table({"image": list("abcd")}), np.array([0, 0, 1, 2])
    for seed in range(20):
        for share in (0.01, 0.99):
            _, val = hold_out(table, DataSpec(format="any", split_seed=seed, val_fraction=share), strata)
            assert val["image"].to_pylist() in (["a"], ["b"])


def test_identities_stay_on_their_side_when_others_are_added(tmp_path):
    keys = {"a": task("embedding", data=image_folder(tmp_path, [str(number) for number in range(40)], each=2))}
    _, before = sides(keys)["a"]
    image_folder(tmp_path, [str(number) for number in range(60)], each=2)
    assert before == {name for name in sides(keys)["a"][1] if int(name[:-4]) < 80}


@pytest.mark.parametrize("place", [shutil.copy, lambda file, link: link.symlink_to(file)], ids=["copies", "links"])
def test_tasks_on_the_same_images_hold_out_the_same_ones(tmp_path, place):
    pets = image_folder(tmp_path / "pets", [str(number) for number in range(12)], each=5)
    tasks = {
        "kind": task("classification", data=pets),
        "outline": task("segmentation", data=masks_for(tmp_path / "pets", tmp_path / "outlines", place)),
    }
    found = sides(tasks)
    assert found["kind"] == found["outline"]
    assert len(found["kind"][0] | found["kind"][1]) == 60
    # Whole identities lead. Their classes could not be scored, so the classifier stays out of this.
    found = sides({"outline": tasks["outline"], "who": task("embedding", data=pets)})
    assert found["who"] == found["outline"]


def test_a_task_without_a_split_follows_one_that_has_it(tmp_path):
    image_folder(tmp_path / "pets/train", each=20)
    for number in range(100, 106):
        save_image(tmp_path / f"pets/val/{('cat', 'dog')[number % 2]}/{number}.png", number)
    outline = task("segmentation", data=masks_for(tmp_path / "pets", tmp_path / "outlines"))
    kind = task("classification", data={"format": "image_folder", "root": str(tmp_path / "pets")})
    found = sides({"outline": outline, "kind": kind})
    assert found["outline"] == found["kind"]

    for file in tmp_path.glob("outlines/*/10?.png"):
        file.unlink()
    found = sides({"outline": outline, "kind": kind})
    assert found["outline"][1]
    assert not found["outline"][1] & found["kind"][0]


def test_files_in_both_of_the_users_splits_are_not_scored(tmp_path, capsys):
    image_folder(tmp_path / "pets/train")
    for split in ("val", "test"):
        for number in range(100, 104):
            save_image(tmp_path / f"pets/{split}/{('cat', 'dog')[number % 2]}/{number}.png", number)
        shutil.copy(tmp_path / "pets/train/cat/0.png", tmp_path / f"pets/{split}/cat/renamed.png")
    keys = recipe({"a": task("classification", data={"format": "image_folder", "root": str(tmp_path / "pets")})})
    result = raytrain.train(keys, workers=0, out=tmp_path / "run")
    assert "1 of 5 validation samples are left out" in capsys.readouterr().out
    assert result.metrics["val/a/samples"] == 4
    for split in ("val", "test"):
        assert raytrain.evaluate(tmp_path / "run", split=split, quiet=True)["val/a/samples"] == 4
    shutil.rmtree(tmp_path / "pets/val")
    shutil.copytree(tmp_path / "pets/train", tmp_path / "pets/val")
    with pytest.raises(InputError, match="trains on all its validation samples"):
        train(tmp_path / "other", keys)
    raytrain.train(keys, {"tasks.a.data.val": "train"}, workers=0, out=tmp_path / "other")
    assert "only how well those are learned" in capsys.readouterr().out


def test_copies_in_a_dataset_stay_on_one_side(tmp_path):
    keys = {"a": task("classification", data=image_folder(tmp_path, each=20))}
    _, held = sides(keys)["a"]
    for file in list(tmp_path.glob("*/*.png")):
        shutil.copy(file, file.with_name(f"z{file.name}"))
    trained, again = sides(keys)["a"]
    assert again == held | {f"z{name}" for name in held}
    assert len(trained) == 80 - len(again)


@pytest.mark.parametrize("rule", ["by_name", "shuffled"])
def test_a_model_remembers_what_it_held_out(tmp_path, rule):
    data = image_folder(tmp_path / "pets", each=30) | {"hold_out": rule}
    result = train(tmp_path / "run", recipe({"a": task("classification", data=data)}))
    raytrain.export(tmp_path / "run", out=tmp_path / "model.safetensors", quiet=True)
    for number in range(20):
        save_image(tmp_path / f"pets/cat/new-{number}.png", 100 + number)
    for model, overrides in (
        (tmp_path / "run", {}),
        (tmp_path / "model.safetensors", {"tasks.a.data.root": data["root"]}),
    ):
        assert raytrain.evaluate(model, overrides, quiet=True) == pytest.approx({"step": 6, **result.metrics})


def test_a_rewritten_parquet_file_is_not_taken_for_the_old_one(tmp_path):
    image_folder(tmp_path / "pets", each=10)
    files = sorted(tmp_path.glob("pets/*/*"))
    table = pa.table({"image": [file.read_bytes() for file in files], "label": [file.parent.name for file in files]})
    pq.write_table(table.slice(1), tmp_path / "pets.parquet")
    data = {"format": "parquet", "root": str(tmp_path / "pets.parquet")}
    train(tmp_path / "run", recipe({"a": task("classification", data=data)}))
    pq.write_table(table, tmp_path / "pets.parquet")
    with pytest.raises(InputError, match="held out cannot be found"):
        raytrain.evaluate(tmp_path / "run", quiet=True)


def test_a_run_on_generated_data_resumes_and_is_scored_when_a_library_encodes_it_in_other_bytes(tmp_path, monkeypatch):
    result = train(tmp_path, recipe({kind: task(kind) for kind in ("segmentation", "local_features")}, steps=2))
    save = Image.Image.save
    monkeypatch.setattr(Image.Image, "save", lambda *given, **_: save(*given, quality=90, optimize=True))
    assert raytrain.evaluate(tmp_path, quiet=True) == {"step": 2, **result.metrics}
    assert raytrain.resume(tmp_path, {"steps": 3}, workers=0, quiet=True).step == 3
