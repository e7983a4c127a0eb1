"""`eval`, `predict`, `load` and `export`, on one finished run of every task type."""

import json
import shutil
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from helpers import finish, image_folder, recipe, rows, save_image, start, task, train
from PIL import Image
from safetensors import safe_open
from typer.testing import CliRunner

import raytrain
from raytrain import InputError, registry
from raytrain.cli.main import app
from raytrain.data.media import video
from raytrain.devices import CPU
from raytrain.encoders.folding import fold_batch_norms
from raytrain.inference.locating import open_trained
from raytrain.storage import StoragePath

TASKS = {kind: task(kind) for kind in registry.TASK_TYPES}
TASKS["fastbox"] = task("detection", head="fastbox", size=[64, 96], fastbox={"width": 16}, statistics="camera")
TASKS["fcn"] = task("segmentation", head="fcn8s", size=[64, 96], statistics="camera")


@pytest.fixture(scope="module")
def run(tmp_path_factory, mlflow_template):
    folder = tmp_path_factory.mktemp("serving")
    shutil.copy(mlflow_template, folder / "mlflow.db")
    keys = recipe(TASKS, steps=12, every={"validate": 4}, tracking={"mlflow": True}, optimizer={"lr": 0.01}, ema=0.5)
    return train(folder / "run", keys)


@pytest.fixture(scope="module")
def predictor(run):
    return raytrain.load(run.folder)


def logged(run, step):
    (row,) = [row for row in rows(run.folder) if row["step"] == step]
    return {name: value for name, value in row.items() if name == "step" or name.startswith("val/")}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_eval_repeats_what_training_logged(run):
    printed = command("eval", run.folder, "--json")
    assert json.loads(printed.stdout) == logged(run, run.best_step)
    assert raytrain.evaluate_last(run.folder, 2, quiet=True) == [logged(run, 8), logged(run, 12)]
    assert raytrain.evaluate(Path(run.folder, run.weights), quiet=True) == logged(run, 12)


@pytest.mark.slow
def test_eval_and_predict_are_the_same_on_ray_workers(run, cluster, tmp_path):
    assert raytrain.evaluate(run.folder, workers=2, quiet=True) == pytest.approx(logged(run, run.best_step), abs=1e-6)
    for index in range(5):
        save_image(tmp_path / f"in/{index}.png", index)
    (tmp_path / "in/2.png").write_text("broken")
    found = [
        raytrain.predict(run.folder, tmp_path / "in", out=tmp_path / str(n), workers=n, quiet=True) for n in (0, 2)
    ]
    here, there = (pq.read_table(result.table) for result in found)
    assert (here.schema, here["name"], found[0].unreadable) == (there.schema, there["name"], found[1].unreadable)
    np.testing.assert_allclose(
        here["embedding/features"].to_pylist(), there["embedding/features"].to_pylist(), atol=1e-5
    )
    assert sorted(file.name for file in tmp_path.glob("2/segmentation/*")) == ["0.png", "1.png", "3.png", "4.png"]
    raytrain.predict(run.folder, tmp_path / "in/1.png", out=tmp_path / "2", overwrite=True, quiet=True)
    assert [file.name for file in tmp_path.glob("2/segmentation/*")] == ["1.png"]  # the workers recorded theirs


def test_eval_scores_other_splits_and_other_data_by_class_name(run, tmp_path):
    def samples(*overrides, **options):
        return raytrain.evaluate(run.folder, overrides, tasks=["classification"], quiet=True, **options)

    assert [samples(split=split)["val/classification/samples"] for split in ("train", "all")] == [30, 51]
    for split, labels in {"train": ["disc"], "test": ["triangle"]}.items():
        image_folder(tmp_path / split, labels, each=3)
    other = f"tasks.classification.data={{format: image_folder, root: {tmp_path}}}"
    guesses = raytrain.load(run.folder, tasks=["classification"])(sorted(tmp_path.glob("test/*/*")))
    right = np.mean([guess["classification"]["label"] == "triangle" for guess in guesses])
    assert samples(other, split="test")["val/classification/accuracy"] == right
    (tmp_path / "test/triangle").rename(tmp_path / "test/cat")
    with pytest.raises(InputError, match="classes that the training split lacks: cat"):
        samples(other, split="test")
    with pytest.raises(InputError, match="has no split 'night'"):
        samples(other, split="night")


def test_eval_draws_a_ranking_for_every_query(run, tmp_path):
    raytrain.evaluate(run.folder, tasks=["embedding"], out=tmp_path, quiet=True)
    assert (len(list(tmp_path.glob("embedding/queries/*.png"))), (tmp_path / "embedding/preview.png").is_file()) == (
        21,
        True,
    )


