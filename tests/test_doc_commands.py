"""Runs the commands in the docs, page by page, on small real data. Only the model and the length are shrunk."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ENCODER, image_folder, save_image
from typer.testing import CliRunner

from raytrain.cli.main import app
from raytrain.recipe import yaml_text
from raytrain.recipe.loading import load_recipe

ROOT = Path(__file__).parent.parent
SHRUNK = ["steps=2", "tracking.mlflow=false", f"encoder={yaml_text.dump(ENCODER, on_one_line=True).strip()}"]
FEWER = {"road_scenes": ["samples=12", "val_samples=4"], "photos": ["points=20"]}


def commands_of(page):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", page.read_text())
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [words for words in lines if words[0] in ("raytrain", "python")]


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if commands_of(page)]


@pytest.fixture
def users_folder(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("camvid", "kitti_road", "kitti_object", "culane", "flickr8k"):
        Path("data", name).symlink_to(real_data / name)

    def copy(pattern, folder, every=1, source=real_data):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for file in sorted(source.glob(pattern))[::every]:
            shutil.copy(file, folder)

    for folder in ("bounding_box_train", "query", "bounding_box_test"):
        copy(f"market1501/{folder}/0[01]*.jpg", f"data/market1501/{folder}", 4)
    copy("ucf101/ucfTrainTestlist/*", "data/ucf101/ucfTrainTestlist")
    Path("data/ucf101/UCF-101").symlink_to(real_data / "ucf101/UCF-101")
    for file in Path("data/ucf101/ucfTrainTestlist").glob("t*.txt"):
        file.write_text("\n".join(file.read_text().splitlines()[::20]))
    shutil.copy(next(real_data.glob("ucf101/original/*/*.avi")), "clip.mp4")
    copy("flickr8k/Flicker8k_Dataset/*.jpg", "photos", 100)
    copy("oxford_affine/bark/H1to2*", "oxford/bark")
    copy("oxford_affine/bark/img[12]*", "oxford/bark")
    for name, file in zip(("left.jpg", "right.jpg"), Path("photos").iterdir(), strict=False):
        shutil.copy(file, name)
    image_folder(Path("pets"))
    save_image(Path("MOT16/train/street/img1/000001.jpg"))
    Path("MOT16/train/street/det").mkdir()
    Path("MOT16/train/street/det/det.txt").write_text("1,-1,2,2,10,20,1,-1,-1,-1")
    shutil.copytree(ROOT / "examples", "examples")


def shrinking(command, target):
    if command == "tune":
        return [*SHRUNK, "trials=2"]
    if command not in ("train", "check"):
        return []
    tasks = load_recipe(target).tasks
    fewer = [f"tasks.{name}.data.{key}" for name, spec in tasks.items() for key in FEWER.get(spec.data.format, ())]
    return [*SHRUNK, *fewer, "--workers", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_succeed(page, users_folder):
    for name, text in re.findall(r"(?s)```yaml\n# (\S+\.yaml)\n(.*?)```", page.read_text()):
        Path(name).write_text(text)
    for program, *words in commands_of(page):
        if program == "python":
            runpy.run_path(words[0], run_name="__main__")
            continue
        done = CliRunner().invoke(app, [*words, *shrinking(*[*words, ""][:2])], catch_exceptions=False)
        assert done.exit_code == 0, f"{words}: {done.output}"
