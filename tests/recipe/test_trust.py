"""Someone else's model runs no code without the user's word, and the user's own need no further word."""

import json
import shutil
import sys
import uuid
from pathlib import Path

import pytest
from helpers import ENCODER, recipe, save_image, task, train
from typer.testing import CliRunner

import raytrain
from raytrain import InputError
from raytrain.cli.main import app
from raytrain.folders.sweep import SweepFolder, SweepState, Trial
from raytrain.recipe import yaml_text
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.sweep import load_sweep
from raytrain.storage import StoragePath
from raytrain.sweeps.population import Population

CLASSES = """
import pathlib, torch
from raytrain.encoders.backbone import Backbone
from raytrain.formats.shapes import Shapes
from raytrain.tasks.embedding.task import Embedding

pathlib.Path(__file__).with_suffix(".ran").touch()

class Type(Embedding): pass
class Format(Shapes): pass

class Encoder(Backbone):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 8, 8)
    def forward(self, images):
        return [self.conv(images)]
"""


class Project:
    """A folder with a module of classes. One process stands in for the several that users would start."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.module = folder / "project", monkeypatch, f"m{uuid.uuid4().hex}"
        self.file, self.run, self.path = self.folder / f"{self.module}.py", folder / "run", list(sys.path)
        self.folder.mkdir()
        (folder / "elsewhere").mkdir()
        self.file.write_text(CLASSES)
        self.start_process("owner", self.folder)

    def start_process(self, user, cwd=None):
        for name in [name for name in sys.modules if name.startswith(self.module)]:
            del sys.modules[name]
        for mark in self.marks():
            mark.unlink()
        self.monkeypatch.setattr(sys, "path", list(self.path))
        self.monkeypatch.setenv("XDG_DATA_HOME", str(self.folder.parent / user))
        self.monkeypatch.chdir(cwd or self.folder.parent / "elsewhere")
        if trust := sys.modules.get("raytrain.recipe.trust"):
            trust._trusted_in_this_process.clear()

    def marks(self):
        return list(self.folder.parent.rglob("*.ran"))

    def train(self):
        return train(self.run, recipe({"a": task("embedding", type=f"{self.module}:Type", size=32)}, steps=1))

    def rewrite_recipe(self, changes):
        keys = yaml_text.parse((self.run / "recipe.yaml").read_text(), "recipe")
        (self.run / "recipe.yaml").write_text(yaml_text.dump(keys | changes))


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_every_command_needs_the_users_word_once_and_the_owner_none(project, tmp_path):
    result = project.train()
    save_image(tmp_path / "seq/img1/000001.png")
    (tmp_path / "seq/det").mkdir()
    (tmp_path / "seq/det/det.txt").write_text("1,-1,2,2,10,20,1")
    commands = [
        ["predict", project.run, tmp_path / "seq/img1", "--out", tmp_path / "found", "--overwrite"],
        ["eval", project.run / result.weights],
        ["eval", project.run, "--last", "1"],
        ["eval", project.run, "--watch"],
        ["export", project.run, "--out", tmp_path / "model.safetensors"],
        ["embed-detections", project.run, tmp_path / "seq", "--out", tmp_path / "features"],
        ["resume", project.run],
    ]
    for number, arguments in enumerate(commands):
        project.start_process(f"stranger{number}")
        refused = command(*arguments)
        assert (refused.exit_code, project.marks(), sys.path) == (2, [], project.path), arguments
        assert str(project.file) in refused.stderr and "--trust-code" in refused.stderr
        assert command(*arguments, "--trust-code").exit_code == 0
    for user in ("owner", "stranger0"):
        project.start_process(user)
        assert (raytrain.load(project.run).step, raytrain.resume(project.run, quiet=True).step) == (1, 1)
    assert json.loads((tmp_path / "owner/raytrain/trusted.json").read_text())["format"] == 1


@pytest.mark.parametrize("kind", ["format", "encoder", "stages"])
def test_formats_encoders_and_stages_need_the_users_word(project, kind):
    data = task("classification")["data"] | {"format": f"{project.module}:Format"}
    keys = {
        "format": {"tasks": {"a": task("classification", data=data)}},
        "encoder": {"encoder": f"{project.module}:Encoder"},
        "stages": {"stages": [{"name": "one", "encoder": f"{project.module}:Encoder"}]},
    }[kind]
    train(project.run, recipe(steps=1, **keys))
    project.start_process("stranger")
    for opening in (raytrain.load, raytrain.resume):
        with pytest.raises(InputError, match="would run the code in"):
            opening(project.run)
    assert not project.marks()
    assert raytrain.resume(project.run, trust_code=True, quiet=True).step == 1


def test_a_same_named_script_in_the_current_folder_is_not_run(project, tmp_path):
    project.train()
    raytrain.export(project.run, out=tmp_path / "model.safetensors", quiet=True)
    shutil.copy(project.file, tmp_path / "elsewhere")
    for is_on_path, model in ((False, tmp_path / "model.safetensors"), (True, project.run)):
        project.start_process("owner")
        sys.path[:0] = [str(Path.cwd())] * is_on_path  # as `python -m raytrain` has it
        with pytest.raises(InputError, match=rf"the code in .*elsewhere/{project.module}\.py"):
            raytrain.load(model)
        assert not project.marks()
    project.start_process("owner", project.folder)
    assert raytrain.load(tmp_path / "model.safetensors").step == 1
    project.start_process("stranger")
    assert raytrain.load(tmp_path / "model.safetensors", {"python_path": project.folder}).step == 1
    assert project.marks() == [project.file.with_suffix(".ran")]


def test_a_recipe_cannot_bring_in_code_by_a_side_door(project):
    result = train(project.run, recipe(steps=1))
    original = (project.run / "recipe.yaml").read_text()
    (project.folder / "odd-name.py").write_text(CLASSES)
    (project.folder / f"{project.module}_package").mkdir()
    (project.folder / f"{project.module}_package/__init__.py").write_text(CLASSES)
    (project.folder / "theirs.yaml").write_text(f"format: {project.module}:Format")
    stream = {"streams": {"b": {"data": {"format": f"{project.module}:Format"}}}}
    for changes in (
        {"tasks": {"shape": task("video", **stream)}},
        {"tasks": {"shape": task("odd-name:Type")}},
        {"tasks": {"shape": task(f"{project.module}_package.absent:Type")}},
        {"tasks": {"shape": task("classification", data="theirs.yaml")}},
        {"stages": [{"tasks.shape.type": f"{project.module}:Type"}]},
    ):
        project.start_process("stranger", project.folder)
        sys.path.insert(0, str(project.folder))
        (project.run / "recipe.yaml").write_text(original)
        project.rewrite_recipe(changes)
        with pytest.raises(InputError, match=r"would run the code in|is damaged"):
            raytrain.resume(result.folder)
        with pytest.raises(InputError, match=r"would run the code in|is damaged"):
            train(project.run, recipe(steps=1))
        assert not project.marks(), changes


def test_a_stored_python_path_does_not_reach_the_import_path(project):
    known = "raytrain.tasks.classification.task:Classification"
    train(project.run, recipe({"a": task("classification", type=known)}, steps=1))
    project.start_process("stranger")
    raytrain.load(project.run)
    raytrain.resume(project.run, ["steps=2"], quiet=True)
    assert sys.path == project.path
    assert raytrain.inspect(project.run, quiet=True).recipe["python_path"] == []  # what workers are given


def test_a_ray_job_may_use_the_classes_in_its_submitted_folder(project, tmp_path):
    first, second = (tmp_path / f"session/working_dir_files/_ray_pkg_{number}" for number in (1, 2))
    for folder in (first, second):
        shutil.copytree(project.folder, folder)
    project.start_process("first-cluster", first)
    project.train()
    project.start_process("fresh-cluster", second)
    assert raytrain.resume(project.run, ["steps=2"], quiet=True).step == 2
    assert project.marks() == [second / f"{project.module}.ran"]


def test_an_encoder_that_loads_something_needs_the_users_word(project, monkeypatch):
    train(project.run, recipe(steps=1))
    monkeypatch.setattr("timm.create_model", lambda *_, **__: 1 / 0)
    for encoder in (
        *({"model": model} for model in ("local-dir:theirs", "hf-hub:someone/model", "hf_hub:model")),
        ENCODER | {"options": {"checkpoint_path": "theirs.pth"}},
        ENCODER | {"options": {"pretrained_cfg_overlay": {"file": "theirs.pth"}}},
    ):
        project.rewrite_recipe({"encoder": encoder})
        with pytest.raises(InputError, match=r"would load what that names.*--trust-code"):
            raytrain.resume(project.run)
        load_recipe(recipe(encoder=encoder))
        project.start_process("owner")
        with pytest.raises(InputError, match="timm cannot build"):
            raytrain.resume(project.run)


def test_training_needs_no_writable_home(project, tmp_path):
    (tmp_path / "owner").write_text("a file, where the list's folder would be")
    assert raytrain.load(project.train().folder).step == 1


def test_a_stage_cannot_lie_outside_its_run(tmp_path):
    stored = {"format": 1, "stages": {"../outside": load_recipe(recipe()).as_yaml()}}
    (tmp_path / "run").mkdir()
    (tmp_path / "run/stages.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"stages\.json is damaged"):
        raytrain.resume(tmp_path / "run", workers=0)


@pytest.mark.parametrize("config", [{"encoder": "theirs:Encoder"}, {"tasks.shape.type": "theirs:Type"}])
def test_a_stored_trial_cannot_name_code_that_its_sweep_does_not(tmp_path, config):
    loaded = load_sweep({"recipe": recipe(), "space": {"encoder": {"grid": ["resnet18", "resnet34"]}}})
    arguments = (loaded.sweep, loaded.recipe, None, SweepFolder(StoragePath.parse(tmp_path)))
    Population(*arguments, SweepState({}, [Trial(0, [(0, {"encoder": "resnet34"})])]))
    with pytest.raises(InputError, match="outside this sweep"):
        Population(*arguments, SweepState({}, [Trial(0, [(0, config)])]))