def test_a_predictor_takes_paths_images_and_arrays_in_any_number(predictor, tmp_path):
    pixels = save_image(tmp_path / "a.png", size=(30, 70))
    one = predictor(tmp_path / "a.png")
    assert one.keys() == TASKS.keys() - {"video"}
    assert one["segmentation"]["mask"].shape == (30, 70)
    assert len(one["detection"]["boxes"]) > 0 and (one["detection"]["boxes"] <= [70, 30, 70, 30]).all()
    many = [predictor(pixels), predictor(Image.fromarray(pixels).convert("RGBA")), *predictor(np.stack([pixels] * 3))]
    for prediction in many:
        np.testing.assert_allclose(prediction["embedding"]["features"], one["embedding"]["features"], atol=1e-5)
    assert (predictor([]), predictor.draw(pixels, one).size) == ([], (70, 30))
    with pytest.raises(InputError, match="uint8 height x width x RGB, not float64"):
        predictor(pixels / 255)
    with pytest.raises(InputError, match=r"b\.png: No such file"):
        predictor(tmp_path / "b.png")


def test_loading_needs_neither_ray_nor_mlflow_nor_the_data(tmp_path):
    result = train(
        tmp_path / "run", recipe({"a": task("classification", data=image_folder(tmp_path / "pets"))}, steps=1)
    )
    shutil.move(Path(result.folder, result.weights).parent, tmp_path / "alone")
    shutil.rmtree(tmp_path / "pets")
    code = (
        "import sys; sys.modules.update(ray=None, mlflow=None); import numpy, raytrain\n"
        f"print(raytrain.load('{tmp_path}/alone')(numpy.zeros((9, 9, 3), 'uint8'))['a']['label'])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() in ("cat", "dog")


def live_outputs(run, images):
    trained = open_trained(run.folder)
    model, found = trained.model().place(CPU).eval(), {}
    for name, stored in trained.tasks.items():
        normalized = stored.input.normalizer(model.backbone)(torch.from_numpy(images[stored.input.shape]))
        with torch.no_grad():
            served = model.use_norm_stats([name]).serve(normalized, [name])[name]
        found |= {f"{name}_{key}": output.numpy() for key, output in served.items()}
    return found


def noise(shapes, count):
    return {tuple(shape): np.random.default_rng(count).integers(0, 256, (count, *shape), np.uint8) for shape in shapes}


def test_onnx_runtime_matches_the_model_for_every_task_type(run, predictor, tmp_path):
    exported = raytrain.export(run.folder, out=tmp_path / "model.onnx", quiet=True)
    session = onnxruntime.InferenceSession(exported.file)
    shapes = {port.name: tuple(port.shape[1:]) for port in session.get_inputs()}
    for count in (1, 5):
        images = noise(shapes.values(), count)
        expected = live_outputs(run, images)
        found = session.run(list(expected), {name: images[shape] for name, shape in shapes.items()})
        for (name, value), ours in zip(expected.items(), found, strict=True):
            assert np.abs(value - ours).max() < 1e-4, name
    folded = predictor.outputs({canvas: images[(*canvas.size, 3)] for canvas in predictor.canvases})
    np.testing.assert_allclose(folded["fcn"]["probabilities"], expected["fcn_probabilities"], atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])["detection"] == [
        "disc",
        "square",
        "triangle",
    ]
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert str(Path(raytrain.__file__).parent).encode() not in Path(exported.file).read_bytes()


