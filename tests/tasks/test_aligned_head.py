"""The default detection head's assignment and losses, against plain loops."""

import itertools
import math

import pytest
import torch
from helpers import job_of, recipe, task
from torchvision.ops import box_iou

from raytrain.data.labels.objects import Role
from raytrain.encoders.base import Features, Maps
from raytrain.recipe.loading import load_recipe
from raytrain.tasks.detection import aligned
from raytrain.tasks.detection.assignment import Grid, assigned
from raytrain.tasks.partial_labels import LABELLED_CLASSES

GRIDS = [Grid(3, 4, 32), Grid(6, 8, 16), Grid(12, 16, 8)]
CELLS = [(x, y, grid.stride) for grid in GRIDS for y in range(grid.rows) for x in range(grid.columns)]


def random_boxes(count, smallest, largest):
    centres, sizes = (
        torch.rand(count, 2) * torch.tensor([128, 96]),
        smallest + (largest - smallest) * torch.rand(count, 2),
    )
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1)


def objects(boxes, classes, roles=None):
    roles = roles or [Role.COUNTED] * len(classes)
    return {
        "boxes": torch.as_tensor(boxes)[None].float(),
        "classes": torch.tensor([classes]),
        "roles": torch.tensor([roles]),
    }


def plain_qualities(truth, classes, boxes, scores):
    ious, claims = box_iou(truth, boxes).clamp(min=1e-3).tolist(), []
    for index, (left, top, right, bottom) in enumerate(truth.tolist()):
        middle, reach = ((left + right) / 2, (top + bottom) / 2), (max(right - left, 8) / 2, max(bottom - top, 8) / 2)
        fitness = {
            cell: scores[cell, classes[index] - 1].item() ** 0.5 * ious[index][cell] ** 6
            for cell, (*place, stride) in enumerate(CELLS)
            if all(
                abs(place[axis] - math.floor(middle[axis] / stride)) <= 2
                and abs((place[axis] + 0.5) * stride - middle[axis]) <= reach[axis]
                for axis in (0, 1)
            )
        }
        claims += [(index, cell, fitness[cell]) for cell in sorted(fitness, key=fitness.get)[-10:]]
    winners = {cell: index for index, cell, _ in sorted(claims, key=lambda claim: (ious[claim[0]][claim[1]], claim[0]))}
    qualities = {}
    for index, won in itertools.groupby((claim for claim in claims if winners[claim[1]] == claim[0]), lambda c: c[0]):
        won = {cell: fitness for _, cell, fitness in won}
        best_iou = max(ious[index][cell] for cell in won)
        qualities |= {(index, cell): fitness / max(won.values()) * best_iou for cell, fitness in won.items()}
    return qualities


@pytest.mark.parametrize("seed", range(4))
def test_assignment_equals_a_plain_loop(seed):
    torch.manual_seed(seed)
    truth, classes = random_boxes(12, 2, 70), torch.randint(1, 4, (12,)).tolist()
    centres = torch.tensor([[(x + 0.5) * stride, (y + 0.5) * stride] for x, y, stride in CELLS])
    boxes = torch.cat([centres - 25 * torch.rand(len(CELLS), 2), centres + 25 * torch.rand(len(CELLS), 2)], 1)
    scores = torch.rand(len(CELLS), 3)
    targets = {
        name: values[0] for name, values in assigned(GRIDS, boxes[None], scores[None], objects(truth, classes)).items()
    }
    found = {
        (index, targets["chosen"][index, rank].item()): targets["quality"][index, rank].item()
        for index, rank in targets["is_won"].nonzero().tolist()
    }
    assert found == pytest.approx(plain_qualities(truth, classes, boxes, scores), abs=1e-4)


def head_and_maps(classes=2):
    torch.manual_seed(0)
    spec = load_recipe(recipe({"a": task("detection", width=32)})).tasks["a"]
    maps = Maps([torch.randn(1, 8, grid.rows, grid.columns) for grid in reversed(GRIDS)], (96, 128))
    return spec, aligned.Head(spec, Features([8] * 3, [8, 16, 32]), classes), maps


def test_it_fits_a_box_smaller_than_a_cell_and_one_as_large_as_the_image():
    spec, head, maps = head_and_maps()
    batch = objects([[64.5, 40.5, 67.5, 43.5], [1, 2, 126, 95]], [1, 2])
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 120)
        optimizer.zero_grad()
        sum(aligned.losses(spec, head(maps, batch), batch).values()).backward()
        optimizer.step()
    outputs = head(maps)
    best = outputs["scores"][0].max(0)
    assert box_iou(outputs["boxes"][0, best.indices], batch["boxes"][0]).diag().min() > 0.8
    assert best.values.min() > 0.3


def test_regions_padding_and_empty_images_teach_nothing_wrong():
    spec, head, maps = head_and_maps()
    batch = objects([[0, 0, 64, 96], [0, 0, 0, 0]], [0, 0], [Role.REGION, Role.NONE])
    outputs = head(maps, batch)
    terms = aligned.losses(spec, outputs, batch)
    (gradient,) = torch.autograd.grad(sum(terms.values()), outputs["logits"])
    is_in_region = torch.tensor([(x + 0.5) * stride < 64 for x, _, stride in CELLS])
    assert terms["box"] == terms["distribution"] == 0
    assert (gradient[0, is_in_region] == 0).all() and (gradient[0, ~is_in_region] > 0).all()


def test_a_class_that_the_dataset_does_not_label_gets_no_gradient():
    spec, head, maps = head_and_maps()
    batch = objects([[10, 10, 60, 50]], [2]) | {LABELLED_CLASSES: torch.tensor([[0, 1]], dtype=torch.uint8)}
    outputs = head(maps, batch)
    (gradient,) = torch.autograd.grad(aligned.losses(spec, outputs, batch)["score"], outputs["logits"])
    assert gradient[0].any(0).tolist() == [False, True]


def test_an_object_of_a_rare_class_weighs_more():
    # Of 16 pictures, 11 show a disc or a square, and 5 a triangle.
    data = [{"format": "shapes", "samples": 16, "val_samples": 3, "rename": {"square": "disc"}}]
    job = job_of(recipe({"a": task("detection", data=data)}))
    table, classes = job.data["a"].train.table, job.tasks["a"].classes
    weights = {
        classes[number[0] - 1]: weight[0]
        for number, weight in zip(*table.select(["classes", "rarities"]).to_pydict().values(), strict=True)
    }
    assert weights["triangle"] / weights["disc"] == pytest.approx(math.sqrt(11 / 5))
    assert 11 * weights["disc"] + 5 * weights["triangle"] == pytest.approx(16)
