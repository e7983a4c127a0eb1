"""Classes that a dataset does not label: losses against plain loops, and metrics on worked examples."""

import pytest
import torch
from helpers import recipe, task
from torch.nn import functional

from raytrain import registry
from raytrain.data.decoders import IGNORE
from raytrain.data.labels.objects import Role
from raytrain.recipe.loading import load_recipe
from raytrain.tasks.detection import anchor_free, fastbox, geometry
from raytrain.tasks.partial_labels import LABELLED_CLASSES


def task_with(kind, classes, **keys):
    built = registry.task_class(kind)(load_recipe(recipe({"a": task(kind, **keys)})).tasks["a"])
    built.classes = classes
    return built


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def assert_same_with_gradients(found, expected, leaf):
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(values.sum(), leaf, retain_graph=True)[0] for values in (found, expected)]
    torch.testing.assert_close(*gradients)
    return gradients[0]


# The first image's dataset labels cars, and the second's people and bikes.
OBJECTS = ["car", "person", "bike"]
BOXES = {
    "boxes": torch.tensor([[[2.0, 2, 20, 22]], [[26, 20, 46, 44]]]),
    "classes": torch.tensor([[1], [3]]),
    "roles": torch.full((2, 1), Role.COUNTED),
    LABELLED_CLASSES: torch.tensor([[1, 0, 0], [0, 1, 1]], dtype=torch.uint8),
}
CELLS = geometry.cells_of(torch.zeros(2, 1, 6, 6), 8)


def test_the_anchor_free_loss_is_a_sum_over_the_labelled_classes():
    logits, boxes = random(2, 36, 3), geometry.corners(CELLS[..., :2], torch.full((2, 36, 2), 16.0))
    found = task_with("detection", OBJECTS, head="pyramid").losses(
        {"logits": logits, "boxes": boxes, "cells": CELLS}, BOXES
    )["score"]

    _, positive, _ = anchor_free.targets(CELLS[0], BOXES)
    ious = geometry.paired_ious(boxes, BOXES["boxes"].expand(-1, 36, -1))[0]
    expected = torch.zeros(2)
    for image, label in [(0, 0), (1, 1), (1, 2)]:
        target = ious[image] * positive[image] * (BOXES["classes"][image, 0] == label + 1)
        score = logits[image, :, label].sigmoid()
        expected[image] += ((score - target) ** 2 * -(target * score.log() + (1 - target) * (1 - score).log())).sum()
    gradient = assert_same_with_gradients(found, expected, logits)
    assert positive.any(1).all()
    assert gradient.any(1).tolist() == BOXES[LABELLED_CLASSES].bool().tolist()


@pytest.mark.parametrize(("term", "weight"), [("confidence", 1), ("rezoom_confidence", 0.1)])
def test_fastbox_takes_an_unlabelled_class_for_background(term, weight):
    detection = task_with("detection", OBJECTS, head="fastbox", fastbox={"rezoom_positive": "cell"})
    logits, boxes = random(2, 36, 4), random(2, 36, 4)
    outputs = {"cells": CELLS, "first": boxes, "refined": boxes, "first_logits": logits, "refined_logits": logits}

    labels, expected = fastbox.targets(detection.spec.fastbox, CELLS[0], BOXES)[0], torch.zeros(2)
    for image, background in enumerate([[0, 2, 3], [0, 1]]):
        for cell, label in enumerate(labels[image].tolist()):
            expected[image] -= logits[image, cell].softmax(0)[[label] if label else background].sum().log() / 36
    assert labels.any(1).all()
    assert_same_with_gradients(detection.losses(outputs, BOXES)[term], weight * expected, logits)