def test_the_deepsort_contract(run, tmp_path):
    assert command("export", run.folder, "--out", tmp_path / "m.onnx", "--task", "embedding", "--bgr").exit_code == 0
    graph = onnx.load(tmp_path / "m.onnx").graph
    (given,), (features,) = graph.input, graph.output
    assert (given.name, given.type.tensor_type.elem_type, features.name) == (
        "images",
        onnx.TensorProto.UINT8,
        "features",
    )
    assert [dim.dim_param or dim.dim_value for dim in features.type.tensor_type.shape.dim] == ["batch", 16]
    rgb = save_image(tmp_path / "seq/img1/000002.png", size=(200, 300))
    encoders, box = [raytrain.box_encoder(source) for source in (tmp_path / "m.onnx", run.folder)], (100, 50, 30, 100)
    expected = raytrain.load(run.folder, tasks=["embedding"])(rgb[50:150, 65:165])["embedding"]["features"]
    for encoder in encoders:
        np.testing.assert_allclose(encoder(rgb[..., ::-1], [box]), [expected], atol=1e-4)
        assert encoder(rgb, []).shape == (0, 16)
    assert np.linalg.norm(expected) == pytest.approx(1)
    with pytest.warns(UserWarning, match="shows nothing"):
        assert np.isfinite(encoders[0](rgb, [(900, 900, 5, 5)])).all()
    (tmp_path / "seq/det").mkdir()
    (tmp_path / "seq/det/det.txt").write_text("2,-1,100,50,30,100,0.9\r\n2,-1,0,0,10,20,0.5,-1,-1,-1\r\n")
    assert command("embed-detections", run.folder, tmp_path, "--out", tmp_path / "out").exit_code == 0
    stored = np.load(tmp_path / "out/seq.npy")
    assert (stored.shape, stored[0, :10].tolist()) == ((2, 26), [2, -1, *box, 0.9, -1, -1, -1])
    np.testing.assert_allclose(stored[0, 10:], expected, atol=1e-4)


def test_pt2_and_safetensors_hold_the_chosen_heads(run, tmp_path):
    chosen, images = ["classification", "fastbox"], noise([(48, 48, 3), (64, 96, 3)], 4)
    expected = live_outputs(run, noise({built.input.shape for built in open_trained(run.folder).tasks.values()}, 4))
    for kind in ("pt2", "safetensors"):
        raytrain.export(run.folder, out=tmp_path / f"model.{kind}", tasks=chosen, quiet=True)
    extra = {"classes": ""}
    found = torch.export.load(tmp_path / "model.pt2", extra_files=extra).module()(
        *map(torch.from_numpy, images.values())
    )
    assert (list(found), list(json.loads(extra["classes"]))) == (
        ["classification_probabilities", "fastbox_boxes", "fastbox_scores"],
        chosen,
    )
    np.testing.assert_allclose(found["fastbox_boxes"], expected["fastbox_boxes"], atol=1e-4)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert {name.split(".")[1] for name in file.keys() if name.startswith("heads.")} == set(chosen)  # noqa: SIM118
    again = raytrain.load(tmp_path / "model.safetensors")(images[48, 48, 3])
    np.testing.assert_allclose(
        again[3]["classification"]["probabilities"], expected["classification_probabilities"][3], atol=1e-4
    )


def test_an_export_that_differs_from_the_model_is_not_written(run, tmp_path, monkeypatch):
    save = raytrain.serving.trained.Trained.as_safetensors

    def damaged(trained, description):
        weights = trained.weights | {"encoder.layer4.0.bn2.bias": trained.weights["encoder.layer4.0.bn2.bias"] + 1}
        return save(type(trained)(**vars(trained) | {"weights": weights}), description)

    monkeypatch.setattr("raytrain.serving.trained.Trained.as_safetensors", damaged)
    with pytest.raises(raytrain.TrainingError, match="differ from the model's"):
        raytrain.export(run.folder, out=tmp_path / "model.safetensors", quiet=True)
    assert not list(tmp_path.iterdir())


def test_only_a_norm_that_alone_reads_its_convolution_is_folded():
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = torch.nn.ModuleList(torch.nn.Conv2d(3, 3, 1) for _ in range(2))
            self.norms = torch.nn.ModuleList(torch.nn.BatchNorm2d(3, eps=1) for _ in range(2))

        def forward(self, values):
            values = self.convs[1](self.norms[0](self.convs[0](values)))
            return self.norms[1](values) + values

    network, example = Two().eval(), torch.randn(1, 3, 4, 4)
    expected = network(example)
    fold_batch_norms(network, example)
    assert [type(norm).__name__ for norm in network.norms] == ["Identity", "BatchNorm2d"]
    torch.testing.assert_close(network(example), expected)


def test_the_model_in_mlflow_loads_has_a_signature_and_can_be_registered(run, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path(run.folder).parent}/mlflow.db")
    uri = f"runs:/{run.mlflow_run_id}"
    raytrain.resume(run.folder, quiet=True)
    assert len(mlflow.get_run(run.mlflow_run_id).outputs.model_outputs) == 1
    version = mlflow.register_model(f"{uri}/model", "shapes").version
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        model = mlflow.pyfunc.load_model(f"models:/shapes/{version}")
    shapes = {port.name: port.shape[1:] for port in model.metadata.signature.inputs.inputs}
    images = noise(shapes.values(), 2)
    found = model.predict({name: images[shape] for name, shape in shapes.items()})
    final = raytrain.load(Path(run.folder, run.weights))(images[48, 48, 3])
    np.testing.assert_allclose(
        found["embedding_features"], [prediction["embedding"]["features"] for prediction in final], atol=1e-4
    )
    assert raytrain.evaluate(uri, quiet=True) == logged(run, run.best_step)
    with pytest.raises(InputError, match="cannot read runs:/abc"):
        raytrain.load("runs:/abc")


