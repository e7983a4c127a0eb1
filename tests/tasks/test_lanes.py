"""Lanes: SCNN's worked examples, message passing against a plain loop, the formats, and the official scores."""

import gzip
import json

import numpy as np
import pytest
import torch
from helpers import job_of, recalled, recipe, save_image, task, train
from PIL import Image
from torch.nn import functional

import raytrain
from benchmarks import lanes as benchmark
from raytrain import InputError
from raytrain.data.labels.lanes import slots_of
from raytrain.models.multitask import MultiTaskModel
from raytrain.plan.schedules import rate_factor
from raytrain.recipe.loading import load_recipe
from raytrain.splits import datasets
from raytrain.tasks.lanes import official, points
from raytrain.tasks.lanes.messages import MessagePassing, _Passed, _traceable
from raytrain.tasks.lanes.task import Lanes

FRAME = (590, 1640)


def lanes_of(name="scnn_culane", slots=4):
    loaded = load_recipe(name)
    return loaded, recalled(Lanes, loaded.tasks["lanes"], {"classes": "abcdef"[:slots], "rows_with_lanes": 18})


def test_the_published_network_has_its_size_and_schedule():
    loaded, own = lanes_of()
    model = MultiTaskModel(loaded, {"lanes": own})
    assert sum(each.numel() for each in model.trainable_parameters(model.parts).values()) == 20_737_993
    assert model.head("lanes").messages.down.std().item() == pytest.approx(0.00164702, rel=0.02)
    rates = [0.01 * rate_factor(loaded.schedule, step, loaded.steps) for step in (0, 1000, 45_050, 90_100)]
    assert rates == pytest.approx([0.01, 0.00990105, 0.00540528, 0.0001])


def test_the_losses_of_the_worked_example():
    batch = {
        "mask": torch.tensor([[[0, 0, 0, 1]]], dtype=torch.uint8),
        "flags": torch.tensor([[True, False, False, False]]),
    }
    terms = lanes_of()[1].losses({"logits": torch.zeros(1, 5, 1, 4), "existence": torch.zeros(1, 4)}, batch)
    found = [
        terms["segmentation"].item(),
        terms["existence"].item() / 0.1,
        (terms["segmentation"] + terms["existence"]).item(),
    ]
    assert found == pytest.approx([0.885191, 0.693147, 0.954506], abs=1e-6)


@pytest.mark.parametrize("passed", [_Passed.apply, _traceable])
@pytest.mark.parametrize(
    ("rows", "down", "up"), [([1, 2, 3], [1, 2.5, 4.25], [3.3125, 4.625, 4.25]), ([1, -2, 3], [1, -1.5, 3], [1, 0, 3])]
)
def test_the_messages_of_the_worked_example(passed, rows, down, up):
    kernel = torch.full((1, 1, 1, 1), 0.5)
    first = passed(torch.tensor(rows).float().view(3, 1, 1, 1), kernel, False)
    assert (first.flatten().tolist(), passed(first, kernel, True).flatten().tolist()) == (down, up)


def plain_messages(maps, module):
    for kernel, axis, step in ((module.down, 2, 1), (module.up, 2, -1), (module.right, 3, 1), (module.left, 3, -1)):
        slices, kernel = list(maps.split(1, axis))[::step], kernel if axis == 2 else kernel.transpose(2, 3)
        for index in range(1, len(slices)):
            slices[index] = slices[index] + functional.conv2d(slices[index - 1], kernel.to(maps), padding="same").relu()
        maps = torch.cat(slices[::step], axis)
    return maps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("shape", [(2, 7, 12), (1, 1, 5), (3, 2, 1), (1, 2, 2), (4, 13, 36)])
def test_messages_match_a_plain_loop_in_values_and_gradients(shape, bfloat16, device):
    torch.manual_seed(0)
    module = MessagePassing(32, 9).to(device)
    maps = torch.randn(shape[0], 32, *shape[1:], device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16, enabled=bfloat16), torch.backends.cudnn.flags(True, allow_tf32=False):
        found = module(maps).float()
    expected, pull = plain_messages(maps.double(), module).float(), torch.randn_like(maps)
    inputs = [maps, *module.parameters()]
    results = [[each, *torch.autograd.grad(each, inputs, pull, materialize_grads=True)] for each in (found, expected)]
    for ours, plain in zip(*results, strict=True):
        assert (ours - plain).norm() <= (0.12 if bfloat16 else 1e-5 if device == "cpu" else 1e-2) * plain.norm()


