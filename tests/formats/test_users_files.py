"""Pictures and lists as people have them, input past the limits, and properties of the parsers."""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import image_folder, job_of, recipe, save_image, task
from hypothesis import given, settings
from hypothesis import strategies as some
from PIL import ExifTags, Image

from raytrain import InputError
from raytrain.data.decoders import NoSuchClass, open_mask, open_rgb
from raytrain.formats import culane, flickr, kitti_object, list_file, tusimple, video_list, yolo
from raytrain.formats.labels.remarks import Remarks
from raytrain.recipe import yaml_text
from raytrain.recipe.loading import load_recipe
from raytrain.storage import StoragePath

seeded = settings(derandomize=True, database=None, max_examples=80, deadline=None)
WORDS = some.text("abcé中_-09", min_size=1, max_size=6)
PHRASES = some.lists(WORDS, min_size=1, max_size=3).map(" ".join)
TRICKY = some.sampled_from(["no", "01", "1e-3", "~", "0x1F", "1_0", "<<", "2024-01-02", "a: b", "#", "1:30", ""])
SCALARS = some.none() | some.booleans() | some.integers() | some.floats(allow_nan=False) | TRICKY | PHRASES
VALUES = some.recursive(
    SCALARS, lambda inner: some.lists(inner) | some.dictionaries(TRICKY | WORDS, inner), max_leaves=8
)
PIECES = [
    "a.jpg",
    "b/c.mp4",
    "Car",
    "0",
    "1",
    "-2.5",
    "1e9",
    "nan",
    " ",
    "\t",
    ",",
    ";",
    "|",
    '"',
    "\n",
    "\r\n",
    "#",
    "\\",
]
PIECES += ["{", "}", "[", "]", ":", '"lanes"', "\0", "&a ", "*a", "- ", "!!int ", "=", "tasks", "."]
JUMBLES = some.lists(some.sampled_from(PIECES), max_size=25).map("".join)
READERS = {
    "image list": lambda file: list_file.read_list(file.parent, file, "label"),
    "video list": lambda file: video_list._listed(file.parent, file),
    "lane list": culane.read_entries,
    "lane points": culane.read_lanes,
    "tusimple": lambda file: list(tusimple.read_records(file)),
    "captions": flickr.read_captions,
    "kitti": lambda file: list(kitti_object.read_lines(file)),
    "yolo": lambda file: list(yolo._Lines(["a"], 0, 0.25, Remarks()).boxes(file, (9, 9))),
    "recipe": lambda file: load_recipe(file.path),
}
CAPPED = """
import pathlib, resource, sys, raytrain
from raytrain.data.decoders import UNREADABLE, ImageDecoder
from raytrain.data.samples import load
from raytrain.formats.list_file import read_list
from raytrain.recipe.loading import load_recipe
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

folder = StoragePath.parse(sys.argv[1])
read_list(folder, folder / "small.txt", "label")  # starts pyarrow's threads
used = int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (100 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
readers = {
    "png": lambda name: ImageDecoder((8, 8))(load(folder, name)),
    "yaml": lambda name: load_recipe((folder / name).path),
    "txt": lambda name: read_list(folder, folder / name, "label"),
    "json": lambda name: (folder / name).read_text(),
}
for name in sys.argv[2:]:
    try:
        readers[name.partition(".")[2]](name)
    except (raytrain.InputError, *UNREADABLE) as error:
        print(error)
"""


