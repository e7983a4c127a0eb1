import pytest
from formats.drawn_files import boxes, images, read, write

from raytrain import InputError

LINE, BOX = "0 0.25 0.375 0.25 0.25", ("car", 10, 10, 30, 20)


def labelled(*paths):
    return {f"{path}.jpg": None for path in paths} | {f"{path.replace('images', 'labels')}.txt": LINE for path in paths}


@pytest.mark.parametrize(
    ("settings", "train", "val"),
    [
        ("path: D:\\old\\set\ntrain: one/images\nval: test/images", ["one/images/a"], ["test/images/c"]),
        ("train: [../one/images, /content/set/two/images]\nval: ../valid/images", ["one/images/a", "two/images/b"], []),
        ("train: lists/mine.txt\nval: set/one", ["two/images/b"], ["one/images/a"]),
        ("train: set/one\nval: set/one", ["one/images/a"], []),
    ],
)
def test_data_yaml_names_the_splits(tmp_path, settings, train, val):
    files = labelled("set/one/images/a", "set/two/images/b", "set/test/images/c")
    write(tmp_path, files | {"data.yaml": f"{settings}\nnames: [car]", "lists/mine.txt": "data/images/b.jpg"})
    assert images(read("yolo", tmp_path)) == [[f"set/{name}.jpg" for name in side] for side in (train, val)]


def test_data_yaml_may_lie_apart_from_the_images(tmp_path):
    settings = "path: ../set\ntrain: images/train\nval: images/val\nnames: [car]"
    write(tmp_path, labelled("set/images/train/a", "set/images/val/a") | {"project/data.yaml": settings})
    dataset = read("yolo", tmp_path / "project")
    assert (images(dataset), boxes(dataset.val)) == (
        [["../set/images/train/a.jpg"], ["../set/images/val/a.jpg"]],
        [BOX],
    )


def test_a_list_keeps_its_order_and_an_empty_validation_folder_is_refused(tmp_path):
    write(tmp_path, labelled("images/a", "images/b") | {"train.txt": "images/b.jpg\nimages/a.jpg"})
    assert images(read("yolo", tmp_path)) == [["images/b.jpg", "images/a.jpg"], []]
    (tmp_path / "valid/images").mkdir(parents=True)
    with pytest.raises(InputError, match="valid is empty"):
        read("yolo", tmp_path)


def test_darknets_lists_and_names(tmp_path):
    files = {"obj.data": "train = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names", "obj.names": "car"}
    write(tmp_path, files | labelled("obj/a", "obj/b") | {"train.txt": "data/obj/a.jpg", "test.txt": "data/obj/b.jpg"})
    dataset = read("yolo", tmp_path)
    assert (images(dataset), boxes(dataset.val)) == ([["obj/a.jpg"], ["obj/b.jpg"]], [BOX])


@pytest.mark.parametrize(
    ("line", "settings", "found", "note"),
    [
        (f"{LINE} 0.9\n{LINE} 0.01", "", [BOX], "Boxes with a confidence, below min_confidence, 0.25, left out: 1"),
        (f"{LINE} 0.9 0.9 0.1 0.1", "kpt_shape: [2, 2]", [BOX], "Lines with keypoints"),
        (f"{LINE} 0.9 0.9 2 0 0 0", "", [BOX], "Lines with keypoints"),
        ("0 0.125 0.25 0.375 0.25 0.375 0.5 0.8", "", [BOX], "Lines read as polygons"),
        ("0 0.9 0.5 0.3 1", "", [("car", 60, 0, 80, 40)], "Boxes cut at their image's edge: 1"),
    ],
)
def test_kinds_of_line(tmp_path, line, settings, found, note):
    dataset = read("yolo", write(tmp_path, {"a.jpg": None, "a.txt": line, "data.yaml": f"names: [car]\n{settings}"}))
    assert boxes(dataset.train) == found
    assert any(said.startswith(note) for said in dataset.notes)


def test_an_image_without_a_label_file_is_background_unless_the_input_is_shared(tmp_path):
    alone = read("yolo", write(tmp_path, labelled("images/a") | {"images/b.jpg": None}))
    assert alone.train["labels"].to_pylist() == [["0"], []]
    assert alone.notes[0].startswith("Images without a label file, trained as background: 1")
    shared = read("yolo", tmp_path, skip_unlabelled=True)
    assert (len(shared.train), shared.unlabelled) == (1, [str(tmp_path / "images/b.jpg")])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"valid/images/b.jpg": None}, r"no label file for any image of a split: .*valid/images/b\.jpg"),
        ({"valid/labels/b.txt": LINE}, r"validation files .* valid/labels/b\.txt"),
        ({"train/images/b.jpg": None, "train/labels/b (1).txt": LINE}, r"no image for .*b \(1\)\.txt, and no label"),
        ({"train/images/a.txt": LINE}, r"images/a\.txt and .*labels/a\.txt could each be"),
        ({"train/labels/a.txt": "0 .7 .7 .2 .2 .65 .7 .75 .7\n" * 9}, r"look like boxes with keypoints.*\[2, 2\]"),
        ({"train/labels/a.txt": f"{LINE} 17"}, "line 1: the last field, 17, should be a confidence"),
        ({"train/labels/a.txt": f"{LINE} 0 0", "data.yaml": "names: [a]\nkpt_shape: [4, 3]"}, "a line has 17 fields"),
    ],
)
def test_doubts_are_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read("yolo", write(tmp_path, labelled("train/images/a") | files))
