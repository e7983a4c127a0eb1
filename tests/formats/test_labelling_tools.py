"""VOC, CVAT, Label Studio, labelme, BDD100K and COCO, as their tools write them."""

import base64
import io
import json
import re

import numpy as np
import pytest
from formats.drawn_files import FRAME, blocks, boxes, images, mask, read, write
from helpers import job_of, recipe, task
from PIL import Image
from pycocotools import mask as coco_mask

import raytrain
from raytrain import InputError
from raytrain.data.labels.objects import Role
from raytrain.recipe.loading import load_recipe

SQUARE = [[10, 10], [30, 10], [30, 20], [10, 20]]


def found_by_init(root):
    tasks = load_recipe(raytrain.init(root, out=root / "recipe.yaml", quiet=True)).tasks.values()
    return [(spec.data.format, spec.data.use) for spec in tasks]


def voc_object(name="car", corners=(10, 10, 30, 20), inner=""):
    box = "".join(f"<{tag}>{x}</{tag}>" for tag, x in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<object><name>{name}</name>{inner}<bndbox>{box}</bndbox></object>"


def voc(*objects, name="stale.jpg", size=FRAME):
    sides = f"<size><height>{size[0]}</height><width>{size[1]}</width></size>"
    return f"<annotation><filename>{name}</filename>{sides}{''.join(objects or [voc_object()])}</annotation>"


def test_voc_boxes_with_difficult_ones_parts_and_lists(tmp_path):
    head = voc_object("head", (1, 1, 2, 2)).replace("object>", "part>")
    files = {f"VOC/JPEGImages/{name}.jpg": None for name in "abcd"} | {
        "VOC/Annotations/a.xml": voc(voc_object("person", inner=f"<difficult>1</difficult>{head}"), name="b.jpg"),
        "VOC/Annotations/b.xml": voc(size=(80, 160)),
        "VOC/Annotations/renamed.xml": voc(name="C:\\photos\\c.jpg", size=(0, 0)),
        **{f"VOC/ImageSets/Main/{name}.txt": text for name, text in (("trainval", "a\nb\nc"), ("val", "c\r\n"))},
        **{f"VOC/ImageSets/Main/{name}.txt": "d -1" for name in ("test", "car_val", "car_test")},
    }
    dataset = read("voc", write(tmp_path, files))
    assert images(dataset) == [["VOC/JPEGImages/a.jpg", "VOC/JPEGImages/b.jpg"], ["VOC/JPEGImages/c.jpg"]]
    assert [boxes(dataset.train, row) for row in (0, 1)] == [[("person", 10, 10, 30, 20)], [("car", 5, 5, 15, 10)]]
    assert dataset.train["roles"].to_pylist() == [[Role.NEIGHBOUR], [Role.COUNTED]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'<!DOCTYPE a [<!ENTITY x "car">]>{voc(voc_object("&x;"))}', r"b\.xml declares XML entities"),
        (voc()[:-5], r"b\.xml is not XML"),
        (voc(voc_object(corners=(1, "2,5", 3, 4))), r"b\.xml, object 1: ymin should be a number"),
        (voc(size=FRAME[::-1]), r"b\.xml: its image is said to be 40 wide"),
        (voc(voc_object("Car")), "'Car' and 'car' look like one class"),
    ],
)
def test_a_bad_voc_file_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read("voc", write(tmp_path, {"a.jpg": None, "a.xml": voc(), "b.jpg": None, "b.xml": text}))


def test_the_type_of_the_task_chooses_between_vocs_boxes_and_masks(tmp_path):
    files = {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:250,50,83::"}
    for name in "abc":
        files |= {f"JPEGImages/{name}.jpg": None, f"Annotations/{name}.xml": voc()}
        files[f"SegmentationClass/{name}.png"] = blocks(((250, 50, 83), 10, 10, 30, 20), background=(0, 0, 0))
        files[f"SegmentationObject/{name}.png"] = blocks((7, 10, 10, 30, 20))
    data = {"format": "voc", "root": str(write(tmp_path, files))}
    assert found_by_init(tmp_path) == [("voc", "boxes"), ("voc", "masks")]
    tasks = job_of(recipe({kind: task(kind, data=data, size=FRAME) for kind in ("detection", "segmentation")})).data
    assert [list(found.task.classes) for found in tasks.values()] == [["car"], ["background", "car"]]
    assert np.array_equal(tasks["segmentation"].train.read(np.arange(1))["mask"][0], blocks((1, 10, 10, 30, 20)))


def cvat(*shapes_by_image, subsets=("default",) * 2):
    listed = (
        f'<image name="a.jpg" subset="{subset}" width="80" height="40">{shapes}</image>'
        for subset, shapes in zip(subsets, shapes_by_image, strict=False)
    )
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("road", "car", "bus"))
    return f"<annotations><meta><project><labels>{labels}</labels></project></meta>{''.join(listed)}</annotations>"