def encoded(image, format="PNG"):
    image.save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def read_as(reader, text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.txt").write_bytes(text.encode())
        return reader(StoragePath.parse(folder) / "train.txt")


@pytest.fixture
def turned(tmp_path):
    """Photos that a camera stored on their side. Upright they are 40 wide, and white in the top left quarter."""
    upright, tags = np.zeros((20, 40), np.uint8), Image.Exif()
    upright[:10, :20], tags[ExifTags.Base.Orientation] = 255, 6
    for folder in ("images", "labels", "masks"):
        (tmp_path / folder).mkdir()
    for name in ("é 1", "2"):
        Image.fromarray(np.rot90(upright)).save(tmp_path / f"images/{name}.JPG", exif=tags, quality=95)
        Image.fromarray(upright[::2, ::2]).save(tmp_path / f"masks/{name}.png")
        (tmp_path / f"labels/{name}.txt").write_text("0 0.25 0.25 0.5 0.5")
    return tmp_path


def test_labels_stay_on_the_object_under_exif_rotation(turned):
    formats = {"segmentation": "mask_folder", "detection": "yolo"}
    tasks = {kind: task(kind, data={"format": name, "root": turned}, size=[20, 40]) for kind, name in formats.items()}
    masked, boxed = (data.train.read(np.array([0])) for data in job_of(recipe(tasks)).data.values())
    assert np.array_equal(masked["image"][0, ..., 0] > 127, masked["mask"][0])
    assert boxed["boxes"].tolist() == [[[0, 0, 20, 10]]] and boxed["image"][0, :10, :20].min() > 200


def test_a_mask_drawn_on_the_stored_pixels_is_refused(turned):
    Image.open(turned / "masks/2.png").rotate(90, expand=True).save(turned / "masks/2.png")
    with pytest.raises(InputError, match=r"masks/2\.png is 10 wide and 20 high.*EXIF"):
        job_of(recipe({"a": task("segmentation", data={"format": "mask_folder", "root": turned})}))


@pytest.mark.parametrize(
    ("palette", "expected"),
    [([255] * 3 + [0] * 3, [255, 0]), ([2] * 3 + [1] * 3, [2, 1]), ([0, 0, 0, 128, 0, 0], [0, 1])],
)
def test_a_palette_of_greys_means_its_greys_and_one_of_colours_its_indices(palette, expected):
    mask = Image.fromarray(np.array([[0, 1]], np.uint8))
    mask.putpalette(palette)
    assert np.asarray(open_mask(encoded(mask), by_colour=False)).tolist() == [expected]


def test_pixels_that_would_be_misread_are_refused():
    with pytest.raises(NoSuchClass, match="only in its transparency"):
        open_mask(encoded(Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8))), by_colour=False)
    for values in (np.full((2, 2), 0.5, np.float32), np.full((2, 2), 1 << 20, np.int32)):
        with pytest.raises(ValueError, match="floats or 32 bits"):
            open_rgb(encoded(Image.fromarray(values), "TIFF"))


@pytest.mark.parametrize(("link", "target"), [("cat/again", ".."), ("cat/gone.png", "nowhere.png")])
def test_a_link_in_a_circle_or_to_nothing_is_named(tmp_path, link, target):
    data = image_folder(tmp_path)
    (tmp_path / link).symlink_to(target)
    with pytest.raises(InputError, match=link):
        job_of(recipe({"a": task("classification", data=data)}))


def test_classes_called_no_and_01_stay_text(tmp_path):
    for name in "12":
        save_image(tmp_path / f"images/{name}.png")
        (tmp_path / f"images/{name}.txt").write_text("0 0.5 0.5 0.2 0.2\n1 0.5 0.5 0.4 0.4")
    (tmp_path / "data.yaml").write_text("names: [no, 01, 1.10, true, null]")
    job = job_of(recipe({"a": task("detection", data={"format": "yolo", "root": tmp_path})}))
    assert job.tasks["a"].classes == ["no", "01", "1.10", "true", "null"]


def labelled(folder, lines, **keys):
    for number in range(len(lines)):
        save_image(folder / f"{number}.png")
    (folder / "train.txt").write_text("\n".join(line.format(f"{at}.png") for at, line in enumerate(lines)))
    return job_of(recipe({"a": task("classification", data={"format": "image_list", "root": folder, **keys})}))


