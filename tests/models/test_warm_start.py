"""A warm start matches tensors and classes by their names, and not by their places."""

import pytest
import timm
import torch
from helpers import ENCODER, checkpoint, image_folder, job_of, recipe, task, train, weights
from safetensors.torch import save_file

import raytrain
from raytrain import InputError
from raytrain.models.class_rows import ClassRows
from raytrain.models.multitask import MultiTaskModel


def test_rows_follow_their_classes_names(tmp_path):
    def keys(folder, labels):
        return recipe({"a": task("classification", data=image_folder(tmp_path / folder, labels))})

    result = train(tmp_path / "run", keys("old", ("cat", "dog")))
    raytrain.export(result.folder, out=tmp_path / "model.safetensors", quiet=True)
    old, wider = weights(result)["heads.a.linear.weight"], keys("new", ("ant", "cat", "cow", "dog"))
    fresh = job_of(wider).initial_weights["heads.a.linear.weight"]
    for source in (result.folder, f"{result.folder}/{result.weights}", tmp_path / "model.safetensors"):
        started = job_of(wider, {"warm_start": str(source)}).initial_weights["heads.a.linear.weight"]
        assert torch.equal(started, torch.stack([fresh[0], old[0], fresh[2], old[1]]))
    same_count = job_of(keys("other", ("bat", "cat")), {"warm_start": result.folder}).initial_weights
    assert torch.equal(same_count["heads.a.linear.weight"][1], old[0])


@pytest.mark.parametrize(
    ("kind", "keys", "output", "axis"),
    [
        ("segmentation", {}, "logits", 1),
        ("segmentation", {"head": "fcn8s"}, "logits", 1),
        ("detection", {}, "scores", 2),
        ("detection", {"head": "fastbox"}, "first_logits", 2),
        ("embedding", {}, "logits", 1),
    ],
)
def test_a_head_says_the_same_of_each_class_in_another_order_and_beside_a_new_one(kind, keys, output, axis):
    job = job_of(recipe({"a": task(kind, **keys)}))
    own, images = job.tasks["a"], torch.randn(2, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    old_classes, old = list(own.classes), MultiTaskModel(job.recipe, job.tasks)
    for parameter in old.parts["heads.a"].parameters():
        parameter.data += 0.1 * torch.rand_like(parameter)
    own.classes = [*reversed(old_classes), "new"]
    new = MultiTaskModel(job.recipe, job.tasks)
    rows, stored = ClassRows(own, new.features["a"], old_classes), old.state_dict()
    for name, target in new.state_dict().items():
        is_head = name.startswith("heads.a.")
        target.copy_(rows.carried(name.removeprefix("heads.a."), stored[name], target) if is_head else stored[name])
    outputs = []
    for model in (old, new):
        outputs.append(model.head("a")(model.eval().use_norm_stats(["a"]).encode(images, ["a"])))
    count, others = len(old_classes), outputs[0][output].shape[axis] - len(old_classes)
    expected, found = (each[output].narrow(axis, others, count) for each in outputs)
    torch.testing.assert_close(found.flip(axis), expected)
    if kind == "detection":
        torch.testing.assert_close(outputs[1]["boxes"], outputs[0]["boxes"])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("test_vit", {}),
        ("test_convnext", {}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1]}),
    ],
)
def test_a_plain_timm_file_fills_the_whole_encoder(tmp_path, model, options):
    plain = timm.create_model(model, **options).state_dict()
    plain = {name: torch.rand_like(tensor) for name, tensor in plain.items()}
    save_file(plain, tmp_path / "plain.safetensors")
    keys = recipe({"a": task("classification", size=224)}, encoder={"model": model, "options": options})
    started = job_of(keys, {"warm_start": str(tmp_path / "plain.safetensors")}).initial_weights
    sums = {tensor.sum().item() for tensor in plain.values()}
    assert all(
        tensor.contiguous().sum().item() in sums for name, tensor in started.items() if name.startswith("encoder.")
    )


def test_a_file_of_another_network_is_refused(tmp_path):
    other = timm.create_model(ENCODER["model"], channels=[8, 24, 24, 24], stem_width=8)
    torch.save(other.state_dict(), tmp_path / "other.pt")
    with pytest.raises(InputError, match="seems to hold another network"):
        job_of(recipe(warm_start=str(tmp_path / "other.pt")))
    assert job_of(recipe(warm_start={"source": str(tmp_path / "other.pt"), "modules": "encoder.layer1"}))


def test_a_task_that_goes_on_alone_keeps_its_own_statistics(tmp_path):
    tasks = {"a": task("classification"), "b": task("lanes")}
    train(tmp_path, recipe(tasks))
    started, stored = (
        job_of(recipe({"b": tasks["b"]}, warm_start=str(tmp_path))).initial_weights,
        checkpoint(tmp_path, 6),
    )
    assert torch.equal(started["encoder.bn1.running_mean"], stored["statistics.b.bn1.running_mean"])
    assert not torch.equal(started["encoder.bn1.running_mean"], stored["encoder.bn1.running_mean"])
