"""The user's own task type, format, encoder and Dataset."""

import runpy
import shutil
import tarfile
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import differing, finish, job_of, recipe, rows, start, task, train, weights
from PIL import Image

import raytrain
from raytrain import InputError

PIXELS = torch.randint(256, (12, 3, 20, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
NOTEBOOK = """
import raytrain, torch
from raytrain.tasks.classification.task import Classification

class Squares(torch.utils.data.Dataset):
    classes = ["dark", "light"]
    def __len__(self): return 40
    def __getitem__(self, index): return (torch.rand(3, 32, 32) + index % 2) / 2, index % 2

class Mine(Classification):
    pass

task = {"type": Mine, "data": raytrain.from_torch(Squares(), out="squares"), "size": 32, "batch": 8}
keys = {"steps": 30, "encoder": "test_resnet", "tasks": {"a": task}, "tracking": {"mlflow": False}}
----
print("accuracy", raytrain.train(keys, out="first").metrics["val/a/accuracy"])
----
print("step", raytrain.train(keys, {"steps": 35}, out="first").step)
----
print("label", raytrain.load("first")("squares/train/00000001.png")["a"]["label"])
"""


RELEASED_EXAMPLE = """
import runpy, raytrain
runpy.run_path("pairs.py", run_name="__main__")
assert raytrain.check("recipe.yaml", quiet=True).tasks["depth"].batch
result = raytrain.train("recipe.yaml", ["tracking.mlflow=false"], workers=0, out="run", quiet=True)
assert raytrain.load("run")("scenes/rgb/0.jpg")["depth"]["metres"].shape == (64, 64)
print(result.metrics["val/depth/log_error"])
"""


@pytest.fixture(scope="module")
def depth(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "depth"
    shutil.copytree(Path(__file__).parents[2] / "examples/depth", folder)
    runpy.run_path(str(folder / "pairs.py"), run_name="__main__")
    keys = {"tracking.mlflow": False, "every.checkpoint": 150, "precision": "float32"}
    return folder, train(folder / "run", folder / "recipe.yaml", keys)


def test_the_depth_example_learns_with_mining_resumes_and_exports(depth):
    folder, result = depth
    assert result.metrics["val/depth/log_error"] < 0.15 < 0.3 < rows(result.folder)[0]["train/depth/loss"]
    assert rows(result.folder)[-1]["train/depth/mining_ratio"] > 1.9
    expected = weights(result)
    Path(result.folder, result.weights).unlink()
    assert not differing(weights(raytrain.resume(result.folder, quiet=True)), expected)
    raytrain.export(result.folder, out=folder / "depth.onnx", quiet=True)
    image, truth = (np.asarray(Image.open(folder / "scenes" / each)) for each in ("rgb/0.jpg", "depth/0.png"))
    (metres,) = onnxruntime.InferenceSession(folder / "depth.onnx").run(None, {"images": image[None]})
    assert np.median(np.abs(metres[0] / (truth / 1000) - 1)) < 0.15


def test_the_depth_example_of_the_first_release_still_runs(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/examples-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    code, output, errors = finish(start(program=("-c", RELEASED_EXAMPLE), cwd=tmp_path / "examples/depth"))
    assert code == 0, errors
    assert float(output) < 0.15


@pytest.mark.slow
def test_the_depth_example_is_swept(cluster, depth):
    keys = {"trials": 2, "steps": 4, "tracking.mlflow": False}
    raytrain.tune(depth[0] / "sweep.yaml", keys, out=depth[0] / "sweep", quiet=True)
    assert "tiny:Tiny" in (depth[0] / "sweep/best.yaml").read_text()


def test_only_a_backbone_can_be_named_as_an_encoder():
    with pytest.raises(InputError, match=r"not a subclass of raytrain\.encoders\.backbone\.Backbone"):
        job_of(recipe(encoder={"model": "subprocess:Popen", "options": {"args": "true"}}))


@pytest.mark.parametrize(
    "form", [lambda each: each, lambda each: each / 255, lambda each: each.permute(1, 2, 0).numpy()]
)
def test_a_torch_dataset_keeps_its_pixels_and_labels(tmp_path, form):
    samples = [(form(each), torch.tensor(index % 2)) for index, each in enumerate(PIXELS)]
    data = raytrain.from_torch(samples[:8], samples[8:], out=tmp_path, classes=["a/b", "no"])
    found = job_of(recipe({"a": task("classification", data=data, size=[20, 24])})).data["a"]
    block = found.val.read(np.arange(4))
    assert [found.task.classes[each] for each in block["label"]] == ["a/b", "no"] * 2
    assert np.array_equal(block["image"], PIXELS[8:].permute(0, 2, 3, 1))


def test_a_torch_dataset_of_masks_or_boxes(tmp_path):
    masks = raytrain.from_torch(
        [(each, (each[0] > 99).long()) for each in PIXELS[1:]], [(PIXELS[0], PIXELS[0, 0] > 99)], out=tmp_path / "m"
    )
    boxes = [(each, {"boxes": torch.tensor([[2.0, 3, 10, 15]]), "labels": torch.tensor([7])}) for each in PIXELS]
    tasks = {"segmentation": masks, "detection": raytrain.from_torch(boxes[1:], boxes[:1], out=tmp_path / "b")}
    data = job_of(recipe({kind: task(kind, data=each, size=[20, 24]) for kind, each in tasks.items()})).data
    assert np.array_equal(data["segmentation"].val.read(np.array([0]))["mask"][0], PIXELS[0, 0] > 99)
    assert data["detection"].val.read(np.array([0]))["boxes"].tolist() == [[[2, 3, 10, 15]]]


def test_normalised_images_and_a_folder_in_use_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"train sample 0: .* Leave Normalize"):
        raytrain.from_torch([(PIXELS[0] / 255 - 0.5, 0)], out=tmp_path)
    (tmp_path / "train").mkdir()
    with pytest.raises(InputError, match="holds other files"):
        raytrain.from_torch([(PIXELS[0], 0)], out=tmp_path)


@pytest.mark.slow
def test_a_notebook_trains_twice_on_ray_with_its_own_dataset_and_task(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in NOTEBOOK.split("----")])
    nbclient.NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(each.get("text", "") for cell in notebook.cells for each in cell.outputs)
    assert [each for each in ("accuracy 1.0", "step 35", "label light", "Finished") if each not in printed] == []