def test_finding_an_unlabelled_object_is_no_false_positive():
    detection = task_with("detection", OBJECTS, head="pyramid", max_boxes=1)
    # Each image has its own object at 0.6 and, at 0.9, one of a class that only the other's dataset labels.
    boxes = torch.stack([BOXES["boxes"][:, 0], BOXES["boxes"].flip(0)[:, 0]], 1)
    scores = torch.tensor([[[0.6, 0, 0], [0, 0, 0.9]], [[0, 0, 0.6], [0.9, 0, 0]]])
    outputs = {"boxes": boxes, "scores": scores, "logits": scores, "cells": CELLS[:, :2]}
    batch = BOXES | {"true_boxes": BOXES["boxes"], "frame": torch.full((2, 2), 48), "difficulties": torch.zeros(2, 1)}
    batch["areas"] = torch.zeros(2, 1)
    scores = detection.metrics(detection.tally(outputs, batch))
    assert scores["ap50"] == scores["ap50/car"] == scores["ap50/bike"] == 1

    del batch[LABELLED_CLASSES]
    detection.spec.max_boxes = 2
    assert detection.metrics(detection.tally(outputs, batch))["ap50"] == 0.5


# The datasets of three images label: background and road; background and car; road and sky, with no background.
REGIONS = ["background", "road", "car", "sky"]
MASKS = {
    "mask": torch.tensor([[[0, 0, 1, 1, IGNORE]], [[0, 0, 0, 2, 2]], [[1, 1, 3, 3, IGNORE]]], dtype=torch.uint8),
    LABELLED_CLASSES: torch.tensor([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]], dtype=torch.uint8),
}
MEANINGS = [{0: [0, 2, 3], 1: [1]}, {0: [0, 1, 3], 2: [2]}, {1: [1], 3: [3]}]


def labelled_pixels(logits):
    """Each one's image and label, and the probability of each label that its dataset has."""
    for image, meanings in enumerate(MEANINGS):
        for pixel, label in enumerate(MASKS["mask"][image, 0].tolist()):
            probabilities = logits[image, :, 0, pixel].softmax(0)
            if label != IGNORE:
                yield image, label, {given: probabilities[classes].sum() for given, classes in meanings.items()}


def test_cross_entropy_is_that_of_what_each_label_may_mean():
    logits, weights, expected = random(3, 4, 1, 5), [0.5, 1, 2, 3], torch.zeros(3)
    for image, label, probabilities in labelled_pixels(logits):
        expected[image] -= weights[label] * probabilities[label].log()
    segmentation = task_with("segmentation", REGIONS, class_weights=weights)
    assert_same_with_gradients(segmentation.losses({"logits": logits}, MASKS)["cross_entropy"], expected, logits)
    torch.testing.assert_close(segmentation.tally({"logits": logits}, MASKS).rows["loss"], expected)


@pytest.mark.parametrize("loss", ["soft_f1", "soft_iou"])
def test_soft_losses_sum_only_the_labelled_classes(loss):
    logits, shared, total = random(3, 4, 1, 5), torch.zeros(4), torch.zeros(4)
    for _, label, probabilities in labelled_pixels(logits):
        shared[label] += probabilities[label]
        total[label] += 1
        for given, probability in probabilities.items():
            total[given] += probability
    expected = 1 - (2 * shared[1:].sum() / total[1:].sum() if loss == "soft_f1" else (shared / (total - shared)).mean())
    segmentation = task_with("segmentation", REGIONS, loss=loss)
    outputs = segmentation.outputs(lambda _: {"logits": logits}, None, MASKS)
    assert_same_with_gradients(segmentation.batch_losses(outputs)[loss].mean(), expected, logits)


def test_a_pixel_of_an_unlabelled_class_is_no_false_positive():
    # The cars of the first image and the road of the second lie on background, and are right. The other two cars miss
    # a pixel of road each.
    guesses = torch.tensor([[[2, 0, 1, 2, 2]], [[1, 1, 0, 2, 2]], [[1, 2, 3, 3, 0]]])
    segmentation = task_with("segmentation", REGIONS)
    logits = 30.0 * functional.one_hot(guesses, 4).permute(0, 3, 1, 2)
    scores = segmentation.metrics(segmentation.tally({"logits": logits}, MASKS))
    assert scores["miou"] == pytest.approx((5 / 6 + 2 / 4 + 1 + 1) / 4)
    assert scores["pixel_accuracy"] == pytest.approx(11 / 13)
    assert (scores["precision"], scores["recall"], scores["false_positive_rate"]) == (1, 6 / 8, 0)
