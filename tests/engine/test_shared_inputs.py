"""Several heads on one encoder pass, with labels missing: against plain masked loops, on one rank and on two."""

import contextlib
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    ENCODER,
    PLAIN_LOSS,
    batches,
    differing,
    job_of,
    on_input,
    plain_copy,
    recipe,
    rows,
    shared_recipe,
    task,
    train,
    trainable,
    trainer_of,
    untimed_rows,
    weights,
)
from PIL import Image
from torch import distributed, nn
from torch.nn import functional

import raytrain
from raytrain import InputError
from raytrain.data.batch import select
from raytrain.data.columns import task_view
from raytrain.data.prefetcher import read_here
from raytrain.devices import CPU, tuned
from raytrain.distributed.context import DistributedContext
from raytrain.engine.trainer import Trainer
from raytrain.optim.balance_methods import METHODS, Evidence
from raytrain.recipe.loading import load_recipe
from raytrain.tasks.base import LABELLED

SGD = {"type": "sgd", "lr": 0.01}
PARTLY = {"segmentation": 30, "detection": 12, "classification": 20}
FRAMES = 40


def has_label(kind, frame):
    return {"masks": frame % 2 == 0, "labels": frame % 4 < 2, "tags": frame % 5 < 3}[kind]


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Frame n is grey n, with a bright column at n, which its mask, its box and its tag all tell."""
    root, lines = tmp_path_factory.mktemp("frames"), {"train": [], "val": []}
    for frame in range(FRAMES + 6):
        split, name = "train" if frame < FRAMES else "val", f"{frame:02d}"
        pixels, mask = np.full((48, 48, 3), frame, np.uint8), np.zeros((48, 48), np.uint8)
        pixels[:, frame : frame + 2], mask[:, frame : frame + 2] = 255, 1
        for folder in ("images", "masks", "labels"):
            (root / folder / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"images/{split}/{name}.png")
        if has_label("masks", frame):
            Image.fromarray(mask).save(root / f"masks/{split}/{name}.png")
        if has_label("labels", frame):
            box = f"0 {(frame + 1) / 48} 0.5 {2 / 48} 1" if frame % 8 else ""
            (root / f"labels/{split}/{name}.txt").write_text(box)
        if has_label("tags", frame):
            lines[split].append(f"../images/{split}/{name}.png {'ab'[frame % 3 == 0]}")
    (root / "lists").mkdir()
    for split in lines:
        (root / f"lists/{split}.txt").write_text("\n".join(lines[split]))
    return root


def frames_recipe(root, camera=(), **keys):
    tasks = {
        "masks": task("segmentation", data={"format": "mask_folder", "root": str(root)}, **PLAIN_LOSS["segmentation"]),
        "labels": task("detection", data={"format": "yolo", "root": str(root)}),
        "tags": task("classification", data={"format": "image_list", "root": str(root / "lists")}, label_smoothing=0),
    }
    inputs = {"camera": {"size": 48, "batch": 8, "augment": False, **dict(camera)}}
    return recipe({name: on_input(keys) for name, keys in tasks.items()}, inputs=inputs, **keys)


def frame_numbers(trainer, batch):
    files = trainer.job.inputs["camera"].train.table["image"].take(batch["row"].numpy()).to_pylist()
    return [int(file[-6:-4]) for file in files]


def test_labels_are_joined_by_file_and_move_together(frames):
    with trainer_of(frames_recipe(frames, {"augment": {"flip": 0.5, "scale": [1, 1], "shift": 0}})) as trainer:
        for _, batch in zip(range(4), batches(trainer, "camera"), strict=False):
            masks, boxes, tags = (task_view(batch, name) for name in ("masks", "labels", "tags"))
            for slot, frame in enumerate(frame_numbers(trainer, batch)):
                labelled = [bool(view[LABELLED][slot]) for view in (masks, boxes, tags)]
                assert labelled == [has_label(kind, frame) for kind in ("masks", "labels", "tags")]
                left = 46 - frame if batch["mirrored"][slot] else frame
                assert batch["image"][slot, 0, 0].argmax() in (left, left + 1)
                assert not labelled[0] or masks["mask"][slot, 0].nonzero().flatten().tolist() == [left, left + 1]
                assert not (labelled[1] and frame % 8) or boxes["boxes"][slot, 0, 0].item() == pytest.approx(left)
                assert not labelled[2] or tags["label"][slot] == (frame % 3 == 0)


def test_check_tells_not_labelled_from_labelled_as_empty(frames, capsys):
    counts = raytrain.check(frames_recipe(frames)).inputs["camera"]
    used = [frame for frame in range(FRAMES) if any(has_label(kind, frame) for kind in ("masks", "labels", "tags"))]
    for kinds, found in counts.items():
        labelled = [frame for frame in used if all(has_label(kind, frame) for kind in kinds)]
        empty = [frame for frame in labelled if "labels" in kinds and frame % 8 == 0]
        assert (found.labelled, found.empty, found.unlabelled) == (len(labelled), len(empty), len(used) - len(labelled))
    assert len(counts) == 6
    assert "masks + labels" in capsys.readouterr().out


def test_a_list_of_datasets_joins_an_input_too(frames, tmp_path):
    for folder, pixels in {"images": np.full((48, 48, 3), 99), "masks": np.tri(48)}.items():
        for split in ("train", "val"):
            (tmp_path / folder / split).mkdir(parents=True)
            side = pixels if split == "train" else pixels.swapaxes(0, 1) + (folder == "images")
            Image.fromarray(side.astype(np.uint8)).save(tmp_path / folder / split / "99.png")
    keys = frames_recipe(frames)
    keys["tasks"]["masks"]["data"] = [keys["tasks"]["masks"]["data"], {"format": "mask_folder", "root": str(tmp_path)}]
    with trainer_of(keys) as trainer:
        pixel_counts = {}
        for _, batch in zip(range(12), batches(trainer, "camera"), strict=False):
            masks = task_view(batch, "masks")
            for slot, frame in enumerate(frame_numbers(trainer, batch)):
                pixel_counts[frame] = masks["mask"][slot].sum().item() if masks[LABELLED][slot] else None
        assert trainer.step(0) == ["masks", "labels", "tags"]
    assert pixel_counts.pop(99) == np.tri(48).sum()
    assert pixel_counts == {frame: 96 if has_label("masks", frame) else None for frame in pixel_counts}


def test_init_joins_partly_labelled_frames_without_a_further_key(frames, tmp_path):
    file = raytrain.init(frames, out=tmp_path / "recipe.yaml", quiet=True)
    assert sorted(len(data.train) for data in job_of(file, {"encoder": ENCODER}).data.values()) == [20, 20, 24]


def test_a_task_alone_still_refuses_images_without_its_label(frames):
    with pytest.raises(InputError, match=r"(?s)there is no mask for .*skip_unlabelled: true"):
        job_of(recipe({"a": task("segmentation", data={"format": "mask_folder", "root": str(frames)})}))


def lopsided(root):
    return frames_recipe(root, {"batch": 4, "micro_batch": 2}, optimizer=SGD | {"lr": 0, "weight_decay": 0})


def gradients_by_step(root, dist):
    with tuned(CPU, 1), contextlib.closing(Trainer(job_of(lopsided(root)), dist, read_here, None)) as trainer:
        for step in range(8):
            trainer.step(step)
            yield [parameter.grad.clone() for parameter in trainable(trainer.model)]


def on_a_rank(rank, rendezvous, root):
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    return [[tensor.numpy() for tensor in step] for step in gradients_by_step(root, DistributedContext(CPU, rank, 2))]


def masked_loss(trainer, heads, maps_by_half, batch, labelled):
    """Each task's loss on its labelled samples alone."""
    order, loss = torch.tensor([0, 2, 1, 3]), 0
    for name, head in heads.items():
        views = [select(task_view(batch, name), slice(half, None, 2)) for half in (0, 1)]
        halves = [trainer.job.tasks[name].outputs(head, *given) for given in zip(maps_by_half, views, strict=True)]
        kept = labelled[name][order]
        outputs = {key: torch.cat([half[key] for half in halves])[kept] for key in halves[0]}
        targets = {key: values[order][kept] for key, values in task_view(batch, name).items()}
        if name == "labels" and kept.any():
            detection = trainer.job.tasks[name]
            terms, counts = detection.losses(outputs, targets), detection.counts(targets)
            for term in terms.keys() - set(detection.readings):
                loss += terms[term].sum() / (counts[term].sum().clamp(min=1) if term in counts else kept.sum())
        elif kept.any():
            loss += functional.cross_entropy(outputs["logits"], targets["mask" if name == "masks" else "label"].long())
    return loss


