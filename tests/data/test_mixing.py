"""Mosaic, mixup and CutMix: the labels must still describe the pixels."""

import numpy as np
import pytest
import torch
from helpers import batches, checkpoint, differing, job_of, recipe, shared_recipe, task, train, trainer_of, weights
from PIL import Image
from torch.nn import functional

import raytrain
from raytrain import InputError
from raytrain.data.batch import Uploader
from raytrain.data.labels.objects import Role
from raytrain.data.mixing import SHARES, Mix
from raytrain.devices import CPU
from raytrain.plan.partners import MIX_DRAWS, MIX_KIND, MixKind
from raytrain.plan.samplers import described
from raytrain.recipe.input_spec import Augment

HEIGHT, WIDTH, SAMPLES = 40, 56, 64


def only(**chances):
    return Augment(**chances).model_dump()


def mix_of(kind, count):
    """Each image's pixels hold its index, row and column."""
    places = torch.meshgrid(*map(torch.arange, (count, HEIGHT, WIDTH)), indexing="ij")
    images = torch.stack(places, -1).byte().expand(SAMPLES, -1, -1, -1, -1)
    draws = torch.rand(SAMPLES, 10, generator=torch.Generator().manual_seed(0))
    batch = {"image": images, MIX_KIND: torch.full((SAMPLES,), kind), MIX_DRAWS: draws}
    return Mix(batch, may_blend=True), images


@pytest.mark.parametrize(("kind", "count"), [(MixKind.MOSAIC, 4), (MixKind.CUTMIX, 2), (MixKind.CUTMIX, 4)])
def test_boxes_masks_and_shares_follow_the_pixels(kind, count):
    mix, images = mix_of(kind, count)
    boxes = torch.tensor([10.0, 8, 36, 30]).expand(SAMPLES, count, 1, 4)
    source, rows, columns = mix.images(images).unbind(-1)
    assert torch.equal(mix.masks(images[..., 0]), source.byte())
    assert len({tuple(picture.flatten().tolist()) for picture in source}) > SAMPLES / 2
    moved, seen = mix.boxes(boxes)
    for index in range(count):
        assert mix.labels({}, [])[SHARES][:, index] == pytest.approx((source == index).float().mean((1, 2)), abs=1e-6)
        shows_object = (source == index) & (rows >= 8) & (rows < 30) & (columns >= 10) & (columns < 36)
        assert seen[:, index] == pytest.approx(shows_object.sum((1, 2)) / (22 * 26), abs=1e-6)
        for pixels, box in zip(shows_object, moved[:, index].tolist(), strict=True):
            if pixels.any() and (index or kind == MixKind.MOSAIC):  # a covered object keeps its whole box
                assert Image.fromarray(pixels.numpy()).getbbox() == tuple(box)


def test_mixup_blends_pixels_and_deals_out_a_masks_labels_in_the_same_share():
    mix, images = mix_of(MixKind.MIXUP, 2)
    shares = mix.labels({}, [])[SHARES][:, 1]
    assert 0.2 <= shares.min() < 0.25 and 0.45 < shares.max() <= 0.5
    torch.testing.assert_close(mix.images(images)[..., 0], shares[:, None, None].expand(-1, HEIGHT, WIDTH))
    assert mix.masks(images[..., 0]).float().mean((1, 2)) == pytest.approx(shares, abs=0.01)
    assert (mix.boxes(torch.tensor([1.0, 2, 30, 20]).expand(SAMPLES, 2, 1, 4))[1] == 1).all()


def test_a_sample_that_is_not_mixed_is_untouched():
    mix, images = mix_of(MixKind.NONE, 4)
    assert torch.equal(mix.images(images), images[:, 0].float())
    assert mix.boxes(torch.tensor([1.0, 2, 30, 20]).expand(SAMPLES, 4, 1, 4))[1].tolist() == [[1, 0, 0, 0]] * SAMPLES


def test_partners_follow_from_the_position_and_have_the_same_labels():
    counts = {"segmentation": 30, "detection": 12, "classification": 20}
    data = job_of(shared_recipe(counts, {"augment": only(mosaic=0.5, mixup=0.2, cutmix=0.1)})).inputs["camera"]
    plan = described(data.sampler(7), np.arange(4000))
    rows = plan["table rows"]
    assert np.bincount(plan[MIX_KIND]) / 4000 == pytest.approx([0.5, 0.2, 0.1, 0.2], abs=0.025)
    assert np.array_equal(rows[:, 0], data.input.sampler(data.train.table, 7).rows(np.arange(4000)))
    assert len(np.unique(rows[plan[MIX_KIND] == MixKind.MOSAIC, 1:])) == 30
    for name in ("detection", "classification"):
        is_labelled = data.train.table[f"{name}::is labelled"].to_numpy()[rows]
        assert (is_labelled == is_labelled[:, :1]).all()
    for name, values in described(data.sampler(7), np.arange(1001, 4000, 3)).items():
        assert np.array_equal(values, plan[name][1001::3])


