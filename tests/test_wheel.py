"""A new user's way from a wheel to a deployed model, in an empty folder and with no file edited."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from PIL import Image

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
EVERYTHING_BY_NAME = """
import raytrain
from raytrain.recipe.loading import load_recipe, load_stages
from raytrain.recipe.sweep import load_sweep

names = raytrain.catalogue(quiet=True)
for name in names["recipes"]:
    load_stages(name)
for name in names["sweeps"]:
    load_sweep(name)
for name in names["datasets"]:
    load_recipe("demo", {"tasks.shape.data": name})
print(raytrain.__file__, *(len(names[kind]) for kind in ("recipes", "sweeps", "datasets")))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment with the wheel in it. Its dependencies are borrowed from this one, so nothing is downloaded."""
    folder = tmp_path_factory.mktemp("installed")
    venv.create(folder, symlinks=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-index", "--no-deps"]
    subprocess.run([*pip, *folder.glob("*.whl")], check=True)
    Path(sysconfig.get_path("purelib", vars={"base": folder}), "borrowed.pth").write_text(site.getsitepackages()[0])

    def run(program, *arguments, cwd):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [folder / "bin" / program, *arguments], cwd=cwd, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_everything_that_ships_loads_by_name_from_the_wheel(installed, tmp_path):
    file, *counts = installed("python", "-c", EVERYTHING_BY_NAME, cwd=tmp_path).split()
    assert not Path(file).is_relative_to(ROOT)
    assert counts == [
        str(len(list((ROOT / folder).glob("*.yaml")))) for folder in ("tasks", "tune_configs", "datasets")
    ]


def test_init_check_train_predict_and_export_on_real_photos(installed, real_data, tmp_path):
    people = {"0002": "Ana María", "0007": "no", "0022": "01"}
    for identity, name in people.items():
        (tmp_path / "my photos" / name).mkdir(parents=True)
        for file in sorted((real_data / "market1501/bounding_box_train").glob(f"{identity}_*"))[:9]:
            shutil.copy(file, tmp_path / "my photos" / name)
    has_weights = huggingface_hub.try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors")
    offline = [] if isinstance(has_weights, str) else ["encoder.pretrained=false"]

    assert "my_photos: classification" in installed("raytrain", "init", "my photos", cwd=tmp_path)
    assert "No mistakes found" in installed("raytrain", "check", "recipe.yaml", *offline, cwd=tmp_path)
    installed("raytrain", "train", "recipe.yaml", *offline, "--out", "runs/first", cwd=tmp_path)
    installed("raytrain", "predict", "runs/first", "my photos", "--out", "found", "--overlays", cwd=tmp_path)
    installed("raytrain", "export", "runs/first", "--out", "model.onnx", cwd=tmp_path)

    found = pq.read_table(tmp_path / "found/predictions.parquet").to_pylist()
    right = [row["name"].partition("/")[0] == row["my_photos/label"] for row in found]
    assert len(right) == 25 and sum(right) >= 23
    images = np.stack([Image.open(row["input"]) for row in found])
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    assert exported == pytest.approx(np.array([row["my_photos/probabilities"] for row in found]), abs=0.05)
