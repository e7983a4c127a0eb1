"""What a new user does first: `init`, `list`, `extends`, the schema and `check`."""

import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ENCODER, image_folder, job_of, recipe, save_image, task
from PIL import Image

import raytrain
from raytrain import InputError, registry
from raytrain.engine import dry_run
from raytrain.formats.inventory import Inventory
from raytrain.formats.recognising import recognised
from raytrain.recipe import files
from raytrain.recipe.loading import load_recipe
from raytrain.storage import StoragePath

SHIPPED = sorted((files.SHIPPED / "tasks").glob("*.yaml"))
LAYOUTS = {
    "image_folder": ["cat/1.JPG dog/1.jpg notes.json", "train/cat/1.png val/cat/2.png", "mask/1.jpg bare/1.jpg"],
    "image_list": ["train.csv photos/1.jpg"],
    "parquet": ["data/train-0.parquet"],
    "mask_folder": ["images/1.jpg masks/1.png", "train/img/1.jpg train/labels/1.png"],
    "yolo": ["images/train/1.jpg labels/train/1.txt", "obj.names train.txt obj/1.jpg obj/1.txt"],
    "coco": [
        "annotations/instances_train2017.json annotations/captions_train2017.json",
        "train/_annotations.coco.json",
    ],
    "coco_captions": ["annotations/captions_train2017.json train2017/1.jpg"],
    "mars": ["bbox_train/0001/0001C1T0001F001.jpg"],
    "mot": ["train/MOT16-02/img1/000001.jpg train/MOT16-02/gt/gt.txt"],
    "colmap": ["sparse/0/images.bin database.db images/1.jpg"],
    "lift_h5": ["split-60-20-20-minsc-2.0.h5"],
    "phototour": ["patches0000.bmp info.txt"],
    "photos": ["1.jpg 2.jpg .hidden/3.jpg", "train/1.jpg val/2.jpg"],
    "video_folder": ["run/1.mp4 walk/1.MOV"],
    "video_list": ["train.txt clips/1.avi"],
}
REAL = {
    "market1501": ("embedding", [128, 64]),
    "kitti_road": ("segmentation", [224, 720]),
    "kitti_object": ("detection", [224, 720]),
    "culane": ("lanes", [192, 528]),
    "tusimple": ("lanes", [240, 432]),
    "ucf101": ("video", [128, 160]),
    "flickr8k": ("captioning", [160, 160]),
}


@pytest.mark.parametrize(("format", "paths"), [(name, paths) for name, layouts in LAYOUTS.items() for paths in layouts])
def test_a_layout_is_recognised(tmp_path, format, paths):
    for path in paths.split():
        StoragePath.parse(tmp_path / path).write(b"")
    assert recognised(Inventory(StoragePath.parse(tmp_path)))[1][0].format == format


def test_init_knows_the_real_datasets(real_data, tmp_path):
    written = load_recipe(raytrain.init([real_data / name for name in REAL], out=tmp_path / "all.yaml", quiet=True))
    assert {name: (spec.type, list(spec.size)) for name, spec in written.tasks.items()} == REAL
    assert all(spec.data.root == str(real_data / name) for name, spec in written.tasks.items())
    assert (written.sharing_tasks(), written.inputs["camera"].batch) == (["kitti_object", "kitti_road"], 16)


@pytest.mark.parametrize(
    ("folders", "types", "batch"),
    [
        (["camvid"], ["detection", "segmentation", "attributes"], 8),
        (["market1501_attributes", "market1501"], ["embedding", "attributes"], 64),
    ],
)
def test_init_joins_the_labels_of_the_same_images(real_data, tmp_path, folders, types, batch):
    written = load_recipe(raytrain.init([real_data / name for name in folders], out=tmp_path / "r.yaml", quiet=True))
    assert [(spec.type, spec.input, spec.batch) for spec in written.tasks.values()] == [
        (kind, "camera", batch) for kind in types
    ]


def test_init_names_tasks_as_text_fits_the_batch_and_overwrites_nothing(tmp_path):
    folders = [tmp_path / "no", tmp_path / "é #1: x" / "no", tmp_path / "01"]
    for folder in folders:
        image_folder(folder, labels=[f"{number}" for number in range(7)], each=3)
    file = raytrain.init(folders, out=tmp_path / "recipe.yaml", type="embedding", quiet=True)
    assert list(job_of(file, {"encoder": ENCODER}).tasks) == ["no", "no_2", "01"]
    jsonschema.validate(files.read(Path(file)), json.loads((tmp_path / "raytrain.schema.json").read_text()))
    with pytest.raises(InputError, match="exists already"):
        raytrain.init(folders, out=file)


def test_init_says_what_is_wrong_with_a_folder(tmp_path):
    with pytest.raises(InputError, match="holds no images or videos in a known layout"):
        raytrain.init(tmp_path, out=tmp_path / "recipe.yaml")
    save_image(tmp_path / "cat/1.png")
    pq.write_table(pa.table({"file": ["cat/1.png"]}), tmp_path / "train.parquet")
    with pytest.raises(InputError, match=r"looks like the format parquet, but: .* has no column 'image'"):
        raytrain.init(tmp_path, out=tmp_path / "recipe.yaml")