def write_video(path, count, size=(33, 50)):
    with video.writing(StoragePath.parse(path), Fraction(10)) as append:
        for index in range(count):
            append(Image.new("RGB", size[::-1], (20 * index, 0, 0)))


def test_predict_names_what_it_cannot_read_and_predicts_the_rest(run, tmp_path):
    for index, name in enumerate(["one/x.png", "one/x.JPG", "two/x.png", "two/[a] ü.png", "two/.hidden.png"]):
        save_image(tmp_path / name, index, format="PNG")
    for name in ("one/bad.jpg", "one/bad.mp4", "one/Thumbs.db"):
        (tmp_path / name).write_text("not a picture")
    write_video(tmp_path / "two/clip.mp4", 3)
    out, inputs = (
        tmp_path / "one/out",
        [tmp_path / "one", f"{tmp_path}/two/*", tmp_path / "two/x.png", tmp_path / "gone.png"],
    )
    done = command("predict", run.folder, *inputs, "--out", out, "--overlays", "--also", "mat")
    assert done.exit_code == 2
    assert [
        name in done.stderr for name in ("bad.jpg: not an image", "bad.mp4: not a readable", "gone.png: No such")
    ] == [True] * 3
    table = pq.read_table(out / "predictions.parquet")
    names = ["one/x.JPG", "one/x.png", "two/[a] ü", "two/x", "two/clip", *(f"two/clip/00000{n}" for n in range(3))]
    assert (table["name"].to_pylist(), table["frame"].to_pylist()) == (names, [None] * 5 + [0, 1, 2])
    assert table["video/label"].is_valid().to_pylist() == [name == "two/clip" for name in names]
    names.remove("two/clip")
    assert all(
        (out / f"segmentation/{name}.png").is_file() and (out / f"detection/{name}.txt").is_file() for name in names
    )
    assert np.load(out / "embedding/features.npy").tolist() == table["embedding/features"].drop_null().to_pylist()
    assert len((out / "classification/labels.txt").read_text().splitlines()) == 7
    assert pytest.importorskip("scipy.io").loadmat(out / "embedding/feat_two.mat")["features"].shape == (5, 16)
    assert len(list(out.glob("overlays/*/*.jpg"))) == 4
    with video.opened(StoragePath.parse(out / "overlays/two/clip.mp4")) as drawn:
        assert len(list(drawn.images())) == 3

    assert "--overwrite" in command("predict", run.folder, tmp_path / "one", "--out", out).stderr
    assert raytrain.predict(run.folder, tmp_path / "one", out=out, overwrite=True, quiet=True).rows == 2
    assert not (out / "detection/two").exists()


@pytest.mark.parametrize("count", [0, 1, 9])
def test_predict_takes_any_count(run, tmp_path, count, monkeypatch):
    monkeypatch.setattr("raytrain.serving.predictor.inference_batch", lambda *_: 2)
    (tmp_path / "in").mkdir()
    for index in range(count):
        save_image(tmp_path / f"in/{index}.png", index)
    found = raytrain.predict(run.folder, tmp_path / "in", out=tmp_path / "out", tasks=["embedding"], quiet=True)
    assert pq.read_table(found.table)["name"].to_pylist() == [str(index) for index in range(count)]
    assert len(np.load(tmp_path / "out/embedding/features.npy")) == found.rows == count


def test_predict_never_removes_what_it_did_not_write(run, tmp_path):
    save_image(tmp_path / "detection/mine.png")
    with pytest.raises(InputError, match="which raytrain did not write"):
        raytrain.predict(run.folder, [], out=tmp_path, overwrite=True)
    assert (tmp_path / "detection/mine.png").is_file()


