"""Each task type's own mathematics, against worked examples and plain loops."""

import itertools

import numpy as np
import pytest
import torch
from helpers import job_of, recipe, task
from torch.nn import functional

from raytrain.encoders.base import Features, Maps
from raytrain.encoders.narrow_conv import NarrowConv2d
from raytrain.encoders.quick_elu import QuickElu
from raytrain.models.multitask import MultiTaskModel
from raytrain.tasks import pixels
from raytrain.tasks.embedding.losses import hardest_distances, soft_margin
from raytrain.tasks.embedding.ranking import Entries, ranking_scores
from raytrain.tasks.segmentation import road_scores
from raytrain.tasks.segmentation.heads import Fcn8s, Upsampling
from raytrain.tasks.segmentation.task import foreground_histogram

COMPASS = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])


@pytest.mark.parametrize(("labels", "loss"), [([0, 0, 1, 1], 0.693147), ([0, 1, 0, 1], 1.028333), ([0] * 4, 0)])
def test_triplet_examples(labels, loss):
    features = COMPASS.clone().requires_grad_()
    found = soft_margin(*hardest_distances(features, torch.tensor(labels))).mean()
    found.backward()
    assert found.item() == pytest.approx(loss, abs=1e-6)
    assert features.grad.isfinite().all()


def entries(angles, labels, cameras):
    angles = torch.tensor(angles, dtype=torch.float32)
    return Entries(torch.stack([angles.cos(), angles.sin()], 1), torch.tensor(labels), torch.tensor(cameras))


def test_market_protocol_example():
    gallery = entries([0.1, 0.2, 0.4, 0.5, 0.6], [1, 2, 1, 0, 1], [1, 1, 2, 2, 3])
    scores = ranking_scores(entries([0, 0], [1, 9], [1, 1]), gallery)
    assert (scores["rank1"], scores["rank5"], scores["map"], scores["queries"]) == (0, 1, 0.5, 1)
    assert scores["map_trapezoid"] == pytest.approx(1 / 3)


def test_collapsed_features_do_not_score():
    assert ranking_scores(entries([0], [1], [1]), entries([0, 0], [1, 2], [2, 2]))["rank1"] == 0


def test_ranking_matches_a_plain_loop():
    generator = torch.Generator().manual_seed(0)
    labels, cameras = (torch.randint(count, (300,), generator=generator) for count in (40, 3))
    features = functional.normalize(
        torch.randn(40, 6, generator=generator)[labels] + 0.6 * torch.randn(300, 6, generator=generator)
    )
    firsts, precisions = [], []
    for query in range(60):
        ranked = sorted(range(60, 300), key=lambda entry: torch.dist(features[query], features[entry]))
        kept = [entry for entry in ranked if (labels[entry], cameras[entry]) != (labels[query], cameras[query])]
        if good := [place for place, entry in enumerate(kept, 1) if labels[entry] == labels[query]]:
            firsts.append(good[0])
            precisions.append(np.mean([hit / place for hit, place in enumerate(good, 1)]))
    everything = Entries(features, labels, cameras)
    scores = ranking_scores(everything[:60], everything[60:])
    assert [scores[f"rank{k}"] for k in (1, 5, 20)] == pytest.approx(
        [np.mean(np.array(firsts) <= k) for k in (1, 5, 20)]
    )
    assert scores["map"] == pytest.approx(np.mean(precisions))


def test_kitti_example():
    truth = torch.tensor([1, 1, 1, 1, 0, 0, 0, 0, 255], dtype=torch.uint8)
    probability = torch.tensor([0.9, 0.7, 0.55, 0.25, 0.65, 0.35, 0.3, 0.1, 0.99])
    scores = road_scores.kitti_scores(foreground_histogram(truth, probability).numpy())
    assert list(scores.values()) == pytest.approx([0.75, 90 / 255, 0.837662, 0.75, 0.75, 0.25, 0.25])


def test_mean_iou_leaves_out_ignored_pixels_and_absent_classes():
    truth, guess = torch.tensor([0, 0, 1, 1, 1, 255], dtype=torch.uint8), torch.tensor([0, 1, 1, 1, 0, 2])
    assert pixels.ious(pixels.count_pairs(truth, guess, 3, 3)).nanmean() == pytest.approx((1 / 3 + 2 / 4) / 2)