def test_the_points_of_the_worked_example():
    rows = [288, 278, 268, 259, 249, 239, 229, 220, 210, 200, 190, 181, 171, 161, 151, 142, 132, 122]
    assert (points.culane_rows(288, 590, 18) + 1).tolist() == rows
    maps = np.zeros((3, 288, 800), np.uint8)
    maps[:, [287, 277, 267, 258], [0, 400, 799, 5]] = 77, 200, 200, 76
    maps[2, :280] = 0
    found = points.culane_lanes(lanes_of()[1].spec, maps, np.array([0.6, 0.4, 0.9]), FRAME, 18)
    assert {slot: lane.tolist() for slot, lane in found.items()} == {1: [[1, 589], [821, 569], [1639, 549]]}
    assert points.smoothed(lanes_of()[1].spec, np.ones((2, 288, 800), np.float32))[0, 0, 0] == int(255 * 25 / 81)


def test_points_of_a_coarse_map_lie_in_the_middle_of_their_cells():
    maps = np.zeros((1, 59, 164), np.uint8)
    maps[0, :, 7] = 255
    assert set(points.culane_lanes(lanes_of()[1].spec, maps, np.ones(1), FRAME, 5)[1][:, 0]) == {75}
    rows = points.culane_rows(48, 590, 18)
    assert abs(np.mean((rows[1:] + 0.5) * 590 / 48 - (589.5 - 20 * np.arange(1, 18)))) < 1.5


def test_the_overlaps_of_the_worked_example():
    def upright(x):
        return np.array([[x, 589.0], [x, 289]])

    first = official.stroke(upright(800), FRAME, 30)
    ious = [first.iou(official.stroke(upright(800 + shift), FRAME, 30)) for shift in (5, 10, 11, 15)]
    assert (first.area, ious) == (9670, pytest.approx([0.719723, 0.508463, 0.472290, 0.343802], abs=1e-6))
    assert [official.culane_counts([upright(800)], [upright(x)], FRAME, 30, 0.5) for x in (810, 811)] == [
        (1, 0, 0),
        (0, 1, 1),
    ]
    repeated = np.array([[800.0, 589], [800, 589], [800, 400], [800, 400], [800, 289]])
    assert official.culane_counts([upright(800), upright(-500)], [repeated, repeated[:1]], FRAME, 30, 0.99) == (1, 1, 1)


def test_culane_counts_are_those_of_full_canvases(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "IMAGES", 15)
    benchmark.write_lanes(tmp_path)
    counts = benchmark.scored(tmp_path, ours=True)[1]
    assert (counts, min(counts) > 3) == (benchmark.scored(tmp_path, ours=False)[1], True)


def test_the_tusimple_example():
    truths, found = (
        np.array([[100, 110, 120, 130], [500, 500, 500, -2]]),
        np.array([[125, 135, 145, 155], [500, 519, 520, -2]]),
    )
    rows = np.array([100.0, 110, 120, 130])
    assert official.tusimple_metrics(list(truths), list(found), rows) == (0.875, 0.5, 0.5)
    assert official.tusimple_metrics(list(truths), list(found), rows, 201) == (0, 0, 1)
    assert official.tusimple_metrics(list(truths), [], rows) == (0, 0, 1)


@pytest.mark.parametrize(
    ("alter", "expected"),
    [
        (lambda lanes: [[x + 30 if x >= 0 else x for x in lane] for lane in lanes], [0.793420, 0.292116, 0.253565]),
        (lambda lanes: lanes[:3], [0.967640, -0.000359, 0.092919]),
        (None, [0.653475, 0.696531, 0.647705]),
    ],
)
def test_the_real_tusimple_labels(real_data, tmp_path, alter, expected):
    truth, file = real_data / "oracles/tusimple/label.json.gz", real_data / "oracles/tusimple/test_baseline.json.gz"
    if alter:
        records = map(json.loads, gzip.decompress(truth.read_bytes()).splitlines())
        lines = [
            json.dumps({"raw_file": each["raw_file"], "lanes": alter(each["lanes"]), "run_time": 10})
            for each in records
        ]
        (file := tmp_path / "found.json").write_text("\n".join(lines))
    assert list(raytrain.score("tusimple", truth, file).values()) == pytest.approx([*expected, 2782], abs=1e-6)


def test_a_mirror_reverses_the_ids_and_the_flags():
    batch = {
        "mask": torch.tensor([[[0, 1, 3, 255]]] * 2, dtype=torch.uint8),
        "flags": torch.tensor([[True, False, True, False]] * 2),
    }
    found = lanes_of()[1].augmented(batch | {"mirrored": torch.tensor([True, False])})
    assert found["mask"][:, 0].tolist() == [[0, 4, 2, 255], [0, 1, 3, 255]]
    assert found["flags"].int().tolist() == [[0, 1, 0, 1], [1, 0, 1, 0]]


def test_slots_fill_from_the_centre_outwards():
    lanes = [np.array([[640.0, 300], [x, 700]]) for x in (900, -900, 400, 0, -2000)] + [np.zeros((1, 2))]
    assert slots_of(lanes, 6) == [4, 1, 3, 2, 0, 0]