def test_cvat_shapes_become_boxes_masks_and_tags_by_subset(tmp_path):
    shapes = """<box label="car" xtl="15" ytl="5" xbr="25" ybr="25" rotation="90"/><tag label="day"/>
        <mask label="bus" rle="1, 2, 1, 2" left="60" top="30" width="3" height="2" z_order="1"/>
        <polygon label="road" points="0,30;80,30;80,40;0,40"/><points label="car" points="1,1"/>
        <box label="bus" xtl="40" ytl="0" xbr="50" ybr="10"/>"""
    files = {"annotations.xml": cvat(shapes, shapes, subsets=("Train", "Validation"))}
    write(tmp_path, files | {"images/Train/a.jpg": None, "images/Validation/a.jpg": None})
    boxed, masked, tagged = (read("cvat", tmp_path, use=use) for use in ("boxes", "masks", "tags"))
    assert images(boxed) == [["images/Train/a.jpg"], ["images/Validation/a.jpg"]]
    assert boxes(boxed.train) == [("car", 10, 10, 30, 20), ("bus", 40, 0, 50, 10), ("bus", 61, 30, 63, 32)]
    assert masked.masks.classes == ("background", "road", "bus")
    assert np.array_equal(mask(masked), blocks((1, 0, 30, 80, 40), (2, 61, 30, 63, 32), (255, 40, 0, 50, 10)))
    assert tagged.train["label"].to_pylist() == ["day"]
    assert any(note.startswith("Shapes of the kind points, left out: 2") for note in boxed.notes)
    assert found_by_init(tmp_path) == [("cvat", "boxes"), ("cvat", "masks")]