def test_gradients_equal_a_plain_masked_loop_on_one_rank_and_on_two(frames, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        ranks = [pool.submit(on_a_rank, rank, tmp_path / "rendezvous", frames) for rank in range(2)]
        alone, ranks_without_a_label = list(gradients_by_step(frames, DistributedContext(CPU))), 0
        with trainer_of(lopsided(frames)) as trainer:
            encoder = plain_copy(trainer, "masks")[0]
            heads = nn.ModuleDict({name: plain_copy(trainer, name)[1] for name in trainer.job.tasks})
            parameters = [*encoder.parameters(), *heads.parameters()]
            for found, batch in zip(alone, batches(trainer, "camera"), strict=False):
                numbers = frame_numbers(trainer, batch)
                labelled = {name: torch.tensor([has_label(name, frame) for frame in numbers]) for name in heads}
                ranks_without_a_label += sum(not flags[rank::2].any() for flags in labelled.values() for rank in (0, 1))
                loss = masked_loss(
                    trainer, heads, [encoder(batch["image"][half::2]) for half in (0, 1)], batch, labelled
                )
                expected = torch.autograd.grad(loss, parameters, materialize_grads=True)
                flat_found, flat_expected = (torch.cat([g.flatten() for g in side]) for side in (found, expected))
                assert (flat_found - flat_expected).norm() < 2e-3 * flat_expected.norm()
        assert ranks_without_a_label
        for rank in ranks:
            torch.testing.assert_close(
                [list(map(torch.tensor, step)) for step in rank.result(120)], alone, rtol=0, atol=0
            )


def test_a_batch_without_a_tasks_labels_leaves_its_head_untouched():
    keys = disjoint({"detection": 0.2}, {"batch": 2}, ema=0.9, balance="uncertainty", steps=20)
    with trainer_of(keys) as trainer:

        def state():
            averages = {f"averaged.{name}": tensor for name, tensor in trainer.step.ema.state_dict().items()}
            named = trainer.step.state_dict() | averages
            return {name: tensor.clone() for name, tensor in named.items() if "heads.detection" in name}

        outcomes = set()
        for step, batch in zip(range(12), batches(trainer, "camera"), strict=False):
            before, has_boxes = state(), bool(task_view(batch, "detection")[LABELLED].any())
            trainer.step(step)
            changed = differing(before, state())
            assert {name.partition(".")[0] for name in changed} == (
                {"live", "optimizer", "averaged"} if has_boxes else set()
            )
            assert ("train/detection/loss" in trainer.step.meters.pop_means()) == has_boxes
            outcomes.add(has_boxes)
    assert outcomes == {False, True}


def disjoint(weights, camera=(), **keys):
    keys = shared_recipe({"segmentation": 30, "detection": 12}, camera, selection={"weights": weights}, **keys)
    keys["tasks"]["detection"]["data"]["split_seed"] = 1
    return keys


@pytest.mark.parametrize(
    ("camera", "batches_per_step"), [({}, 1), ({"mining": {"schedule": "step", "base": 2, "step": 10**6}}, 2)]
)
def test_selection_weights_give_each_task_a_steady_share_that_follows_its_schedule(camera, batches_per_step):
    data = job_of(disjoint({"detection": {100: 0.5, 101: 3}}, camera, steps=3000)).inputs["camera"]
    drawn = data.input.sampler(data.train.table, 0).rows(np.arange(8 * 3000))
    boxes = (drawn >= 30).reshape(-1, 8).sum(1)
    early, late = boxes[: 101 * batches_per_step], boxes[101 * batches_per_step :]
    assert (set(early), early.mean(), set(late)) == ({2, 3}, pytest.approx(8 / 3, abs=0.02), {6})
    epochs = drawn[drawn >= 30][:1200].reshape(-1, 12)
    assert (np.sort(epochs) == np.arange(30, 42)).all()
    assert np.array_equal(
        data.input.sampler(data.train.table, 0).rows(np.arange(23_001, 23_100, 3)), drawn[23_001:23_100:3]
    )


def test_a_weight_of_zero_leaves_a_task_out_and_other_inputs_take_their_turns():
    keys = disjoint({"detection": {2: 1, 3: 0}})
    keys["tasks"]["alone"] = task("classification")
    keys["selection"]["policy"] = "cycle"
    with trainer_of(keys) as trainer:
        selected = [trainer.step(step) for step in range(5)]
    assert selected == [["segmentation", "detection"]] * 2 + [["alone"], ["alone"], ["segmentation"]]


def test_mining_ranks_by_the_sum_of_an_images_losses():
    keys = shared_recipe(PARTLY, {"batch": 4, "mining": {"schedule": "step", "base": 3, "step": 100}})
    keys["tasks"]["detection"]["weight"] = 0.1
    with trainer_of(keys) as trainer, torch.no_grad():
        candidates, sums = [batch for _, batch in zip(range(3), batches(trainer, "camera"), strict=False)], []
        for batch in candidates:
            outputs, total = trainer.model.eval().use_norm_stats(PARTLY)(batch, list(PARTLY)), 0
            for name, head in trainer.job.tasks.items():
                view = task_view(batch, name)
                terms, counts = head.losses(outputs[name], view), head.counts(view)
                losses = [
                    terms[term] / counts.get(term, torch.ones(4)).clamp(min=1) for term in terms.keys() - {"accuracy"}
                ]
                total += head.spec.weight * sum(losses) * view.get(LABELLED, 1)
            sums.append(total)
        hardest = torch.cat(sums).topk(4).indices.sort().values
        assert torch.equal(
            trainer.step.miners["camera"].next_batch(0)["draws"],
            torch.cat([batch["draws"] for batch in candidates])[hardest],
        )


@pytest.mark.parametrize("method", ["pcgrad", "cagrad", "gradnorm", "famo"])
def test_balancers_weigh_the_heads_gradients_at_the_maps_in_one_backward_pass(method):
    balance = {"method": method, "log_conflicts": True}
    keys = shared_recipe(
        {"segmentation": 30, "classification": 30}, optimizer=SGD | {"lr": 0, "weight_decay": 0}, balance=balance
    )
    keys["tasks"]["segmentation"] |= PLAIN_LOSS["segmentation"]
    with trainer_of(keys) as trainer:
        encoder, backward_passes = plain_copy(trainer, "segmentation")[0], []
        heads = nn.ModuleDict({name: plain_copy(trainer, name)[1] for name in trainer.job.tasks})
        trainable(trainer.model)[0].register_hook(lambda _: backward_passes.append(1))
        plain_method = METHODS[method](
            trainer.job.recipe.balance, torch.ones(2).double(), trainer.step.balancer.method.key
        )
        in_encoder = in_heads = torch.ones(2)
        for step, batch in zip(range(3), batches(trainer, "camera"), strict=False):
            maps = encoder(batch["image"])
            leaves = type(maps)([level.detach().requires_grad_() for level in maps], maps.size)
            losses = torch.stack(
                [
                    functional.cross_entropy(
                        heads["segmentation"](leaves)["logits"], batch["segmentation::mask"].long(), ignore_index=255
                    ),
                    functional.cross_entropy(
                        heads["classification"](leaves)["logits"], batch["classification::label"], label_smoothing=0.1
                    ),
                ]
            )
            by_task = [torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True) for loss in losses]
            combined = [in_encoder[0] * one + in_encoder[1] * other for one, other in zip(*by_task, strict=True)]
            expected = torch.autograd.grad(maps, list(encoder.parameters()), combined)
            expected += torch.autograd.grad(in_heads.float() @ losses, list(heads.parameters()))
            trainer.step(step)
            torch.testing.assert_close(tuple(p.grad for p in trainable(trainer.model)), expected, atol=5e-4, rtol=1e-3)
            flat = torch.stack([torch.cat([level.flatten() for level in levels]) for levels in by_task]).double()
            cosine = trainer.step.meters.pop_means()["train/segmentation/cosine_with_classification"]
            assert cosine == pytest.approx(functional.cosine_similarity(*flat, 0).item(), abs=1e-4)
            plain_method.state = trainer.step.balancer.method.state
            both = torch.ones(2, dtype=torch.bool)
            in_encoder, in_heads = plain_method.factors(
                Evidence(step + 1, both, both, losses.detach().double(), flat @ flat.T)
            )
    assert len(backward_passes) == 3