@pytest.mark.parametrize("factor", [1, 2, 8, 7])
def test_upsampling_starts_as_bilinear_interpolation(factor):
    scores = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    expected = functional.interpolate(scores, scale_factor=factor, mode="bilinear")
    torch.testing.assert_close(Upsampling(3, factor)(scores, expected.shape), expected)


@pytest.mark.parametrize("rounding", [np.ceil, np.floor])
def test_fcn_fits_any_size_however_the_encoder_rounds(rounding):
    maps = [torch.zeros(1, 4, int(rounding(75 / stride)), int(rounding(122 / stride))) for stride in (8, 16, 32)]
    assert Fcn8s(Features([4] * 3, [8, 16, 32]), 5, None)(Maps(maps, (75, 122)))["logits"].shape == (1, 5, 75, 122)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_narrow_convolution_has_the_right_values_and_gradients_on_every_small_map(stride, bfloat16):
    torch.manual_seed(0)
    layer = NarrowConv2d(128, 48, 3, stride, 1).to(memory_format=torch.channels_last)
    for height, width in itertools.product((1, 2, 3, 4, 7), (1, 2, 3, 4, 7)):
        maps = torch.randn(16, 128, height, width).to(memory_format=torch.channels_last).requires_grad_()
        expected = functional.conv2d(maps, layer.weight, layer.bias, stride, 1)
        with torch.autocast("cpu", enabled=bfloat16):
            found = layer(maps).float()
        pull = torch.randn_like(expected)
        results = [[each, *torch.autograd.grad(each, [maps, layer.weight], pull)] for each in (found, expected)]
        for ours, plain in zip(*results, strict=True):
            assert (ours - plain).norm() / plain.norm() < (0.01 if bfloat16 else 1e-5), (height, width)


HEADS = ("aligned", "pyramid", "fastbox")


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet", "swin_tiny_patch4_window7_224"])
def test_every_head_fits_other_kinds_of_encoder(name):
    tasks = {kind: task(kind, size=[64, 96]) for kind in ("classification", "segmentation", "embedding")}
    tasks |= {head: task("detection", size=[64, 96], head=head) for head in HEADS}
    tasks["fcn"] = task("segmentation", size=[64, 96], head="fcn8s")
    job = job_of(recipe(tasks, encoder=name))
    model, images = MultiTaskModel(job.recipe, job.tasks), torch.randn(2, 3, 64, 96)
    outputs = model.eval().serve(images, list(tasks))
    assert outputs["classification"]["probabilities"].shape == (2, 3)
    assert outputs["segmentation"]["probabilities"].shape == outputs["fcn"]["probabilities"].shape == (2, 4, 64, 96)
    assert outputs["embedding"]["features"].norm(dim=1).tolist() == pytest.approx([1, 1])
    assert [outputs[head]["scores"].shape[::2] for head in HEADS] == [(2, 3)] * 3


def test_deepsort_has_its_published_size():
    job = job_of(recipe({"a": task("embedding", size=[128, 64])}, encoder="deepsort"))
    model = MultiTaskModel(job.recipe, job.tasks)
    assert sum(each.numel() for each in model.trainable_parameters(["encoder"]).values()) == 2_800_864
    shapes = [tuple(each.shape[1:]) for each in model.backbone(torch.rand(2, 3, 128, 64))]
    assert shapes == [(32, 64, 32), (64, 32, 16), (128, 16, 8), (128, 1, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quick_elu_has_the_same_values_and_gradients(dtype):
    values = torch.cat([torch.linspace(-30, 30, 999), torch.linspace(-1e-3, 1e-3, 99)]).to(dtype).requires_grad_()
    found, expected = QuickElu()(values), functional.elu(values)
    gradients = [torch.autograd.grad(each.sum(), values)[0] for each in (found, expected)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients, atol=torch.finfo(dtype).eps, rtol=0)


def test_two_classes_are_also_scored_without_a_threshold():
    binary = job_of(recipe({"a": task("classification", positive="disc")})).tasks["a"]
    logits = torch.tensor([[0.0, -1], [0, -2], [0, -3], [5, 1]])  # each is called negative
    scores = binary.metrics(binary.tally({"logits": logits}, {"label": torch.tensor([1, 0, 1, 0])}))
    assert (scores["recall"], scores["average_precision"]) == (0, pytest.approx((1 + 2 / 3) / 2))
