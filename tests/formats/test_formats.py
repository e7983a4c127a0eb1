import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import image_folder, job_of, recipe, save_image, task
from PIL import Image

import raytrain
from raytrain import InputError, registry


def read(format, root, **keys):
    return registry.format_class(format)(format=format, root=str(root), **keys).read()


def listed(table):
    return [(row["image"], row["label"]) for row in table.to_pylist()]


def data_of(kind, data, **keys):
    return job_of(recipe({"a": task(kind, data=data, **keys)})).data["a"]


def check(kind, data, **keys):
    return raytrain.check(recipe({"a": task(kind, data=data, **keys)}), quiet=True).tasks["a"]


def test_image_folder_ignores_stray_files_and_follows_links(tmp_path):
    root = tmp_path / "pets"
    for name in ("cat/é a.PNG", "cat/old/b.jpeg", "train/c.jpg", ".ipynb_checkpoints/d.jpg", "__MACOSX/cat/e.jpg"):
        save_image(root / name)
    for name in ("cat/Thumbs.db", "cat/._é a.PNG", ".DS_Store", "notes.txt"):
        (root / name).write_text("stray")
    save_image(tmp_path / "elsewhere/f.jpg")
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    expected = [("cat/old/b.jpeg", "cat"), ("cat/é a.PNG", "cat"), ("dog/f.jpg", "dog"), ("train/c.jpg", "train")]
    assert listed(read("image_folder", root).train) == expected


def test_image_folder_with_splits(tmp_path):
    image_folder(tmp_path / "Train", ("2", "10"))
    for number in (50, 51):
        save_image(tmp_path / f"valid/10/{number}.png", number)
    data = data_of("classification", {"format": "image_folder", "root": tmp_path})
    assert (data.task.classes, len(data.train), data.val.table["label"].to_pylist()) == (["2", "10"], 12, [1, 1])
    save_image(tmp_path / "valid/3/52.png", 52)
    with pytest.raises(InputError, match="classes that the training split lacks: 3"):
        check("classification", {"format": "image_folder", "root": tmp_path})


def test_a_held_out_split_is_seeded_and_takes_from_every_class(tmp_path):
    keys = image_folder(tmp_path, ("a", "b", "c"), each=10) | {"val_fraction": 0.2, "hold_out": "shuffled"}
    first, again, other = (data_of("classification", keys | {"split_seed": seed}) for seed in (0, 0, 1))
    assert first.val.table["label"].to_pylist() == [0, 0, 1, 1, 2, 2]
    assert len(set(first.train.table["image"]) | set(first.val.table["image"])) == 30 == len(first.train) + 6
    assert first.val.table == again.val.table != other.val.table


def test_embeddings_hold_out_whole_identities(tmp_path):
    data = data_of("embedding", image_folder(tmp_path, [f"p{n}" for n in range(30)], each=2))
    train, val = (
        {path.split("/")[-2] for path in split.table["image"].to_pylist()} for split in (data.train, data.val)
    )
    assert (len(train | val), train & val) == (30, set())
    assert 2 <= len(val) <= 6


def test_fewer_identities_than_a_batch_needs(tmp_path):
    with pytest.raises(InputError, match=r"tasks\.a: .* needs 16 identities .* but the training split has 3 "):
        check("embedding", image_folder(tmp_path, "abcde", each=2), batch=64)


