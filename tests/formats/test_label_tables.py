"""Classes in a table beside the images, and Hugging Face's Parquet files."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain import InputError, registry

TRAIN = [("train/1.jpg", "Cat"), ("train/2.jpg", "big dog")]
VAL = [("valid/3.jpg", "Cat")]
ONE_HOT = "filename, Cat, big dog, Unlabeled\n"
UNSPLIT = {
    "label first": {"train.csv": "label,path\nCat,train/1.jpg\nbig dog,train/2.jpg"},
    "further column": {"train.csv": "path;source;label\r\ntrain\\1.jpg;a;Cat\r\n\r\ntrain\\2.jpg;b;big dog\r\n;;"},
    "empty last column": {"train.csv": "\ufeffpath,breed,note,\ntrain/1.jpg,Cat,,\ntrain/2.jpg,big dog,,"},
    "pandas": {"train.csv": ",image,label\n0,train/1.jpg,Cat\n1,train/2.jpg,big dog"},
    "bars": {"train.txt": "label|path\nCat|train/1.jpg\nbig dog|train/2.jpg"},
    "comments": {"train.csv": "# made in May, by hand\n\nlabel,path\nCat,train/1.jpg\nbig dog,train/2.jpg"},
    "flags beside a note": {"train.csv": "id,Cat,note,big dog\n1,1,x,0\n2,0,y,1"},
    "ids": {"labels.csv": "id,breed\n1,Cat\n2,big dog", "sample_submission.csv": "id,breed\n1,Cat"},
    "own heading": {"labels.tsv": "breed\tshot\nCat\t1.jpg\nbig dog\t2.jpg"},
    "another machine's paths": {"train.txt": "C:\\pets\\train\\1.jpg Cat\nC:\\pets\\train\\2.jpg big dog"},
    "a row without a label": {"train.csv": "id,label\n1,Cat\n2,big dog\n4,"},
}
SPLIT = {
    "roboflow": {
        "train/_classes.csv": f"{ONE_HOT}1.jpg, 1, 0, 0\n2.jpg, 0, 1, 0\n4.jpg, 0, 0, 1",
        "valid/_classes.csv": f"{ONE_HOT}3.jpg, 1, 0, 0",
    },
    "json lines": {
        "train/metadata.jsonl": '{"file_name": "1.jpg", "label": "Cat"}\r\n\r\n'
        '{"label": "big dog", "file_name": "2.jpg"}',
        "valid/metadata.jsonl": '{"file_name": "3.jpg", "label": "Cat"}',
    },
    "by a column": {"all.csv": "id,label,split\n1,Cat,Train\n3,Cat,validation\n2,big dog,train\n5,Cat,test"},
    "by folders": {"all.csv": "file,label\ntrain/1.jpg,Cat\nvalid/3.jpg,Cat\ntrain/2.jpg,big dog\ntest/1.jpg,Cat"},
}
REFUSED = {
    "id,a,b\n1,x,y": "any of the columns a, b could hold the class",
    "id,a,b\n1,1,1": "single 1 in each row",
    "filename,class,xmin\n1.jpg,Cat,12": "'xmin' is of boxes",
    "id,label\n1,Cat\n1,dog": r"line 3, column 'label': train/1\.jpg has another value in .*line 2",
    "id,label,split\n1,Cat,train\n2,Cat,dev": "line 3: the split 'dev' is none of",
    "id,label,source\n1,,web": "labels no image",
    "id,label\n7,Cat": "names images that are nowhere",
}


def read(root, files, format="image_list", **keys):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(text.encode())
    return registry.format_class(format)(format=format, root=root, **keys).read()


def images(*names):
    return {f"{name}.jpg": "" for name in ("train/1", "train/2", "train/4", "test/1", "test/5", *names)}


def listed(table):
    return [(row["image"], row["label"]) for row in table.to_pylist()]


@pytest.mark.parametrize("way", UNSPLIT)
def test_a_table_names_its_columns_and_images_in_many_ways(tmp_path, way):
    dataset = read(tmp_path, images() | UNSPLIT[way])
    assert (listed(dataset.train), dataset.val) == (TRAIN, None)
    assert list(dataset.unlabelled) == (["4"] if "without" in way else [])


@pytest.mark.parametrize("way", SPLIT)
def test_the_splits_of_tables(tmp_path, way):
    dataset = read(tmp_path, images("valid/3") | SPLIT[way])
    assert (listed(dataset.train), listed(dataset.val)) == (TRAIN, VAL)
    held_out = read(tmp_path, {}, val="none")
    assert (listed(held_out.train), held_out.val, held_out.unfit_keys) == (TRAIN, None, [])


@pytest.mark.parametrize("text", REFUSED, ids=REFUSED.values())
def test_a_table_that_could_be_misread_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=rf"train\.csv.*{REFUSED[text]}"):
        read(tmp_path, images() | {"train.csv": text})


def test_two_tables_or_two_images_are_both_named(tmp_path):
    with pytest.raises(InputError, match=r"could be .*a/1\.jpg or .*b/1\.jpg"):
        read(tmp_path, {"a/1.jpg": "", "b/1.jpg": "", "labels.csv": "id,label\n1,Cat"})
    assert listed(read(tmp_path, {}, images="b").train) == [("b/1.jpg", "Cat")]
    with pytest.raises(InputError, match=r"labels\.csv and .*more\.csv could each be"):
        read(tmp_path, {"more.csv": "id,label\n1,Cat"})


def test_a_validation_folder_without_its_table_is_no_reason_to_hold_out(tmp_path):
    (error,) = read(tmp_path, images("valid/3") | UNSPLIT["pandas"]).unfit_keys
    assert "no table labels the images in" in error and "valid" in error


def write_hub_file(file, labels, image=None):
    features = {"img": {"_type": "Image"}, "kind": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.table({"img": [image or {"bytes": b"1", "path": "1.jpg"}] * len(labels), "kind": labels})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), file)


def test_a_parquet_files_metadata_names_its_columns_and_classes(tmp_path):
    write_hub_file(tmp_path / "train-0.parquet", [1, -1, 0])
    dataset = read(tmp_path, {}, "parquet")
    assert listed(dataset.train) == [("train-0.parquet[img:0:0]", "dog"), ("train-0.parquet[img:0:2]", "cat")]
    assert dataset.unlabelled == ["train-0.parquet[img:0:1]"]
    assert read(tmp_path, {}, "parquet", class_names=False).train["label"].to_pylist() == ["1", "-1", "0"]
    write_hub_file(tmp_path / "train-0.parquet", [1], {"bytes": None, "path": "photos/1.jpg"})
    assert listed(read(tmp_path, {}, "parquet").train) == [("photos/1.jpg", "dog")]
    for labels, error in (([-1], "labels no image"), ([0, 2], "row 2: 'kind' is 2, but 2 classes have names")):
        write_hub_file(tmp_path / "validation-0.parquet", labels)
        with pytest.raises(InputError, match=f"validation-0.parquet.*{error}"):
            read(tmp_path, {}, "parquet")
