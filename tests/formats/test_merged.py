"""A list under `data`: its keys, its classes, its split, and runs on it."""

import json
import shutil

import jsonschema
import numpy as np
import pytest
import yaml
from helpers import differing, job_of, recipe, save_image, train, trainer_of, weights
from PIL import Image

import raytrain
from raytrain import InputError
from raytrain.data.parts import PART
from raytrain.data.samples import Dataset, array_of
from raytrain.formats.merged import Merged
from raytrain.formats.shapes import Shapes
from raytrain.recipe import trust
from raytrain.recipe.loading import StoredKeys, load_recipe
from raytrain.storage import StoragePath
from raytrain.tasks.partial_labels import LABELLED_CLASSES
from raytrain.tracking import mlflow_sync


def folder(root, labels, seed, sides=("",)):
    for side_index, side in enumerate(sides):
        for index in range(6 * len(labels)):
            save_image(root / side / labels[index // 6] / f"{index}.png", [seed, side_index, index])
    return {"format": "image_folder", "root": str(root)}


def coco(root, ids, seed, sides=("train",), count=8):
    """Image `index` has the id `100 * seed + index`, and a box of each class."""
    for side_index, side in enumerate(sides):
        images = [{"id": 100 * seed + index, "file_name": f"{side}{index}.png"} for index in range(count)]
        for index, image in enumerate(images):
            save_image(root / "images" / image["file_name"], [seed, side_index, index])
        boxes = [
            {"image_id": image["id"], "category_id": number, "bbox": [number, 2, 12, 14]}
            for image in images
            for number in ids.values()
        ]
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        (root / f"{side}.json").write_text(
            json.dumps({"images": images, "annotations": boxes, "categories": categories})
        )
    return {"format": "coco", "root": str(root)}


def masks(root, classes, seed):
    """Each mask has a vertical stripe of each class."""
    stripes = np.repeat(np.uint8(list(classes.values())), 48 // len(classes), 0)
    (root / "masks").mkdir(parents=True)
    for index in range(6):
        save_image(root / f"images/{index}.png", [seed, index], (48, 48))
        Image.fromarray(np.stack([stripes] * 48)).save(root / f"masks/{index}.png")
    return {"format": "mask_folder", "root": str(root), "classes": classes}


def keys_of(kind, parts, **keys):
    return recipe({"a": {"type": kind, "data": parts, "size": 48, "batch": 8}}, **keys)


def data_of(kind, parts):
    return job_of(keys_of(kind, parts)).data["a"]


def files(split, part=None):
    rows = split.table.select(["image", PART]).to_pylist()
    return [(split.reader.root / row["image"]).path for row in rows if part in (None, row[PART])]


def test_a_list_takes_files_and_overrides_and_is_stored_as_a_list(tmp_path):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/cones.yaml").write_text("{format: yolo, root: ../other/street, rename: {0: cone}}")
    written = keys_of("detection", [{"format": "coco", "root": "street"}, "cones", {"format": "shapes", "name": "toy"}])
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(written))
    overrides = ["tasks.a.data.0.rename.van=car", "tasks.a.data.1.val=test", "tasks.a.data.skip_unreadable=true"]
    loaded = load_recipe(tmp_path / "r.yaml", overrides)
    stored = loaded.as_dict()["tasks"]["a"]["data"]
    assert [(part["name"], part.get("root"), part.get("val"), part["rename"]) for part in stored] == [
        ("street", str(tmp_path / "street"), None, {"van": "car"}),
        ("street-2", str(tmp_path / "other/street"), "test", {"0": "cone"}),
        ("toy", None, None, {}),
    ]
    assert all(part["skip_unreadable"] for part in stored)
    assert load_recipe(StoredKeys(loaded.as_yaml(), "a run")).as_yaml() == loaded.as_yaml()
    assert [part.name for part in load_recipe(loaded, ["tasks.a.data.0=null"]).tasks["a"].data.parts] == [
        "street-2",
        "toy",
    ]

    schema = raytrain.schema()
    jsonschema.validate(written, schema)
    written["tasks"]["a"]["data"][0]["renme"] = {}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(written, schema)


def test_an_override_leaves_the_given_keys_alone():
    keys = keys_of("detection", [{"format": "shapes"}])
    load_recipe(keys, ["tasks.a.data.0.samples=3"])
    assert keys["tasks"]["a"]["data"] == [{"format": "shapes"}]


def test_what_is_set_on_the_whole_reaches_the_parts_that_leave_it_open():
    data = Merged.of_list([{"format": "shapes"}, {"format": "shapes", "skip_unlabelled": False}])
    data.skip_unlabelled = data.skip_unreadable = True
    assert [(part.skip_unlabelled, part.skip_unreadable) for part in data.formats()] == [(True, True), (False, True)]


@pytest.mark.parametrize(
    ("kind", "parts", "overrides", "message"),
    [
        ("detection", [], [], "tasks.a.data: the list holds no dataset"),
        ("detection", [{"format": "shapes"}, {"format": "coco"}], [], "tasks.a.data.1.root: this key is required"),
        ("detection", [{"format": "shapes", "sampels": 1}], [], "tasks.a.data.0.sampels: unknown key"),
        ("detection", [[{"format": "shapes"}]], [], "tasks.a.data.0: expected a dataset's keys"),
        ("detection", [{"format": "shapes", "name": "x"}] * 2, [], "two datasets have the name 'x'"),
        ("detection", [{"format": "shapes"}], ["tasks.a.data.root=x"], "data.root: data is a list"),
        ("detection", [{"format": "shapes"}], ["tasks.a.data.1.samples=2"], "from data.0 to data.0"),
        ("embedding", [{"format": "shapes"}] * 2, [], "tasks.a.data: .* identities"),
        ("lanes", [{"format": "road_scenes"}] * 2, [], "tasks.a.data: .* not built"),
    ],
)
def test_mistakes_in_the_keys_are_named(kind, parts, overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(keys_of(kind, parts), overrides)


def test_a_stored_list_runs_no_untrusted_code(tmp_path):
    (tmp_path / "planted_in_a_list.py").write_text("raise SystemExit('it ran')")
    keys = load_recipe(keys_of("detection", [{"format": "shapes"}] * 2)).as_dict() | {"python_path": [str(tmp_path)]}
    keys["tasks"]["a"]["data"][1]["format"] = "planted_in_a_list:Format"
    assert trust.class_names(keys) == ["planted_in_a_list:Format"]
    with pytest.raises(InputError, match="--trust-code"):
        load_recipe(StoredKeys(yaml.safe_dump(json.loads(json.dumps(keys))), "a run"))


def test_labels_merge_by_name_and_each_part_is_split_as_it_is_alone(tmp_path):
    pets = folder(tmp_path / "pets", ["cat", "dog"], 0, ("train", "val"))
    farm = folder(tmp_path / "far/farm", ["cow", "kitten", "tomcat"], 1) | {"val_fraction": 0.3}
    data = data_of("classification", [pets, farm | {"rename": {"kitten": "cat", "tomcat": "cat"}}])
    assert data.task.classes == ["cat", "cow", "dog"]
    assert np.bincount(np.append(data.train.table["label"], data.val.table["label"])).tolist() == [24, 6, 12]
    for index, part in enumerate([pets, farm]):
        alone = data_of("classification", part).val
        assert files(data.val, index) == [f"{part['root']}/{path}" for path in alone.table["image"].to_pylist()]


def test_an_image_in_two_parts_is_on_one_side_with_the_classes_of_each(tmp_path):
    cars = coco(tmp_path / "cars", {"car": 1, "van": 2}, 0, count=20) | {"val_fraction": 0.3, "rename": {"van": "car"}}
    people = coco(tmp_path / "people", {"person": 1}, 0, count=20) | {"val_fraction": 0.3, "split_seed": 5}
    data = data_of("detection", [cars, people])
    assert (data.task.classes, data.task.class_ids) == (["car", "person"], [1, 2])
    for split in (data.train, data.val):
        first, second = (sorted(path.rpartition("/")[2] for path in files(split, index)) for index in range(2))
        assert first == second != []
        assert array_of(split.table, LABELLED_CLASSES).tolist() == [[1, 0]] * len(first) + [[0, 1]] * len(first)
        assert split.table["classes"].to_pylist() == [[1, 1]] * len(first) + [[2]] * len(first)
    assert len(data.train) + len(data.val) == 40


def test_formats_may_differ_and_only_the_part_that_says_so_skips_unreadable_files(tmp_path):
    (tmp_path / "cones/labels").mkdir(parents=True)
    for index in range(6):
        save_image(tmp_path / f"cones/images/{index}.png", [9, index])
        (tmp_path / f"cones/labels/{index}.txt").write_text("0 0.5 0.5 0.25 0.5")
    cones = {"format": "yolo", "root": str(tmp_path / "cones"), "classes": ["cone"]}
    cars = coco(tmp_path / "cars", {"car": 1}, 0)
    (tmp_path / "cones/images/2.png").write_text("no picture")
    data = data_of("detection", [cars, cones | {"skip_unreadable": True}])
    assert data.task.classes == ["car", "cone"]
    assert [len(files(data.train, index) + files(data.val, index)) for index in range(2)] == [8, 5]
    with pytest.raises(InputError, match=r"cones/images/2.png: not an image"):
        raytrain.check(keys_of("detection", [cars | {"skip_unreadable": True}, cones]), quiet=True)


def test_scores_do_not_depend_on_how_ranks_share_the_parts():
    parts = [{"format": "shapes", "samples": 8, "val_samples": count, "split_seed": count} for count in (5, 6)]
    with trainer_of(keys_of("segmentation", parts)) as trainer, pytest.MonkeyPatch.context() as patch:
        evaluator = trainer.evaluator
        patch.setattr(evaluator, "_batch_size", lambda _: 3)
        by_rank = [[evaluator.run_shard(rank, size) for rank in range(size)] for size in (1, 3)]
        alone, together = (evaluator.summarize(shards, drawing=False).metrics for shards in by_rank)
    assert alone == together
    assert (alone["val/a/shapes/samples"], alone["val/a/shapes-2/samples"]) == (5, 6)


def test_a_validation_image_that_another_part_trains_on_is_not_scored(tmp_path):
    parts = [coco(tmp_path / name, {name: 1}, seed, ("train", "val")) for seed, name in enumerate(["car", "bus"])]
    shutil.copy(tmp_path / "car/images/train0.png", tmp_path / "bus/images/val3.png")
    data = data_of("detection", parts)
    assert [len(files(data.val, index)) for index in range(2)] == [8, 7]
    assert data.leaks.files == ["bus: images/val3.png, a copy of images/train0.png"]


def test_each_parts_masks_are_read_by_its_values_or_colours(tmp_path):
    street = masks(tmp_path / "street", {"road": 1, "sky": 2, "lane": 3}, 0) | {"rename": {"lane": "road"}}
    cars = masks(tmp_path / "cars", {"background": [0, 0, 0], "car": [9, 0, 9]}, 1)
    signs = masks(tmp_path / "signs", {"sign": 1, "background": 2}, 2)
    data = data_of("segmentation", [street, cars, signs])
    assert data.task.classes == ["background", "road", "sky", "car", "sign"]
    assert data.task.class_values == [0, 1, 2, 3, 4]
    batch = data.train.read(np.unique(data.train.table[PART], return_index=True)[1])
    assert batch["mask"][:, 0, [0, 20, 47]].tolist() == [[1, 2, 1], [0, 0, 3], [4, 4, 0]]
    assert batch[LABELLED_CLASSES].tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 1, 0], [1, 0, 0, 0, 1]]


def test_mask_values_that_do_not_clash_are_kept_for_predictions(tmp_path):
    parts = [
        masks(tmp_path / name, {"background": 0, name: value}, value) for name, value in [("road", 7), ("car", 26)]
    ]
    run = train(tmp_path / "run", keys_of("segmentation", parts, steps=1))
    assert raytrain.load(run.folder).reporters["a"].task.class_values == [0, 7, 26]
    assert run.metrics["val/a/road/samples"] + run.metrics["val/a/car/samples"] == run.metrics["val/a/samples"]


def test_an_attribute_that_a_part_lacks_is_unknown_there(tmp_path):
    parts = []
    for seed, (header, cells) in enumerate([("Hat,age", ["yes,20", "no,35"]), ("Has Cap", ["no", "yes"])]):
        for index in range(12):
            save_image(tmp_path / f"p{seed}/{index}.png", [seed, index])
        lines = [f"image,{header}", *(f"{index}.png,{cells[index % 2]}" for index in range(12))]
        (tmp_path / f"p{seed}/train.csv").write_text("\n".join(lines))
        parts.append({"format": "table", "root": str(tmp_path / f"p{seed}"), "val_fraction": 0.4})
    parts[1]["rename"] = {"Has Cap": "Hat"}
    data = data_of("attributes", parts)
    assert data.task.classes == ["hat", "age"]
    assert array_of(data.train.table, "flags_weights").all()
    assert (array_of(data.train.table, "numbers_weights")[:, 0] > 0).tolist() == [
        index == 0 for index in data.train.table[PART].to_pylist()
    ]
    scores = train(tmp_path / "run", keys_of("attributes", parts, steps=1)).metrics
    assert scores["val/a/mae/age"] == scores["val/a/p0/mae/age"]
    assert "val/a/p1/accuracy/hat" in scores
    assert "val/a/p1/mae/age" not in scores

    with pytest.raises(InputError, match=r"data.0: rename: the columns that become 'hat' disagree about 0.png"):
        data_of("attributes", [parts[0] | {"rename": {"age": "hat"}}])


class Remote(Shapes):
    def read(self):
        return Dataset(StoragePath("bucket/set", "s3://"), super().read().train)


def test_what_would_merge_wrongly_is_refused(tmp_path):
    def refused(kind, parts, message):
        with pytest.raises(InputError, match=message):
            data_of(kind, parts)

    lights, few = coco(tmp_path / "lights", {"traffic light": 1, "car": 2}, 0), {"samples": 3, "val_samples": 3}
    for index, spelling in enumerate(["Traffic Light", "traffic_light", "trafficlight"]):
        other = coco(tmp_path / str(index), {spelling: 1}, 1)
        refused("detection", [lights, other], f"'traffic light' of data.0 and '{spelling}' of data.1 look like one")
    assert len(data_of("detection", [lights, other | {"exact_labels": True}]).task.classes) == 3
    refused("detection", [lights | {"rename": {"cra": "x"}}], "tasks.a: data.0: rename: .* no 'cra'.*car")
    refused("detection", [lights, coco(tmp_path / "numbers", {"0": 1}, 2)], "data.1: its classes 0 are only numbers")
    refused("detection", [lights, folder(tmp_path / "pets", ["cat"], 3)], "data.1: detection needs each sample's")
    refused("detection", [lights, {"format": "shapes", **few}], "generated images")
    refused("detection", [{"format": "shapes", **few}, {"format": Remote, **few}], "one storage")
    roads, cars = (masks(tmp_path / name, {"bg": 0, name: 1}, len(name)) for name in ("road", "car"))
    refused("segmentation", [roads, cars], r"data.0: its class 'bg' may hide .* rename: \{bg: background\}")


def test_the_scores_of_a_part_are_those_of_that_dataset_alone(tmp_path):
    parts = [folder(tmp_path / name, ["cat", name], seed, ("train", "val")) for seed, name in enumerate(["dog", "cow"])]
    run = train(
        tmp_path / "run", keys_of("classification", parts, steps=2, validation={"metric": "val/a/cow/accuracy"})
    )
    for name, part in zip(["dog", "cow"], parts, strict=True):
        alone = raytrain.evaluate(run.folder, {"tasks.a.data": part}, quiet=True)
        for metric in ("accuracy", "loss", "samples"):
            assert run.metrics[f"val/a/{name}/{metric}"] == pytest.approx(alone[f"val/a/{metric}"])
    assert run.metrics["val/a/dog/loss"] != run.metrics["val/a/cow/loss"]
    assert run.metrics["val/a/loss"] == pytest.approx(
        (run.metrics["val/a/dog/loss"] + run.metrics["val/a/cow/loss"]) / 2
    )
    report = (tmp_path / "run/report.html").read_text()
    assert "cow/accuracy" in report
    assert "accuracy by dataset" in report


def test_mlflow_has_each_parts_keys_and_scores(tmp_path, mlflow_client, monkeypatch):
    monkeypatch.setattr(mlflow_sync, "log_model", lambda *_: None)  # that takes a second
    parts = [folder(tmp_path / name, ["cat", name], seed) for seed, name in enumerate(["dog", "cow"])]
    run = train(tmp_path / "run", keys_of("classification", parts, steps=1, tracking={"mlflow": True}))
    logged = mlflow_client.get_run(run.mlflow_run_id).data
    assert logged.params["tasks.a.data.1.root"] == str(tmp_path / "cow")
    assert logged.metrics["val/a/cow/loss"] == run.metrics["val/a/cow/loss"]


@pytest.fixture
def street(tmp_path):
    """One part has a validation split, and the other holds a share out."""
    cars = coco(tmp_path / "home/cars", {"car": 3}, 1, ("train", "val", "test"))
    people = coco(tmp_path / "home/more/people", {"person": 7}, 2, ("train", "test")) | {"val_fraction": 0.3}
    return keys_of("detection", [cars, people], steps=2, schedule={"decay": "constant", "warmup": 0})


def test_a_run_resumes_exactly_after_its_data_moved_and_refuses_another_list(street, tmp_path):
    unbroken = train(tmp_path / "unbroken", street, ["steps=4"])
    train(tmp_path / "home/run", street)
    with pytest.raises(InputError, match=r"tasks.a.data.1.rename.person was None and is now walker"):
        train(tmp_path / "home/run", street, ["steps=4", "tasks.a.data.1.rename.person=walker"])
    with pytest.raises(InputError, match=r"tasks.a.data.1.name was people and is now None"):
        train(tmp_path / "home/run", street, ["steps=4", "tasks.a.data.1=null"])

    (tmp_path / "home/more/people").rename(tmp_path / "home/walkers")
    street["tasks"]["a"]["data"][1]["root"] = str(tmp_path / "home/walkers")
    assert "val/a/people/ap50" in train(tmp_path / "home/run", street, ["steps=3"]).metrics
    (tmp_path / "home").rename(tmp_path / "away")
    resumed = raytrain.resume(tmp_path / "away/run", ["steps=4"], workers=0, quiet=True)
    assert not differing(weights(resumed), weights(unbroken))


def test_check_eval_export_and_predict_take_a_list(street, tmp_path):
    checked = raytrain.check(street, quiet=True).tasks["a"]
    run = train(tmp_path / "run", street)
    held = run.metrics["val/a/people/samples"]
    assert checked.counts == {"train": {"car": 8, "person": 8 - held}, "val": {"car": 8, "person": held}}

    def samples(source, split, overrides=()):
        scores = raytrain.evaluate(source, overrides, split=split, quiet=True)
        return [scores[f"val/a/{name}/samples"] for name in ("cars", "people")]

    assert [samples(run.folder, split) for split in ("train", "all", "test")] == [[8, 8 - held], [16, 8], [8, 8]]
    with pytest.raises(InputError, match=r"data.0: .* no split 'night' among"):
        samples(run.folder, "night")

    raytrain.export(run.folder, out=(file := tmp_path / "model.safetensors"), quiet=True)
    assert str(tmp_path).encode() not in file.read_bytes()
    coco(tmp_path / "home/more/people", {"person": 7}, 2, count=30)  # the held-out samples are remembered
    roots = [f"tasks.a.data.{index}.root={part['root']}" for index, part in enumerate(street["tasks"]["a"]["data"])]
    assert samples(file, "val", roots) == [8, held]

    images = [tmp_path / "home/cars/images/val1.png", tmp_path / "home/more/people/images/test2.png"]
    raytrain.predict(file, images, ["tasks.a.min_score=0"], out=tmp_path / "found", workers=0, quiet=True)
    records = json.loads((tmp_path / "found/a/results.json").read_text())
    assert {record["image_id"] for record in records} == {101, 202}
    assert {record["category_id"] for record in records} == {3, 7}