@pytest.mark.parametrize(
    "text",
    [
        "pets/a b.png big cat\npets/c.png dog",
        "\ufeffpets\\a b.png\tbig cat\r\n\r\n# note\r\n./pets/c.png\tdog\r\n",
        'image,label\n"pets/a b.png","big cat"\npets/c.png,dog\n,\n',
        "Path;Class\rpets/a b.png ; big cat;\rpets/c.png;dog\r",
        "big cat,pets/a b.png\ndog,pets/c.png\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "train.txt").write_bytes(text.encode())
    assert listed(read("image_list", tmp_path).train) == [("pets/a b.png", "big cat"), ("pets/c.png", "dog")]


@pytest.mark.parametrize("line", ["b.png", "b.png,cat,dog", "nonsense"])
def test_a_bad_list_line_is_named(tmp_path, line):
    (tmp_path / "train.txt").write_text(f"a.png cat\n{line}\n")
    with pytest.raises(InputError, match=r"train\.txt, line 2"):
        read("image_list", tmp_path)


def test_a_listed_file_that_is_missing_is_named(tmp_path):
    image_folder(tmp_path)
    (tmp_path / "train.txt").write_text("cat/0.png a\ncat/1.png a\ndog/6.png b\ndog/gone.png b\n")
    with pytest.raises(InputError, match=r"dog/gone\.png: no such file"):
        check("classification", {"format": "image_list", "root": tmp_path})


@pytest.mark.parametrize("kind", ["paths", "bytes", "struct"])
def test_parquet(tmp_path, kind):
    pixels = [save_image(tmp_path / f"{index}.png", index, (48, 48)) for index in range(5)]
    content = [(tmp_path / f"{index}.png").read_bytes() for index in range(5)]
    images = {"paths": [f"{n}.png" for n in range(5)], "bytes": content, "struct": [{"bytes": c} for c in content]}[
        kind
    ]
    for name in ("train-0.parquet", "validation-0.parquet", "test-0.parquet"):
        pq.write_table(pa.table({"Image": images, "label": [10, 2, 2, 10, 2]}), tmp_path / name, row_group_size=2)
    data = data_of("classification", {"format": "parquet", "root": tmp_path, "val": "validation"})
    block = data.train.read(np.array([4, 0, 3]))
    assert (len(data.train), len(data.val), block["label"].tolist()) == (5, 5, [0, 1, 1])
    assert np.array_equal(block["image"], [pixels[4], pixels[0], pixels[3]])
    with pytest.raises(InputError, match=r"no column 'labels'.*did you mean 'label'"):
        read("parquet", tmp_path, label_column="labels")


def mask_folder(root, mask, **keys):
    (root / "masks").mkdir()
    for index in range(3):
        save_image(root / f"images/{index}.jpg", index)
        mask.save(root / f"masks/{index}_mask.png")
    return {"format": "mask_folder", "root": root, **keys}


def stripes(*values):
    return Image.fromarray(np.array([values] * 2, np.uint8))


def with_palette(mask):
    mask.putpalette([200, 10, 10, 10, 200, 10, 10, 10, 200] + [255] * 759)
    return mask


@pytest.mark.parametrize(
    ("mask", "keys", "classes", "expected"),
    [
        (stripes(0, 1, 2, 255), {}, ["0", "1", "2"], [0, 1, 2, 255]),
        (stripes(0, 1, 2, 255).convert("RGB"), {"classes": 3}, ["0", "1", "2"], [0, 1, 2, 255]),
        (with_palette(stripes(0, 1, 2, 255)), {"classes": ["a", "b", "c"]}, ["a", "b", "c"], [0, 1, 2, 255]),
        (stripes(0, 255, 255, 0), {}, ["0", "255"], [0, 1, 1, 0]),
        (stripes(0, 255, 255, 0).convert("1"), {"classes": ["sky", "bird"]}, ["sky", "bird"], [0, 1, 1, 0]),
        (stripes(0, 1, 255, 0), {"classes": 2}, ["0", "1"], [0, 1, 255, 0]),
        (stripes(7, 90, 3, 7), {"classes": {"a": 90, "b": 7}, "ignore": 3}, ["a", "b"], [1, 0, 255, 1]),
        (
            stripes([9, 0, 0], [0, 9, 0], [0, 0, 0], [9, 0, 0]),
            {"classes": {"a": [9, 0, 0], "b": [0, 9, 0]}, "ignore": [[0, 0, 0]]},
            ["a", "b"],
            [0, 1, 255, 0],
        ),
    ],
)
def test_masks_as_people_save_them(tmp_path, mask, keys, classes, expected):
    data = data_of("segmentation", mask_folder(tmp_path, mask, **keys))
    assert list(data.task.classes) == classes
    assert data.train.read(np.array([0]))["mask"][0, 0, ::12].tolist() == expected


@pytest.mark.parametrize("keys", [{}, {"classes": 2}, {"classes": 2, "skip_unreadable": True}])
def test_a_mask_value_that_is_no_class_is_named_even_if_resizing_would_drop_it(tmp_path, keys):
    data, stray = mask_folder(tmp_path, stripes(0, 1), **keys), np.zeros((500, 500), np.uint8)
    stray[0, 0] = 7
    Image.fromarray(stray).save(tmp_path / "masks/1_mask.png")
    with pytest.raises(InputError, match=r"1_mask\.png: the mask holds 7, which is no class"):
        check("segmentation", data)


def test_an_image_without_a_mask_is_named(tmp_path):
    data = mask_folder(tmp_path, stripes(0, 1))
    save_image(tmp_path / "images/lone.jpg")
    with pytest.raises(InputError, match=r"no mask for .*lone\.jpg"):
        check("segmentation", data)


@pytest.mark.parametrize(
    "format", sorted(set(registry.FORMATS) - {"shapes", "moving_shapes", "road_scenes", "textures"})
)
def test_a_wrong_folder_says_what_was_expected(tmp_path, format):
    (tmp_path / "something.txt").touch()
    with pytest.raises(InputError, match=rf"not in the {format} layout: expected .*, found something\.txt"):
        read(format, tmp_path)
    with pytest.raises(InputError, match="nowhere is not a folder"):
        read(format, tmp_path / "nowhere")


def test_a_format_that_cannot_feed_the_task(tmp_path):
    with pytest.raises(InputError, match="segmentation needs each sample's mask"):
        check("segmentation", image_folder(tmp_path))


def test_unreadable_images_stop_the_run_unless_they_may_be_skipped(tmp_path, capsys):
    data = image_folder(tmp_path)
    (tmp_path / "cat/empty.jpg").touch()
    save_image(tmp_path / "dog/cut.jpg")
    (tmp_path / "dog/cut.jpg").write_bytes((tmp_path / "dog/cut.jpg").read_bytes()[:700])
    with pytest.raises(InputError, match=r"(?s)(?=.*cat/empty\.jpg)(?=.*dog/cut\.jpg).*skip_unreadable"):
        check("classification", data)
    skipping = data_of("classification", data | {"skip_unreadable": True})
    printed = capsys.readouterr().out
    assert len(skipping.train) + len(skipping.val) == 12
    assert "cat/empty.jpg" in printed
    assert "dog/cut.jpg" in printed


def test_real_market1501(real_data):
    dataset = read("market1501", real_data / "market1501")
    assert (len(dataset.train), len(set(dataset.train["label"].to_pylist()))) == (8746, 506)
    assert (sum(dataset.val["is_query"].to_pylist()), len(dataset.val)) == (1652, 1652 + 8131 - 955)
    assert dataset.val["label"].to_pylist().count("0000") == 700


def test_real_kitti_road(real_data):
    data = data_of("segmentation", {"format": "kitti_road", "root": real_data / "kitti_road"}, size=[375, 1242])
    assert (len(data.train), len(data.val)) == (192, 39)
    for row in range(0, 39, 6):
        with (data.val.reader.root / data.val.table["mask"][row].as_py()).open() as file:
            colours = np.asarray(Image.open(io.BytesIO(file.read())).convert("RGB").resize((1242, 375), 0))
        expected = np.where(colours[..., 0] > 0, colours[..., 2] > 0, 255)  # the development kit's rule
        assert np.array_equal(data.val.read(np.array([row]))["mask"][0], expected)