def test_cvat_tracks_are_read_by_frame(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="10" ytl="10" xbr="30" ybr="20"/>'
    track = f'<annotations><track label="car">{box.format(1, 0)}{box.format(2, 1)}</track></annotations>'
    write(tmp_path, {"annotations.xml": track} | {f"images/frame_{number:06}.PNG": None for number in range(3)})
    assert read("cvat", tmp_path).train["labels"].to_pylist() == [[], ["car"], []]


def studio_task(url, *values, **annotation):
    results = [{"from_name": "label", "original_width": 80, "original_height": 40, "value": value} for value in values]
    return {"data": {"image": url}, "annotations": [{"result": results, "was_cancelled": False} | annotation]}


def brush(is_inside):
    """One block for each row's run, with lengths of 16 bits."""
    runs = re.findall("0+|1+", "".join(map(str, is_inside.astype(int).repeat(4))))
    bits = f"{4 * is_inside.size:032b}00111{'1111' * 4}"
    bits += "".join(f"100{len(run) - 1:016b}{run[0] * 8}" for run in runs) + "0" * 7
    return [int(bits[start : start + 8], 2) for start in range(0, len(bits) - 7, 8)]


def test_label_studio_tasks(tmp_path):
    turned = {"x": 37.5, "y": 25, "width": 12.5, "height": 50, "rotation": 90, "rectanglelabels": ["car"]}
    road = {"points": [[0, 75], [100, 75], [100, 100], [0, 100]], "polygonlabels": ["road"]}
    stroke = {"format": "rle", "rle": brush(blocks((1, 3, 4, 9, 6))), "brushlabels": ["paint"]}
    tasks = [
        studio_task("/data/upload/3/0a1b2c3d-a_1.jpg", turned, road, stroke),
        studio_task("/data/local-files/?d=old/b%20c.jpg"),
        studio_task("s3://bucket/d.jpg", turned, was_cancelled=True),
    ]
    write(tmp_path, {"project-3.json": tasks} | {f"images/{name}.jpg": None for name in ("a_1", "b c", "d")})
    boxed = read("label_studio", tmp_path)
    assert (images(boxed)[0], boxes(boxed.train)) == (["images/a_1.jpg", "images/b c.jpg"], [("car", 10, 10, 30, 20)])
    assert boxed.unlabelled == [str(tmp_path / "images/d.jpg")]
    assert np.array_equal(
        mask(read("label_studio", tmp_path, use="masks")), blocks((2, 0, 30, 80, 40), (1, 3, 4, 9, 6))
    )
    assert found_by_init(tmp_path) == [("label_studio", "boxes"), ("label_studio", "masks")]
    write(tmp_path, {"project-3.json": [{"image": "d.jpg", "annotation_id": 1, "label": [turned], "choice": "day"}]})
    assert boxes(read("label_studio", tmp_path).train) == [("car", 10, 10, 30, 20)]
    assert read("label_studio", tmp_path, use="tags").train["label"].to_pylist() == ["day"]


def test_label_studio_choices_are_classes(tmp_path):
    tasks = [studio_task(f"https://host/{name}.jpg?token=1", {"choices": [name]}) for name in ("day", "night")]
    assert found_by_init(write(tmp_path, {"a.json": tasks, "day.jpg": None, "night.jpg": None})) == [
        ("label_studio", "tags")
    ]


def test_labelme_shapes(tmp_path):
    Image.fromarray(np.array([[1, 0], [1, 0]], np.uint8)).save(png := io.BytesIO(), "PNG")
    shapes = [
        {"label": "car", "points": SQUARE, "group_id": 1},
        {"label": "car", "points": np.add(SQUARE, (30, 0)).tolist(), "group_id": 1, "shape_type": "polygon"},
        {"label": "car", "points": [[60, 20], [10, 10]], "shape_type": "rectangle"},
        {"label": "__ignore__", "points": np.add(SQUARE, (0, 20)).tolist()},
        {"label": "dot", "points": [[70, 2], [71, 3]], "shape_type": "mask"}
        | {"mask": base64.b64encode(png.getvalue()).decode()},
    ]
    files = {"a.jpg": None, "labels/a.json": {"shapes": shapes, "imagePath": "..\\old.jpg"}, "meta.json": {}}
    assert boxes(read("labelme", write(tmp_path, files)).train) == [("car", 10, 10, 60, 20), ("", 10, 30, 30, 40)]
    expected = blocks((1, 10, 10, 30, 20), (1, 40, 10, 60, 20), (255, 10, 30, 30, 40), (2, 70, 2, 71, 4))
    assert np.array_equal(mask(read("labelme", tmp_path, use="masks")), expected)
    assert found_by_init(tmp_path) == [("labelme", "boxes"), ("labelme", "masks")]
    write(
        tmp_path,
        {"labels/a.json": {"shapes": [{"label": "o", "points": [[20, 20], [23, 24]], "shape_type": "circle"}]}},
    )
    assert boxes(read("labelme", tmp_path, use="boxes").train) == [("o", 15, 15, 25, 25)]


def test_bdd100k_boxes_drivable_area_and_lanes(tmp_path):
    box = {"x1": 10, "y1": 10, "x2": 30, "y2": 20}
    labels = [{"category": name, "box2d": box} for name in ("car", "pedestrian", "trailer")]
    labels += [{"category": "car", "box2d": box, "attributes": {"crowd": True}}, {"category": "lane", "poly2d": []}]
    for split in ("train", "val"):
        dashed_white_across = 6 + (1 << 4) + (1 << 5)
        files = {
            f"images/100k/{split}/{split}.jpg": None,
            f"images/10k/{split}/{split}.jpg": None,
            f"labels/det_20/det_{split}.json": [{"name": f"{split}.jpg", "labels": labels}],
            f"labels/drivable/masks/{split}/{split}.png": blocks((0, 0, 0, 9, 9), (1, 9, 0, 20, 9), background=2),
            f"labels/drivable/colormaps/{split}/{split}.png": None,
            f"labels/lane/masks/{split}/{split}.png": blocks((dashed_white_across, 0, 0, 9, 9), background=255),
        }
        write(tmp_path, files)
    boxed, drivable, lanes = (read("bdd100k", tmp_path, use=use) for use in ("boxes", "drivable", "lanes"))
    assert images(boxed) == images(lanes) == [["images/100k/train/train.jpg"], ["images/100k/val/val.jpg"]]
    assert (list(boxed.classes), boxed.val["roles"][0].as_py()) == (["pedestrian", "car"], [1, 1, *[Role.REGION] * 2])
    assert [drivable.masks.classes[index] for index in mask(drivable)[0, ::10][:3]] == [
        *("direct", "alternative", "background")
    ]
    assert [lanes.masks.classes[index] for index in mask(lanes)[0, :20:10]] == ["single white", "background"]
    with pytest.raises(InputError, match=r"masks of drivable and lanes\. Choose one with use"):
        read("bdd100k", tmp_path)
    assert found_by_init(tmp_path) == [("bdd100k", use) for use in ("boxes", "drivable", "lanes")]


def coco(*annotations, categories=({"id": 1, "name": "car"}, {"id": 2, "name": "tie"})):
    listed = [{"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 10]} | given for given in annotations]
    image = {"id": 1, "file_name": "/content/old/a.jpg", "height": 40, "width": 80}
    return {"images": [image], "annotations": listed, "categories": list(categories)}


def test_coco_without_roboflows_group_and_with_cvats_rotation(tmp_path):
    categories = [{"id": 0, "name": "all", "supercategory": "none"}, {"id": 1, "name": "car", "supercategory": "all"}]
    content = coco(
        {"bbox": [15, 5, 10, 20], "attributes": {"rotation": 270}, "area": float("nan")}, categories=categories
    )
    dataset = read("coco", write(tmp_path, {"result.json": content, "notes.json": {}, "images/a.jpg": None}))
    assert (dataset.classes, boxes(dataset.train)) == ({"car": 1}, [("car", 10, 10, 30, 20)])
    assert read("coco", tmp_path, keep_group_category=True).classes == {"all": 0, "car": 1}
    with pytest.raises(InputError, match=r"valid/b\.jpg.*val: none"):
        read("coco", write(tmp_path, {"valid/b.jpg": None}))


def test_coco_masks_from_polygons_and_both_kinds_of_rle(tmp_path):
    noise = np.random.default_rng(0).random(FRAME) < blocks((1, 40, 0, 80, 30)) / 2
    compressed = coco_mask.encode(np.asfortranarray(noise))["counts"].decode()
    annotations = [
        {"category_id": 2, "segmentation": [[12, 12, 15, 12, 15, 14, 12, 14]], "bbox": [12, 12, 3, 2]},
        {"segmentation": [np.ravel(SQUARE).tolist()]},
        {"segmentation": {"size": FRAME, "counts": compressed}},
        {"segmentation": {"size": FRAME, "counts": [0, 5, 3195]}, "iscrowd": 1},
        {"segmentation": [], "bbox": [0, 35, 9, 5]},
    ]
    dataset = read("coco", write(tmp_path, {"a.json": coco(*annotations), "a.jpg": None}), use="masks")
    expected = blocks((1, 10, 10, 30, 20), (2, 12, 12, 15, 14), (1, 0, 0, 1, 5), (255, 0, 35, 9, 40)) + noise
    assert (dataset.masks.classes, mask(dataset).tolist()) == (("background", "car", "tie"), expected.tolist())
    assert found_by_init(tmp_path) == [("coco", "boxes"), ("coco", "masks")]


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ({"size": FRAME, "counts": [5, 5]}, "annotation 1: its run lengths do not add up"),
        ({"size": FRAME[::-1], "counts": [3200]}, "annotation 1: its RLE has the size"),
        ([[0, 0, 1e9, 0, 5, 5]], "an outline that lies far outside"),
        ([[0, 0, 9, 0, 5]], "annotation 1: a polygon should be"),
        ([], "has no segmentation, only boxes"),
    ],
)
def test_a_bad_coco_segmentation_is_named(tmp_path, segmentation, message):
    with pytest.raises(InputError, match=message):
        read("coco", write(tmp_path, {"a.json": coco({"segmentation": segmentation}), "a.jpg": None}), use="masks")


def test_json_that_is_nested_too_deeply_is_refused(tmp_path):
    text = json.dumps(coco({"extra": None})).replace("null", "[" * 100_000 + "]" * 100_000)
    with pytest.raises(InputError, match=r"a\.json is not JSON"):
        read("coco", write(tmp_path, {"a.json": text, "a.jpg": None}))


def test_outlines_and_mask_files_train_as_one_dataset(tmp_path):
    for name in "abc":
        files = {f"drawn/{name}.json": {"shapes": [{"label": "car", "points": SQUARE}]}, f"drawn/{name}.jpg": None}
        write(tmp_path, files | {f"files/{name}.jpg": None, f"files/{name}_mask.png": blocks((1, 0, 0, 9, 9))})
    data = [
        {"format": "labelme", "root": str(tmp_path / "drawn")},
        {"format": "mask_folder", "root": str(tmp_path / "files"), "classes": ["background", "road"]},
    ]
    train = job_of(recipe({"a": task("segmentation", data=data, size=FRAME)})).data["a"].train
    masks = train.read(np.array([0, len(train) - 1]))["mask"]
    assert np.array_equal(masks, [blocks((1, 10, 10, 30, 20)), blocks((2, 0, 0, 9, 9))])


def test_the_real_voc_datasets(real_data):
    blood, raccoons = read("voc", real_data / "bccd"), read("voc", real_data / "raccoon")
    assert (len(blood.train), len(blood.val), list(blood.classes)) == (205, 87, ["Platelets", "RBC", "WBC"])
    assert (len(raccoons.train), sum(map(len, raccoons.train["boxes"]))) == (200, 217)
