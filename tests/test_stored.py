"""What earlier releases stored opens, scores the same and resumes. `stored/write.py` made each archive.

The project's folder is unpacked elsewhere than it was written, as after a move.
"""

import json
import tarfile
from pathlib import Path

import pytest
from helpers import rows, save_image

import raytrain
from raytrain import InputError

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("format-*.tar.xz"))


def alike(figures):
    """Processors round differently."""
    return pytest.approx(figures, rel=2e-3, abs=2e-3)


def scored(model, names, overrides=()):
    """Without the metrics that were added since."""
    scores = raytrain.evaluate(model, overrides, quiet=True)
    return {name: scores[name] for name in names}


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return json.loads(Path("expected.json").read_text())


def test_runs_stages_trials_and_exports_open_and_score_the_same(stored):
    for run, scores in stored["scores"].items():
        assert scored(f"runs/{run}", scores) == alike(scores), run
    assert raytrain.inspect("runs/finished", quiet=True).finished
    found = raytrain.load("model.safetensors")("pets/0/0.png")
    assert found["pets"]["probabilities"].tolist() == alike(stored["probabilities"])
    roots = {
        f"tasks.{name}.data.root": task["data"]["root"] for name, task in stored["recipes"]["held_out"]["tasks"].items()
    }
    assert scored("model.safetensors", stored["scores"]["finished"], roots) == alike(stored["scores"]["finished"])


@pytest.mark.parametrize(
    ("name", "command"), [("every_type", "resume"), ("held_out", "resume"), ("held_out", "train"), ("stages", "train")]
)
def test_a_run_that_was_stopped_half_way_ends_as_it_would_have(stored, name, command):
    if command == "train":
        result = raytrain.train(stored["recipes"][name], workers=0, out=f"runs/{name}", quiet=True)
    else:
        result = raytrain.resume(f"runs/{name}", workers=0, quiet=True)
    last = rows(Path(result.folder, result.weights).parents[2])[-1]
    # A few validation samples make ranks and counts jump at the last bit, so the losses stand for them.
    expected = {key: value for key, value in stored["ends"][name].items() if key.endswith(("loss", "samples", "lr"))}
    assert {key: last[key] for key in expected} == alike(expected)
    assert raytrain.evaluate(f"runs/{name}", quiet=True)["val/score"] == alike(last["val/score"])


def test_a_run_keeps_its_split_beside_a_list_that_its_release_passed_over(stored):
    Path("outlines/val.txt").write_text("0\n1\n")
    result = raytrain.resume("runs/held_out", workers=0, quiet=True)
    assert result.metrics["val/outlines/loss"] == alike(stored["ends"]["held_out"]["val/outlines/loss"])


def test_a_run_knows_its_held_out_samples_after_others_were_added(stored):
    for number in range(20):
        save_image(Path(f"pets/{number % 5}/new-{number}.png"), number)
    assert scored("runs/finished", stored["scores"]["finished"]) == alike(stored["scores"]["finished"])
    Path("pets/0/0.png").unlink()
    with pytest.raises(InputError, match="samples that training held out cannot be found"):
        raytrain.evaluate("runs/finished", quiet=True)


def test_a_sweep_goes_on_with_the_split_that_it_began_with(stored, cluster):
    result = raytrain.tune(stored["sweep"], ["trials=3"], out="runs/sweep", quiet=True)
    assert [trial.status for trial in result.trials] == ["finished"] * 3
    assert result.trials[1].score == alike(stored["scores"]["sweep/trials/001"]["val/score"])
    assert "hold_out: shuffled" in Path("runs/sweep/trials/002/recipe.yaml").read_text()
