"""What detection and segmentation tell a shared input about samples that show nothing, or have no label."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import job_of, recipe, save_image, task
from PIL import Image

from raytrain.data.labels.objects import Role
from raytrain.data.split import Split
from raytrain.storage import StoragePath
from raytrain.tasks.base import LABELLED
from raytrain.tasks.segmentation.losses import overlaps


def test_an_image_without_a_counted_object_is_empty():
    detection = job_of(recipe({"a": task("detection")})).data["a"].task
    roles = [[], [Role.REGION, Role.COUNTED], [Role.REGION, Role.NEIGHBOUR], [Role.COUNTED], []]
    split = Split(StoragePath("/"), pa.table({"roles": pa.array(roles, pa.list_(pa.uint8()))}), {}, 0, 0)
    assert detection.Diagnostics(detection).empty_rows(split).tolist() == [True, False, True, False, True]


def test_a_mask_of_background_and_ignored_pixels_is_empty(tmp_path):
    for side, halves in {"train": [(0, 0), (0, 1), (0, 255), (255, 255), (2, 255)], "val": [(1, 2)]}.items():
        (tmp_path / side / "masks").mkdir(parents=True)
        for index, values in enumerate(halves):
            save_image(tmp_path / side / f"images/{index}.png", [index, len(side)])
            mask = np.tile(np.repeat(np.uint8(values), 16), (24, 1))
            Image.fromarray(mask).save(tmp_path / side / f"masks/{index}.png")
    keys = {"format": "mask_folder", "root": str(tmp_path), "classes": 3, "ignore": 255}
    data = job_of(recipe({"a": task("segmentation", data=keys)})).data["a"]
    assert data.task.Diagnostics(data.task).empty_rows(data.train).tolist() == [True, False, True, True, False]


@pytest.mark.parametrize("loss", ["soft_f1", "soft_iou"])
def test_soft_losses_are_those_of_the_labelled_samples_alone(loss):
    segmentation = job_of(recipe({"a": task("segmentation", loss=loss)})).data["a"].task
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, 4, 6, 6, generator=generator, requires_grad=True)
    masks, labelled = torch.randint(4, (5, 6, 6), generator=generator), torch.tensor([1, 0, 1, 1, 0]).bool()

    sums, sums_alone = (overlaps(logits[kept].log_softmax(1), masks[kept, None]) for kept in (slice(None), labelled))
    together = segmentation.batch_losses({"overlaps": sums, LABELLED: labelled})[loss][labelled]
    alone = segmentation.batch_losses({"overlaps": sums_alone})[loss]
    torch.testing.assert_close(together, alone)
    gradient, expected = (torch.autograd.grad(values.mean(), logits)[0] for values in (together, alone))
    torch.testing.assert_close(gradient, expected)
    assert not gradient[~labelled].any()

    sums = overlaps(logits.log_softmax(1), masks[:, None])
    of_none = segmentation.batch_losses({"overlaps": sums, LABELLED: labelled & False})[loss]
    assert of_none.isfinite().all()
    assert not torch.autograd.grad(of_none.sum(), logits)[0].any()
