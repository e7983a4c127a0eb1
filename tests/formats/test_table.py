"""The format `table` gives the same cells however a file was saved, or says where it cannot."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import save_image

import raytrain
from raytrain import InputError
from raytrain.data import samples
from raytrain.formats import table_file
from raytrain.formats.table import Table

CLEAN = "image,hat,colour\na/1.png,1,dark red\na/2.png,,blue\n"
ROWS = [
    {"image": "a/1.png", "attribute:hat": "1", "attribute:colour": "dark red"},
    {"image": "a/2.png", "attribute:hat": None, "attribute:colour": "blue"},
]
SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "header": CLEAN.replace("image,hat,colour", "FileName, Hat ,COLOUR"),
    "blank rows": "\n,,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "unlabelled row": CLEAN + "a/3.png,,NA\n",
    "missing values": CLEAN.replace(",,", ",#N/A,"),
    "pandas": ",image,hat,colour\n0,a/1.png,1,dark red\n1,a/2.png,nan,blue\n",
    "quotes": '"image","hat","colour"\n"./a/1.png","1","dark\nred"\n"a/2.png","", "blue"',
    "spare cells": CLEAN.replace("\n", ",,\n"),
    "repeated row": CLEAN + "a/1.png,1,dark red\n",
}
REFUSED = {
    CLEAN + "a/3.png,1\n": "line 4: it has 2 cells, and the header 3",
    CLEAN + "\na/3.png,0,5,red\n": "line 5: it has 4 cells",
    CLEAN + 'a/3.png,1,"red\n': "line 4: .* quotes",
    CLEAN + ",1,red\n": "line 4, column 'image': it is empty",
    CLEAN + "a/2.png,1,blue\n": r"line 4, column 'hat': a/2.png has another value in .*line 3",
    "My labels\n" + CLEAN: "line 1: expected a header with the column 'image'",
    CLEAN.replace("colour", "Hat"): "'hat' twice",
    CLEAN.replace("hat", ""): "line 2, column 2: it has a value, but no heading",
    "image,hat\n": "labels no image",
    "image\na/1.png\n": "no column beside the images",
    "": "expected a header",
    "image" + ",a" * 2000: "2,001 columns, and the limit is 2,000",
}


def read(root, **keys):
    return Table(format="table", root=root, **keys).read()


def rows_of(table):
    return table.drop_columns("place").to_pylist()


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it(tmp_path, way):
    (tmp_path / "train.csv").write_bytes(SAVED[way].encode())
    assert rows_of(read(tmp_path).train) == ROWS


@pytest.mark.parametrize("text", REFUSED, ids=REFUSED.values())
def test_a_mistake_is_named(tmp_path, text):
    (tmp_path / "train.csv").write_text(text)
    with pytest.raises(InputError, match=rf"train\.csv.*{REFUSED[text]}"):
        read(tmp_path)


def test_limits_are_refused(tmp_path, monkeypatch):
    with open(tmp_path / "train.csv", "wb") as sparse:
        sparse.truncate(table_file.MAX_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 1 GB"):
        read(tmp_path)
    monkeypatch.setattr(table_file, "MAX_CELLS", 5)
    (tmp_path / "train.csv").write_text(CLEAN)
    with pytest.raises(InputError, match="limit of 5 cells"):
        read(tmp_path)


def test_keys_name_the_images_and_keep_missing_values_as_text(tmp_path):
    (tmp_path / "all.tsv").write_text("region, or sea\tShot\nNA\t1.png\n")
    dataset = read(tmp_path / "all.tsv", image_column="shot", images="../photos", exact_labels=True)
    assert rows_of(dataset.train) == [{"image": "../photos/1.png", "attribute:region, or sea": "NA"}]


def test_parquet_with_images_and_typed_columns(tmp_path):
    columns = {"image": [b"one", b"two"], "hat": [True, None], "age": [float("nan"), 2.5], "tags": [["a,b", "c"], []]}
    pq.write_table(pa.table(columns), tmp_path / "train.parquet")
    dataset = read(tmp_path)
    assert [samples.load(dataset.root, image) for image in dataset.train["image"].to_pylist()] == columns["image"]
    cells = [dataset.train[f"attribute:{name}"].to_pylist() for name in ("hat", "age", "tags")]
    assert cells == [["true", None], [None, "2.5"], ['["a,b", "c"]', "[]"]]


def test_init_finds_a_table_beside_other_labels_when_asked(tmp_path):
    for path in ("a/1.png", "a/2.png", "images/1.png", "masks/1.png"):
        save_image(tmp_path / "data" / path)
    (tmp_path / "data/train.csv").write_text(CLEAN.replace(",,", ",0,"))
    raytrain.init(tmp_path / "data", out=tmp_path / "recipe.yaml", type="attributes", quiet=True)
    (task,) = yaml.safe_load((tmp_path / "recipe.yaml").read_text())["tasks"].values()
    assert (task["type"], task["data"]) == ("attributes", {"format": "table", "root": "data"})
