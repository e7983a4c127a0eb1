import json

import pytest
from helpers import job_of, recipe, save_image, task
from PIL import Image

from raytrain import InputError, registry
from raytrain.data.labels.objects import Role

FRAMES = {"a": (40, 80), "b": (50, 60), "c": (40, 80)}
BOXES = {"a": [("Car", 8, 4, 40, 20), ("Cyclist", 0, 0, 80, 40)], "b": [], "c": [("Car", 20, 10, 30, 30)]}
NAMES = ["Car", "Pedestrian", "Cyclist"]


def kitti_line(kind, *box, truncation=0, occlusion=0):
    return f"{kind} {truncation} {occlusion} 0 {' '.join(map(str, box))} 1 1 1 0 0 0 0"


def write(root, kind):
    images = {"kitti_object": "training/image_2", "yolo": "images", "coco": "train2017"}[kind]
    for name, frame in FRAMES.items():
        save_image(root / images / f"{name}.png", size=frame)
    for folder in {"kitti_object": ["training/label_2"], "yolo": ["labels"], "coco": ["annotations"]}[kind]:
        (root / folder).mkdir()
    annotations = []
    for name, (height, width) in FRAMES.items():
        shapes = [(NAMES.index(label), a, b, c - a, d - b) for label, a, b, c, d in BOXES[name]]
        annotations += [{"image_id": name, "category_id": 10 + label, "bbox": box} for label, *box in shapes]
        if kind == "kitti_object":
            (root / f"training/label_2/{name}.txt").write_text("\n".join(kitti_line(*box) for box in BOXES[name]))
        if kind == "yolo":
            lines = [
                f"{c} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}" for c, x, y, w, h in shapes
            ]
            (root / f"labels/{name}.txt").write_text("\n".join(lines))
            (root / "data.yaml").write_text(f"names: {NAMES}")
    if kind == "coco":
        images = [{"id": name, "file_name": f"{name}.png", "height": h, "width": w} for name, (h, w) in FRAMES.items()]
        categories = [{"id": 10 + index, "name": name} for index, name in enumerate(NAMES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations/instances_train2017.json").write_text(json.dumps(content))
        (root / "annotations/captions_train2017.json").write_text("{}")


def read(kind, root, **keys):
    return registry.format_class(kind).model_validate({"format": kind, "root": str(root), **keys}).read()


def boxes(table):
    return {
        row["image"][-5]: [
            (label, *(round(x, 4) for x in box)) for label, box in zip(row["labels"], row["boxes"], strict=True)
        ]
        for row in table.to_pylist()
    }


@pytest.mark.parametrize("kind", ["kitti_object", "coco", "yolo"])
def test_each_format_reads_the_same_boxes_however_it_was_saved(tmp_path, kind):
    write(tmp_path, kind)
    dataset = read(kind, tmp_path)
    assert (boxes(dataset.train), list(dataset.classes)) == (BOXES, NAMES)
    assert dataset.train["frame"].to_pylist() == [list(frame) for frame in FRAMES.values()]
    for file in [*tmp_path.rglob("*.txt"), *tmp_path.rglob("*.json")]:
        text = file.read_text() if kind == "coco" else file.read_text().replace(" ", "\t").lower()
        file.write_bytes(("\ufeff\r\n" + text.replace("\n", " \r\n\r\n")).encode())
        (file.parent / f"._{file.name}").write_bytes(b"\0\5")
    assert read(kind, tmp_path).train == dataset.train


def test_boxes_reach_the_model_in_its_own_pixels(tmp_path):
    write(tmp_path, "yolo")
    data = {"format": "yolo", "root": str(tmp_path), "train": "images", "val": "images"}
    val = job_of(recipe({"a": task("detection", data=data, size=[80, 40], fit="stretch", batch=2)})).data["a"].val
    block = val.targets(val.table["image"].to_numpy().argsort())
    assert block["boxes"][0].tolist() == [[4, 8, 20, 40], [0, 0, 40, 80]]
    assert block["classes"].tolist() == [[1, 3], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("kind", "line", "message"),
    [
        ("kitti_object", "Car 0 0 0 1 2 3", "expected 15 fields"),
        ("kitti_object", kitti_line("Car", 1, 2, 300, 20), "lies outside its image, which is 80 wide"),
        ("kitti_object", kitti_line("Car", 30, 2, 10, 20), "has a negative"),
        ("kitti_object", kitti_line("Cra", 1, 2, 3, 4), "unknown class 'Cra'"),
        ("kitti_object", kitti_line("Car", 1, 2, "x", 4), "could not convert string to float: 'x'"),
        ("yolo", "0 0.5 0.5 0.1", "expected 5 fields"),
        ("yolo", "0 40 20 10 10", "look like pixels"),
        ("yolo", "0 0.9 0.5 0.8 0.2", "lies outside its image"),
        ("yolo", "0 0.5 0.5 -0.1 0.1", "has a negative"),
        ("yolo", "3 0.5 0.5 0.1 0.1", "unknown class 3"),
        ("yolo", "0 0.5 nan 0.1 0.1", "not finite"),
    ],
)
def test_a_bad_label_names_its_file_and_line(tmp_path, kind, line, message):
    write(tmp_path, kind)
    file = next(tmp_path.rglob("c.txt"))
    file.write_text(f"{file.read_text()}\n\n{line}")
    with pytest.raises(InputError, match=rf"c\.txt, line 3: .*{message}"):
        read(kind, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, "expected a bbox"),
        ({"bbox": [1, 2, -3, 4]}, "has a negative"),
        ({"bbox": [70, 2, 30, 4]}, "lies outside"),
        ({"category_id": 7}, "unknown class 7"),
        ({"image_id": "z"}, "no image has the id 'z'"),
    ],
)
def test_a_bad_coco_annotation_is_named(tmp_path, change, message):
    write(tmp_path, "coco")
    file = tmp_path / "annotations/instances_train2017.json"
    content = json.loads(file.read_text())
    content["annotations"][2] |= change | {"id": 77}
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match=rf"2017\.json, annotation 3 \(id 77\): .*{message}"):
        read("coco", tmp_path)