def test_list_describes_everything_that_ships(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = raytrain.catalogue(quiet=True)
    assert (list(found["types"]), list(found["formats"])) == (list(registry.TASK_TYPES), list(registry.FORMATS))
    assert list(found["recipes"]) == sorted(file.stem for file in SHIPPED)
    assert [name for entries in found.values() for name, text in entries.items() if len(text) < 10] == []


def test_a_recipe_extends_another_and_paths_count_from_their_own_file(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/base.yaml").write_text(
        "extends: street\nepochs: 3\ntasks: {road: {data: {root: roads}, weight: {0: 1, 9: 2}}}"
    )
    (tmp_path / "own.yaml").write_text(
        "extends: shared/base\nencoder: resnet50\noptimizer: sgd\ntasks: {people: null, road: {weight: {5: 3}}}"
    )
    found = load_recipe(tmp_path / "own.yaml")
    (road,) = found.tasks.values()
    assert (found.name, found.steps, found.epochs, found.encoder.pretrained) == ("own", None, 3, False)
    assert (found.optimizer.type, found.optimizer.lr) == ("sgd", 6e-3)
    assert (road.size, road.weight, road.data.root) == ((144, 480), {5: 3}, str(tmp_path / "shared/roads"))
    assert "extends:" not in found.as_yaml()


def test_a_recipe_may_extend_the_shipped_one_of_its_name_but_not_itself(tmp_path):
    (tmp_path / "demo.yaml").write_text("extends: demo\nseed: 7")
    assert load_recipe(tmp_path / "demo.yaml").steps == 150
    for one, other in ("ab", "ba"):
        (tmp_path / f"{one}.yaml").write_text(f"extends: {other}.yaml")
    with pytest.raises(InputError, match=r"a\.yaml extends itself"):
        load_recipe(tmp_path / "a.yaml")
    with pytest.raises(InputError, match="cannot be an override"):
        load_recipe("demo", ["extends=reid"])


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(schema := raytrain.schema())
    return jsonschema.Draft202012Validator(schema)


def test_the_schema_takes_every_shipped_recipe(validator):
    for file in SHIPPED:
        validator.validate(json.loads(json.dumps(files.read(file))))


@pytest.mark.parametrize(
    "keys",
    [
        {"sed": 1},
        {"optimizer": {"type": "adamv"}},
        {"tasks": {"a": {"type": "segmentaton"}}},
        {"tasks": {"a": {"type": "segmentation", "per_identity": 2}}},
        {"tasks": {"a": {"type": "detection", "data": {"format": "coco", "rot": "x"}}}},
    ],
)
def test_the_schema_refuses_mistakes(validator, keys):
    assert not validator.is_valid(keys)


def test_check_counts_draws_and_estimates_for_every_task_type(tmp_path):
    tasks = {kind: task(kind) for kind in registry.TASK_TYPES}
    found = raytrain.check(recipe(tasks, selection="round_robin", steps=800), workers=2, out=tmp_path, quiet=True)
    shapes = dict.fromkeys(["disc", "square", "triangle"], 10)
    assert found.tasks["classification"].counts == {"train": shapes, "val": dict.fromkeys(shapes, 7)}
    assert found.tasks["detection"].counts["train"] == shapes
    assert found.tasks["segmentation"].counts["train"] == shapes | {"background": 30}
    assert found.tasks["video"].counts["val"] == {"grows": 3, "shrinks": 2}
    assert found.tasks["lanes"].counts["train"]["lane2"] == 30
    assert [summary.leaks for summary in found.tasks.values()] == [[]] * len(tasks)
    assert all(np.std(Image.open(tmp_path / f"run-{kind}.png")) > 20 for kind in tasks)
    assert found.estimate.seconds > 0.1 and found.estimate.memory > 100 << 20


def test_check_names_copies_and_identities_on_both_sides(tmp_path, capsys):
    image_folder(tmp_path / "train", labels="abcd", each=2)
    for number, name in enumerate(["d/1.png", "d/2.png", "e/1.png"]):
        save_image(tmp_path / "val" / name, 100 + number)
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "val/e/2.png")
    keys = recipe({"a": task("embedding", data={"format": "image_folder", "root": tmp_path}, per_identity=2)})
    assert raytrain.check(keys).tasks["a"].leaks == ["val/e/2.png, a copy of train/a/0.png", "the identity d"]
    printed = capsys.readouterr()
    assert "the identity d" in printed.err and "No mistakes" not in printed.out


def test_check_takes_no_step_that_would_not_fit(monkeypatch):
    monkeypatch.setattr(dry_run, "_memory_of", lambda _: 1 << 30)
    found = raytrain.check(recipe({"a": task("classification", size=512, batch=512)}), quiet=True)
    assert found.estimate.seconds is None and found.estimate.memory > 1 << 30