def culane(root, flags="0 1 1 0", values=(2, 3)):
    lines = []
    for index in range(4):
        name = f"driver/0001.MP4/{index:05d}"
        save_image(root / f"{name}.jpg", size=(60, 160))
        (root / f"{name}.lines.txt").write_text("-5.5 60 20 40 20 40 70 20 \n170 60 90 20 \n" if index else "")
        mask = np.zeros((60, 160), np.uint8)
        mask[:, 40], mask[:, 120] = values if index else (0, 0)
        (root / "masks/driver/0001.MP4").mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(root / f"masks/{name}.png")
        lines.append(f"/{name}.jpg /masks/{name}.png {flags if index else '0 0 0 0'}")
    (root / "list").mkdir(exist_ok=True)
    for split in ("train_gt", "val_gt"):
        (root / f"list/{split}.txt").write_text("\r\n".join(lines))
    return recipe({"a": task("lanes", data={"format": "culane", "root": str(root)}, size=[60, 160], batch=2)}, steps=1)


def test_masks_are_drawn_where_there_are_none(tmp_path):
    keys = culane(tmp_path)
    stored = job_of(keys).data["a"].train.read(np.arange(2))
    (tmp_path / "masks").rename(tmp_path / "gone")
    listed = job_of(keys).data["a"].train.read(np.arange(2))
    (tmp_path / "list").rename(tmp_path / "gone/list")
    bare = job_of(keys).data["a"].train.read(np.arange(3))
    assert stored["flags"].tolist() == listed["flags"].tolist() == [[False] * 4, [False, True, True, False]]
    assert (
        stored["mask"][1, 0, 40],
        listed["mask"][1, 40, 20],
        listed["mask"][1, 40, 130],
        listed["mask"][0].max(),
    ) == (2, 2, 3, 0)
    assert np.array_equal(bare["mask"][-1], listed["mask"][1])


@pytest.mark.parametrize(
    ("flags", "values", "message"),
    [
        ("0 1 1 0", (2, 5), r"00001\.png: the mask holds 5, but there are 4 lane slots"),
        ("1 1 1 0", (2, 3), r"00001\.png: the mask holds the lanes \[2, 3\], but its flags in the list are 1 1 1 0"),
        ("0 1 1", (2, 3), r"train_gt\.txt, line 2: expected an image, its mask, and a flag for each of 4"),
    ],
)
def test_masks_and_flags_that_disagree_are_named(tmp_path, flags, values, message):
    datasets.fill_caches(job_of(culane(tmp_path)).data)  # what the cache holds must not hide it
    with pytest.raises(InputError, match=message):
        datasets.fill_caches(job_of(culane(tmp_path, flags, values)).data)


def test_predictions_that_match_no_image_are_never_scored_as_zero(tmp_path, capsys):
    culane(tmp_path / "data")
    (tmp_path / "found/0001.MP4").mkdir(parents=True)
    (tmp_path / "found/0001.MP4/00001.lines.txt").write_text("170 60 90 20")
    with pytest.raises(InputError, match=r"matches no image: expected names such as driver/0001\.MP4/00000"):
        raytrain.score("culane", tmp_path / "data", tmp_path / "found")
    (tmp_path / "found").rename(tmp_path / "driver")
    (tmp_path / "found").mkdir()
    (tmp_path / "driver").rename(tmp_path / "found/driver")
    scores = raytrain.score("culane", tmp_path / "data/list/val_gt.txt", tmp_path / "found")
    assert [scores[name] for name in ("true_positives", "false_negatives", "images")] == [1, 5, 4]
    assert "3 of 4 images have no predictions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "keys", "listed", "metric"),
    [
        ("culane", {"train": "test", "val": "test"}, "list/test.txt", "f1"),
        ("tusimple", {"train": "label_data_0313", "val": "label_data_0313"}, "label_data_0313.json", "accuracy"),
    ],
)
def test_real_frames_train_and_their_predictions_score_as_validation_does(
    real_data, tmp_path, kind, keys, listed, metric
):
    root = real_data / kind
    own = task(
        "lanes",
        data={"format": kind, "root": str(root), **keys},
        size=[48, 160],
        batch=4,
        augment=False,
        width=16,
        dropout=0,
        background_weight=0.1,
    )
    result = train(tmp_path / "run", recipe({"a": own}, steps=120, optimizer={"lr": 0.02}))
    raytrain.predict(result.folder, root / listed, out=tmp_path / "out", also=["probabilities"], quiet=True)
    scores = raytrain.score(kind, root / listed, tmp_path / "out/a", ["time_limit=false"] * (kind == "tusimple"))
    assert scores.pop("images") == result.metrics["val/a/samples"]
    assert scores == pytest.approx({name: result.metrics[f"val/a/{name}"] for name in scores}, abs=0.01)
    assert scores[metric] > 0.05
    assert "f1/night" in scores or kind == "tusimple"
    assert len(list(tmp_path.glob("out/a/**/*_1_avg.png"))) == result.metrics["val/a/samples"]