def test_an_embedding_brings_its_identity_batches_and_must_label_every_image():
    keys = shared_recipe({"attributes": 30, "embedding": 40})
    keys["tasks"]["attributes"]["data"] = keys["tasks"]["embedding"]["data"] | {"samples": 30}
    del keys["inputs"]["camera"]["batch"]
    with trainer_of(keys) as trainer:
        batch = next(batches(trainer, "camera"))
        assert batch["embedding::label"].bincount().tolist().count(4) == 8
    with pytest.raises(InputError, match=r"tasks\.embedding must label every training image .* It lacks 10"):
        job_of(keys, {"tasks.attributes.data.samples": 50})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks.detection.size": 32}, "tasks.detection.size: its input decides that; set inputs.camera.size"),
        ({"tasks.detection.input": "camrea"}, "inputs has no 'camrea'; did you mean 'camera'"),
        ({"inputs.camera.micro_batch": 3}, "^the given keys: inputs.camera: micro_batch 3 does not divide batch 8$"),
        ({"tasks.detection.optimizer": {}}, "tasks.detection.optimizer: the tasks of an input train together"),
        ({"tasks.detection.statistics": "other"}, "one encoder pass, and so one set"),
        ({"tasks.camera": task("classification")}, "inputs.camera: a task with another input has that name"),
        ({"tasks.clips": on_input(task("video"))}, "tasks.clips: video takes clips or patches"),
        ({"selection.weights": dict.fromkeys(PARTLY, 0)}, "all are 0 at step 0"),
    ],
)
def test_what_cannot_share_an_input_is_refused_with_the_reason(overrides, message):
    with pytest.raises(InputError, match=message), trainer_of(shared_recipe(PARTLY), overrides):
        pass