def test_on_a_shared_input_boxes_still_frame_their_masks():
    camera = {"size": 64, "augment": only(mosaic=1, flip=0.5, scale=(0.8, 1.2), shift=0.1)}
    with trainer_of(shared_recipe({"segmentation": 30, "detection": 30}, camera)) as trainer:
        batch = next(batches(trainer, "camera"))
    columns = (batch[f"detection::{name}"].tolist() for name in ("boxes", "classes", "roles"))
    assert (batch["detection::roles"] == Role.COUNTED).sum(1).max() > 1
    for mask, *objects in zip(batch["segmentation::mask"], *columns, strict=True):
        unframed = mask.clone()
        for box, number, role in zip(*objects, strict=True):
            left, top, right, bottom = (
                max(0, round(side) + margin) for side, margin in zip(box, (-1, -1, 1, 1), strict=True)
            )
            inside = unframed[top:bottom, left:right]
            assert role != Role.COUNTED or (mask[top:bottom, left:right] == number).any()
            inside[(inside == number) & bool(role)] = 0
        assert set(unframed.unique().tolist()) <= {0, 255}


def test_a_class_is_learned_in_the_share_of_its_image():
    with trainer_of(recipe({"a": task("classification", augment=only(cutmix=0.5, mixup=0.5))})) as trainer:
        batch, classification = next(batches(trainer, "a")), trainer.model.tasks["a"]
    logits = torch.randn(8, 3)
    soft = (functional.one_hot(batch["label of each image"], 3) * batch[SHARES][..., None]).sum(1)
    assert (soft.amax(1) < 1).any()
    expected = functional.cross_entropy(logits, soft, reduction="none", label_smoothing=0.1)
    torch.testing.assert_close(classification.losses({"logits": logits}, batch)["cross_entropy"], expected)


def test_a_mirror_negates_the_number_of_every_image_in_a_mix():
    def numbers(flip):
        with trainer_of(recipe({"a": task("attributes", augment=only(mixup=1, flip=flip))})) as trainer:
            return next(batches(trainer, "a"))["numbers of each image"]

    torch.testing.assert_close(numbers(1), -numbers(0))


def test_mixing_ends_before_the_run_does():
    with trainer_of(recipe({"a": task("detection", augment=only(mosaic=1))}, steps=10)) as trainer:
        data, transform = trainer.job.inputs["a"], trainer.step.transforms["a"]
        plan = described(data.sampler(0), np.arange(4))
        block = data.train.joined(plan, data.train.reader.read(data.train.request(plan["table rows"].ravel())))
        batch = Uploader(CPU)(block) | {"draws": torch.rand(4, 22)}
    assert transform(batch, 7)["boxes"].shape == (4, 4, 4)
    assert torch.equal(transform(batch, 8)["boxes"], batch["boxes"][:, 0])


def test_a_mixed_run_resumes_exactly(tmp_path):
    counts = {"segmentation": 30, "detection": 12, "attributes": 20}
    keys = shared_recipe(counts, {"augment": {"mosaic": 0.4, "mixup": 0.3, "cutmix": 0.3}}, every={"checkpoint": 3})
    unbroken = weights(train(tmp_path, keys))
    assert differing(unbroken, checkpoint(tmp_path, 3))
    (tmp_path / "checkpoints/step-00000006/checkpoint.json").unlink()
    assert not differing(weights(raytrain.resume(tmp_path, quiet=True)), unbroken)


@pytest.mark.parametrize(
    ("kind", "augment", "message"),
    [
        ("embedding", {"mixup": 0.1}, "the labels of embedding cannot be mixed"),
        ("lanes", {"mosaic": 0.1}, "the labels of lanes cannot be mixed"),
        ("detection", {"mosaic": 0.7, "cutmix": 0.4}, "may add up to 1 at most"),
    ],
)
def test_what_cannot_be_mixed_is_refused(kind, augment, message):
    with pytest.raises(InputError, match=message):
        job_of(recipe({"a": task(kind, augment=augment)}))