@pytest.mark.parametrize(
    ("lines", "classes"),
    [
        (["{},2.0", "{},2", "{},10.0"], ["2", "10"]),
        (["{},e\u0301t", "{},\u00e9t", "{},a", "{},A"], ["A", "a", "\u00e9t"]),
        (['"{} 1"', "{} 1,", "{} 2;"], ["1", "2"]),
    ],
)
def test_spellings_of_one_label_are_one_class(tmp_path, lines, classes):
    assert labelled(tmp_path, lines).tasks["a"].classes == classes


@pytest.mark.parametrize("slip", ["Cat", "cat.", "#N/A", "nan", "#DIV/0!"])
def test_a_label_that_looks_like_a_slip_is_named(tmp_path, slip):
    lines = ["{},cat", "{},cat", "{}," + slip]
    with pytest.raises(InputError, match=r"2\.png\) looks? like"):
        labelled(tmp_path, lines)
    assert slip in labelled(tmp_path, lines, exact_labels=True).tasks["a"].classes


def test_a_stray_word_among_numbered_labels_is_named(tmp_path):
    with pytest.raises(InputError, match=r"'1o' \(of .*2\.png\) is the only one"):
        labelled(tmp_path, ["{},1", "{},2", "{},1o"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_input_past_the_limits_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    (tmp_path / "small.txt").write_text("a.png cat")
    Image.new("1", (10_000, 9_000)).save(tmp_path / "wide.png")
    Image.new("1", (20_000, 10_000)).save(tmp_path / "wider.png")
    for name in ("long.png", "long.txt", "long.json", "long.yaml"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(5 << 30)
    (tmp_path / "deep.yaml").write_text("a: " + "[" * 100_000)
    laughs = [f"a{at}: &a{at} [{', '.join([f'*a{at - 1}'] * 9)}]" for at in range(1, 20)]
    (tmp_path / "laughs.yaml").write_text("\n".join(["a0: &a0 x", *laughs]))
    causes = {"wide.png": "80,000,000 pixels", "wider.png": "80,000,000 pixels", "long.png": "limit is 1 GB"}
    causes |= {"long.txt": "limit is 4 GB", "long.json": "limit is 4 GB", "long.yaml": "1,000,000 characters"}
    causes |= {"deep.yaml": "32 deep", "laughs.yaml": "aliases expand"}
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path, *causes], capture_output=True, text=True, check=True)
    assert [cause in line for cause, line in zip(causes.values(), done.stdout.splitlines(), strict=True)] == [True] * 8


@seeded
@given(VALUES)
def test_written_yaml_reads_back_here_and_elsewhere(value):
    text = yaml_text.dump([value])
    assert yaml_text.parse(text, "text") == yaml.safe_load(text) == [value]


@seeded
@given(
    some.lists(some.tuples(PHRASES, PHRASES), min_size=1, max_size=4),
    some.sampled_from([" ", "\t", ",", ";", "|", ", "]),
    some.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    some.sampled_from(["", '"']),
    some.sampled_from(["", "\ufeff", "path,label\n"]),
)
def test_a_list_reads_back_however_it_was_saved(entries, separator, end, quote, start):
    lines = [f"{quote}x\\{name}.JPG{quote}{separator}{quote}{label}{quote}" for name, label in entries]
    table = read_as(READERS["image list"], start + end.join(lines))
    assert table.to_pylist() == [{"image": f"x/{name}.JPG", "label": label} for name, label in entries]


@seeded
@given(some.lists(some.lists(some.tuples(*[some.floats(-999, 9999)] * 2), min_size=1)), some.sampled_from(" \t,;"))
def test_lane_points_read_back(lanes, separator):
    text = "\r\n".join(separator.join(repr(value) for point in lane for value in point) for lane in lanes)
    assert [points.tolist() for points in read_as(culane.read_lanes, text)] == [[*map(list, lane)] for lane in lanes]


@pytest.mark.parametrize("reader", READERS)
@seeded
@given(text=JUMBLES)
def test_a_jumble_is_read_or_refused_by_name(reader, text):
    try:
        read_as(READERS[reader], text)
    except InputError as error:
        assert "train.txt" in str(error)