def test_a_stored_recipe_keeps_its_inputs_keys_in_one_place():
    stored = load_recipe(shared_recipe(PARTLY)).as_dict()
    assert load_recipe(stored).as_dict() == stored
    assert {spec.batch for spec in load_recipe(stored, {"inputs.camera.batch": 4}).tasks.values()} == {4}


def test_a_run_resumes_exactly_and_exports_one_encoder(frames, tmp_path, capsys):
    camera = {"augment": {"shift": 0.1}, "mining": {"skip_easy": 0.5}, "crop": 40}
    keys = frames_recipe(frames, camera, steps=12, ema=0.9, balance="cagrad", every={"log": 3, "checkpoint": 5})
    unbroken = raytrain.train(keys, workers=0, out=tmp_path)
    assert "A frame costs 1 encoder pass, for masks, labels, tags." in capsys.readouterr().out
    assert [rows(tmp_path)[-1][f"val/{name}/samples"] for name in ("masks", "labels", "tags")] == [3, 4, 4]
    expected, expected_rows = weights(unbroken), untimed_rows(tmp_path)
    for step in (10, 12):
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:08d}")
    assert not differing(weights(train(tmp_path, keys)), expected)
    assert untimed_rows(tmp_path) == expected_rows
    assert list(raytrain.export(tmp_path, out=tmp_path / "model.pt2").inputs) == ["images"]
    assert "A frame costs 1 encoder pass" in capsys.readouterr().out
    assert sum(".encoder.conv1.0." in name for name in torch.export.load(tmp_path / "model.pt2").state_dict) == 1


def test_two_ray_workers_give_the_weights_of_one(cluster, frames, tmp_path):
    keys = frames_recipe(frames, {"augment": {"shift": 0.1}, "micro_batch": 2}, balance="cagrad", ema=0.9)
    assert not differing(*(weights(train(tmp_path / str(count), keys, workers=count)) for count in (0, 2)))
