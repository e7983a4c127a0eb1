"""A file name that is not UTF-8 is refused by name, wherever a format meets it."""

import sys

import pytest
from helpers import image_folder, recipe, save_image, task, train

import raytrain
from raytrain import InputError, registry
from raytrain.formats.base import FolderFormat

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not store such names")
LATIN = b"caf\xe9".decode(errors="surrogateescape")
REFUSAL = r"the name .*caf\\xe9.* is not UTF-8\. Rename it"
LAYOUTS = [
    ("classification", "image_folder", ["cat/1.png", f"dog/{LATIN}.png"]),
    ("classification", "image_folder", ["cat/1.png", f"{LATIN}/1.png"]),
    ("segmentation", "mask_folder", [f"images/{LATIN}.png", f"masks/{LATIN}.png"]),
    ("detection", "yolo", [f"images/{LATIN}.png", f"labels/{LATIN}.txt"]),
    ("lanes", "culane", [f"a/{LATIN}.png", f"a/{LATIN}.lines.txt"]),
    ("video", "video_folder", [f"run/{LATIN}.mp4"]),
    ("local_features", "photos", [f"train/{LATIN}.png"]),
]


@pytest.mark.parametrize(("kind", "format", "paths"), LAYOUTS)
def test_init_check_and_train_name_the_sample(tmp_path, kind, format, paths):
    root = tmp_path / "data"
    for path in paths:
        save_image(root / path, size=(160, 160), format="PNG")
        if not path.endswith(".png"):
            (root / path).write_text("")
    keys = recipe({"a": task(kind, data={"format": format, "root": root, "skip_unreadable": True})})
    with pytest.raises(InputError, match=REFUSAL):
        raytrain.init(root, out=tmp_path / "recipe.yaml", quiet=True)
    with pytest.raises(InputError, match=REFUSAL):
        raytrain.check(keys, quiet=True)
    with pytest.raises(InputError, match=REFUSAL):
        train(tmp_path / "run", keys)


def test_a_root_of_such_a_name_is_refused(tmp_path):
    with pytest.raises(InputError, match=REFUSAL):
        train(tmp_path / "run", recipe({"a": task("classification", data=image_folder(tmp_path / LATIN, each=2))}))


@pytest.mark.parametrize("format", registry.FORMATS)
def test_no_format_fails_on_such_a_name(tmp_path, format):
    if issubclass(registry.format_class(format), FolderFormat):
        for path in (f"{LATIN}.png", f"{LATIN}/{LATIN}.parquet", f"{LATIN}.json"):
            save_image(tmp_path / path, format="PNG")
        with pytest.raises(InputError):
            raytrain.check(recipe({"a": task("classification", data={"format": format, "root": tmp_path})}), quiet=True)