@pytest.mark.parametrize("kind", ["kitti_object", "yolo"])
def test_an_image_without_a_label_file_is_named(tmp_path, kind):
    write(tmp_path, kind)
    next(tmp_path.rglob("b.txt")).unlink()
    with pytest.raises(InputError, match=r"no label file for .*b\.png"):
        read(kind, tmp_path, skip_unlabelled=False)
    assert boxes(read(kind, tmp_path, unlabelled_is_empty=True).train) == BOXES


def test_coco_boxes_follow_resized_files_and_are_refused_on_turned_ones(tmp_path):
    write(tmp_path, "coco")
    save_image(tmp_path / "train2017/c.png", size=(20, 40))
    assert boxes(read("coco", tmp_path).train)["c"] == [("Car", 10, 5, 15, 15)]
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "train2017/c.png", size=(40, 80), exif=exif)
    with pytest.raises(InputError, match="drawn without its EXIF rotation"):
        read("coco", tmp_path)


def test_coco_numbers_may_be_text(tmp_path):
    write(tmp_path, "coco")
    file = tmp_path / "annotations/instances_train2017.json"
    content = json.loads(file.read_text())
    for annotation, crowd in zip(content["annotations"], "010", strict=True):
        annotation["iscrowd"] = crowd
    file.write_text(json.dumps(content))
    assert read("coco", tmp_path).train["roles"].to_pylist() == [[Role.COUNTED, Role.REGION], [], [Role.COUNTED]]


@pytest.mark.parametrize(("line", "message"), [("0 0,5 0,5 0,2 0,2", "decimal"), ("0,.5,,.5,.2,.2", "is empty")])
def test_commas_that_would_shift_the_fields_are_refused(tmp_path, line, message):
    write(tmp_path, "yolo")
    (tmp_path / "labels/b.txt").write_text(line)
    with pytest.raises(InputError, match=rf"b\.txt, line 1: .*{message}"):
        read("yolo", tmp_path)


def test_kitti_types_lists_and_difficulties(tmp_path):
    write(tmp_path, "kitti_object")
    kinds = [kitti_line(kind, 0, 0, 9, 40) for kind in ("Car", "Van", "Truck", "DontCare", "Tram")]
    hard = [kitti_line("Car", 0, 0, 9, 30), kitti_line("Car", 0, 0, 9, 40, occlusion=2), kitti_line("Car", 0, 0, 9, 24)]
    (tmp_path / "training/label_2/a.txt").write_text("\n".join(kinds + hard))
    (tmp_path / "ImageSets").mkdir()
    (tmp_path / "ImageSets/val.txt").write_text("a\n")
    dataset = read("kitti_object", tmp_path, classes="Car", also={"Truck": "Car"})
    (row,) = dataset.val.to_pylist()
    assert row["roles"][:4] == [Role.COUNTED, Role.NEIGHBOUR, Role.UNSCORED, Role.REGION]
    assert (row["labels"][:4], row["difficulties"][4:], len(dataset.train)) == (["Car"] * 3 + [""], [1, 2, 3], 2)


def test_yolo_splits_as_roboflow_writes_them(tmp_path):
    for split in ("train", "valid", "test"):
        save_image(tmp_path / split / "images/x.JPG", size=(40, 80))
        (tmp_path / split / "labels").mkdir()
        (tmp_path / split / "labels/x.txt").write_text("1 0.1 0.1 0.5 0.2 0.3 0.9")
    (tmp_path / "data.yaml").write_text("train: ../train/images\nval: ../valid/images\nnames: {0: no, 1: '01'}")
    dataset = read("yolo", tmp_path, val="test")
    assert (dataset.val["image"].to_pylist(), list(dataset.classes)) == (["test/images/x.JPG"], ["no", "01"])
    assert boxes(dataset.train)["x"] == [("01", 8, 4, 40, 36)]


def test_the_real_kitti_objects(real_data):
    dataset = read("kitti_object", real_data / "kitti_object", classes="Car")
    cars = [
        sum(roles.count(Role.COUNTED) for roles in split["roles"].to_pylist()) for split in (dataset.train, dataset.val)
    ]
    assert (len(dataset.train), len(dataset.val), cars) == (61, 20, [168, 75])
    assert len({tuple(frame) for frame in dataset.train["frame"].to_pylist()}) == 4
