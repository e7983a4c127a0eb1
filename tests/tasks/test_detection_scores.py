"""COCO's metrics against pycocotools, and the thresholds, curves and confusions that come from the same matches."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import job_of, recipe, task, train
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import raytrain
from raytrain import InputError
from raytrain.data.labels.objects import Objects, Role
from raytrain.tasks.detection.matching import Detections
from raytrain.tasks.detection.precision import CocoEvaluation
from raytrain.tasks.detection.task import Detection

STATS = {"ap": 0, "ap50": 1, "ap75": 2, "ap_small": 3, "ap_medium": 4, "ap_large": 5, "ar": 8}


def official_scores(truth_file, results):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(truth_file)
        coco.dataset.setdefault("info", {})
        official = COCOeval(coco, coco.loadRes([dict(result) for result in results]), "bbox")
        official.evaluate(), official.accumulate(), official.summarize()
    scores = {name: official.stats[index] for name, index in STATS.items()}
    for index, key in enumerate(official.params.catIds):
        precisions, name = official.eval["precision"][:, :, index, 0, -1], coco.cats[key]["name"]
        if precisions.min() >= 0:
            scores |= {f"ap/{name}": precisions.mean(), f"ap50/{name}": precisions[0].mean()}
    assert all(0.02 < scores[name] < 0.98 for name in STATS)
    return scores


def guesses(labels, rng):
    """Each object several times, shifted and at times misnamed. A crowd gets over 100 boxes within it."""
    results = []
    for annotation in labels["annotations"]:
        x, y, width, height = annotation["bbox"]
        for _ in range(110 if annotation["iscrowd"] else rng.integers(0, 4)):
            shift, zoom = rng.normal(0, 0.07, 2), rng.lognormal(0, 0.1, 2)
            if annotation["iscrowd"]:
                shift, zoom = rng.uniform(-0.2, 0.8, 2), zoom / 3
            box = [x + shift[0] * width, y + shift[1] * height, zoom[0] * width, zoom[1] * height]
            named_as = annotation if rng.random() < 0.85 else rng.choice(labels["annotations"])
            ids = {"image_id": annotation["image_id"], "category_id": named_as["category_id"]}
            results.append(ids | {"bbox": box, "score": rng.uniform(0.01, 1)})
    return results


def written(path, content):
    path.write_text(json.dumps(content))
    return path


def test_score_coco_equals_pycocotools_on_boxes_and_scores_that_tie(tmp_path):
    rng, annotations = np.random.default_rng(0), []
    for number in range(1, 400):
        box = [*(16 * rng.integers(0, 4, 2)).tolist(), *rng.choice([16, 32, 48, 96, 128], 2).tolist()]
        ids = {"id": number, "image_id": int(rng.integers(30)), "category_id": int(rng.choice([3, 7]))}
        area = box[2] * box[3] * rng.choice([0.5, 1])
        annotations.append(ids | {"bbox": box, "area": area, "iscrowd": int(rng.random() < 0.03)})
    labels = {"images": [{"id": key} for key in rng.permutation(32).tolist()], "annotations": annotations}
    labels["categories"] = [{"id": key, "name": f"kind {key}"} for key in (7, 3, 9)]
    results = guesses(labels, rng)
    for result in results:
        result |= {"bbox": [4 * round(value / 4) for value in result["bbox"]], "score": round(result["score"], 1)}
    truth = written(tmp_path / "truth.json", labels)
    scores = raytrain.score("coco", truth, written(tmp_path / "results.json", results))
    assert scores == pytest.approx(official_scores(truth, results) | {"images": 32}, abs=1e-12)


@pytest.mark.parametrize("split", ["train2017", "val2017"])
def test_score_coco_equals_pycocotools_on_coco(real_data, tmp_path, split):
    truth = real_data / f"coco_tiny/annotations/instances_{split}.json"
    results = guesses(json.loads(truth.read_text()), np.random.default_rng(1))
    written(tmp_path / "results.json", results)
    scores = raytrain.score("coco", truth, tmp_path)
    assert scores == pytest.approx(official_scores(truth, results) | {"images": 50}, abs=1e-12)


def test_validation_equals_pycocotools_on_coco(real_data, monkeypatch):
    root = real_data / "coco_tiny"
    data = job_of(recipe({"a": task("detection", data={"format": "coco", "root": str(root)})})).data["a"]
    truth, detection = root / "annotations/instances_val2017.json", data.task
    labels = json.loads(truth.read_text())
    images = {image["file_name"]: image["id"] for image in labels["images"]}
    batch = {name: torch.tensor(values) for name, values in data.val.targets(np.arange(50)).items()}

    # A cell for each guess, whose box is put on the canvas as the labels' boxes were.
    guessed, rng = guesses(labels, np.random.default_rng(2)), np.random.default_rng(3)
    image_ids = [images[Path(data.val.name_of(row)).name] for row in range(50)]
    outputs = {"boxes": torch.zeros(50, 400, 4), "scores": torch.zeros(50, 400, 80)}
    for row, image_id in enumerate(image_ids):
        of_image = [guess for guess in guessed if guess["image_id"] == image_id]
        canvas, original = (batch[name][row, 0].view(2, 2) for name in ("boxes", "true_boxes"))
        zoom = canvas.diff(dim=0) / original.diff(dim=0)
        for cell, guess in enumerate(of_image):
            corners = torch.tensor(guess["bbox"]).view(2, 2).cumsum(0)
            outputs["boxes"][row, cell] = (canvas[0] + zoom * (corners - original[0])).flatten()
            outputs["scores"][row, cell, detection.class_ids.index(guess["category_id"])] = rng.uniform(0.01, 1)
    monkeypatch.setattr(Detection, "losses", lambda *_: {"none": torch.zeros(50)})
    metrics = detection.metrics(tally := detection.tally(outputs, batch))

    results = [
        {"image_id": image_id, "category_id": detection.class_ids[int(label) - 1], "score": score}
        | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
        for image_id, rows in zip(image_ids, tally.rows["found"].tolist(), strict=True)
        for x1, y1, x2, y2, score, label in rows
        if label
    ]
    expected = official_scores(truth, results)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-9)


LABELS = {
    "images": [{"id": 1}, {"id": 2}],
    "annotations": [{"image_id": key, "category_id": 5, "bbox": [0, 0, 9, 9]} for key in (1, 2)],
    "categories": [{"id": 5, "name": "cat"}],
}
RESULT = {"image_id": "1", "category_id": 5.0, "bbox": [0, 0, 9, 9], "score": 0.5}


def test_images_without_results_are_named(tmp_path, capsys):
    truth, results = written(tmp_path / "truth.json", LABELS), written(tmp_path / "results.json", [RESULT])
    scores = [raytrain.score("coco", truth, results, options)["ap"] for options in ([], ["missing=skip"])]
    assert scores == pytest.approx([51 / 101, 1])
    assert "1 of 2 images have no results" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([RESULT, RESULT | {"image_id": "a.jpg"}], "box 2: no image has the id 'a.jpg'"),
        ([RESULT | {"category_id": 0}], "no category has the id 0; those of truth.json are 5"),
        ([RESULT | {"bbox": [5, 5, -1, 2]}], r"\[0\]\['bbox'\]\[2\]: input should be greater"),
        ([RESULT | {"score": float("nan")}], r"\['score'\]: input should be a valid number"),
        (LABELS["annotations"], r"\['score'\]: field required"),
        (LABELS, "at its top level"),
        ([], "holds no results"),
    ],
)
def test_bad_results_are_refused(tmp_path, results, message):
    with pytest.raises(InputError, match=message):
        raytrain.score("coco", written(tmp_path / "truth.json", LABELS), written(tmp_path / "results.json", results))


def in_a_row(places):
    return np.array([[20 * place, 0, 20 * place + 10, 10] for place in places], float)


def test_thresholds_and_confusions_of_a_worked_example():
    # Three cats, two dogs, a crowd of cats and a bird.
    roles = np.array([Role.COUNTED] * 5 + [Role.REGION, Role.COUNTED])
    truth = Objects(in_a_row(range(7)), np.array([1, 1, 1, 2, 2, 1, 3]), roles, np.zeros(7), np.zeros(7))
    cats = [(0, 0.9), (5, 0.85), (3, 0.8), (0, 0.75), (1, 0.7), (8, 0.3), (9, 0.2), (10, 0.15), (11, 0.12), (2, 0.1)]
    places, scores = zip(*cats, (4, 0.2), strict=True)
    found = Detections(in_a_row(places), np.array(scores), np.array([1] * len(cats) + [2]))
    evaluation = CocoEvaluation([truth], [found], ["cat", "dog", "bird"], 100)
    assert evaluation.best_thresholds() == pytest.approx({"cat": 0.5, "dog": 0.1})
    at_best = {name: values.item() for name, values in evaluation.curves["cat"].above(np.array([0.5])).items()}
    assert at_best == pytest.approx({"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7})
    assert evaluation.confusion([0.5, 0.1, 0.5]).tolist() == [[2, 0, 0, 1], [1, 1, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0]]


def test_a_run_keeps_its_thresholds_for_pictures_and_reports_its_curves(tmp_path):
    result = train(tmp_path / "run", recipe({"a": task("detection")}, steps=30, optimizer={"lr": 0.02}))
    assert result.metrics["val/score"] == result.metrics["val/a/ap"] < result.metrics["val/a/ap50"]
    raytrain.export(result.folder, out=tmp_path / "model.safetensors", quiet=True)
    name, threshold = next((key.split("/")[-1], value) for key, value in result.metrics.items() if "threshold" in key)

    def is_drawn(score, overrides=()):
        found = {"boxes": [[1, 1, 20, 20]], "labels": [name], "scores": [score]}
        model = raytrain.load(tmp_path / "model.safetensors", overrides)
        return np.asarray(model.draw(Image.new("RGB", (48, 48)), {"a": found})).any()

    assert is_drawn(1.01 * threshold)
    assert not is_drawn(0.99 * threshold)
    assert is_drawn(0.99 * threshold, ["tasks.a.shown_score=0"])

    report = (tmp_path / "run/report.html").read_text()
    assert all(text in report for text in ("precision at IoU 0.5", "F1 at IoU 0.5", "(nothing)"))
    row = raytrain.evaluate(result.folder, ["tasks.a.headline=ap50"], out=tmp_path / "eval", quiet=True)
    assert row["val/score"] == row["val/a/ap50"]
    assert f"\n{name},0.0," in (tmp_path / "eval/a/curves.csv").read_text()
    assert (tmp_path / "eval/a/confusion.csv").read_text().startswith("true class,")