def test_native_files_score_as_validation_does(real_data, tmp_path):
    road, cars = real_data / "kitti_road/data_road", real_data / "kitti_object"
    tasks = {
        "road": task(
            "segmentation", data={"format": "kitti_road", "root": str(road), "train": "val3.txt"}, size=[48, 160]
        ),
        "cars": task(
            "detection",
            data={"format": "kitti_object", "root": str(cars), "classes": "Car", "train": "val.txt"},
            size=[96, 320],
            augment=False,
        ),
    }
    result = train(tmp_path / "run", recipe(tasks, steps=40, optimizer={"lr": 0.02}))
    for name, kind, truth, listed, metric in (
        ("road", "kitti_road", road, "val3.txt", "max_f"),
        ("cars", "kitti_object", cars, "val.txt", "ap50"),
    ):
        raytrain.predict(result.folder, truth / listed, out=tmp_path / name, tasks=[name], quiet=True)
        scores = raytrain.score(kind, truth, tmp_path / name / name, ["missing=skip"])
        assert scores[metric] == pytest.approx(result.metrics[f"val/{name}/{metric}"], rel=0.02)
        assert scores[metric] > 0.01


def test_bad_models_get_clear_errors(run, tmp_path):
    def refused(*arguments):
        done = command("eval", *arguments)
        assert done.exit_code == 2
        return done.stderr

    torch.save({"weight": torch.zeros(1)}, tmp_path / "model.pt")
    assert "a pickle (.pt, .pth, .pkl) is never loaded" in refused(tmp_path / "model.pt")
    assert "has no task 'detektion'; did you mean 'detection'" in refused(run.folder, "--task", "detektion")
    assert "weights of another recipe" in refused(run.folder, "tasks.embedding.dim=7")
    assert "is not a run folder, a checkpoint" in refused(tmp_path)
    other = train(tmp_path / "other", recipe(steps=1))
    shutil.copy(Path(other.folder, other.weights), tmp_path / "bare.safetensors")
    assert "holds weights, but no recipe" in refused(tmp_path / "bare.safetensors")
    shutil.rmtree(tmp_path / "other/checkpoints")
    assert "has no checkpoint yet" in refused(other.folder)
    shutil.copytree(Path(run.folder, "checkpoints"), tmp_path / "other/checkpoints")
    assert "is a checkpoint of another recipe" in refused(other.folder)


def test_a_watcher_beside_a_live_run_scores_every_checkpoint_once(tmp_path, mlflow_client):
    out = tmp_path / "run"
    watcher = start("eval", out, "--watch", "--json")
    assert "Waiting for a run" in watcher.stderr.readline()
    every = {"checkpoint": 2, "validate": 6}
    tasks = {"a": task("probes:Probe", pause=0.15)}
    result = train(out, recipe(tasks, steps=12, every=every, keep_checkpoints=1, tracking={"mlflow": True}))
    status, output, errors = finish(watcher)
    printed = [json.loads(line) for line in output.splitlines()]
    assert (status, [row["step"] for row in printed]) == (0, [2, 4, 6, 8, 10, 12]), errors
    assert printed[2] == pytest.approx(logged(result, 6))
    history = mlflow_client.get_metric_history(result.mlflow_run_id, "eval/a/loss")
    assert sorted((point.step, point.value) for point in history) == [
        (row["step"], row["val/a/loss"]) for row in printed
    ]
    peak = max((6, 12), key=lambda step: logged(result, step)["val/score"])
    assert set(raytrain.inspect(out, quiet=True).checkpoints) == {peak, 12}


def test_training_can_leave_validation_to_a_watcher(tmp_path, without_noise):
    validation = {"watcher": True, "metric": "val/shape/loss"}
    result = train(tmp_path, recipe(steps=8, every={"validate": 2}, keep_checkpoints=1, validation=validation))
    assert [row["step"] for row in rows(tmp_path) if "val/score" in row] == [8]
    first = raytrain.watch(tmp_path, count=1, quiet=True)
    (tmp_path / "checkpoints/step-00000004/weights.safetensors").unlink()
    scored = first + raytrain.watch(tmp_path, quiet=True)
    assert ([row["step"] for row in scored], raytrain.watch(tmp_path, quiet=True)) == ([2, 6, 8], [])
    best = min(scored, key=lambda row: row["val/shape/loss"])["step"]
    assert raytrain.load(tmp_path).step == json.loads((tmp_path / "result.json").read_text())["best_step"] == best
    assert best != result.step
    with pytest.raises(InputError, match="holds scores with other settings"):
        raytrain.watch(tmp_path, split="train")


def test_a_watcher_ends_when_training_fails(tmp_path):
    (tmp_path / "raise-6").touch()
    keys = recipe({"a": task("probes:Probe", orders=str(tmp_path), pause=0.2)}, every={"checkpoint": 2})
    training = threading.Thread(target=pytest.raises, args=(ZeroDivisionError, train, tmp_path / "run", keys))
    training.start()
    assert [row["step"] for row in raytrain.watch(tmp_path / "run", quiet=True)] == [2, 4]
    training.join()
