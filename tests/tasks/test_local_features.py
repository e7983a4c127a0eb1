"""LIFT's worked numbers, its subtasks and stages, its data, and its predictions."""

import json
import math
import shutil

import cv2
import h5py
import numpy as np
import pytest
import torch
from helpers import batches, checkpoint, differing, job_of, recipe, rows, task, train, trainer_of, weights
from PIL import Image
from torch.nn import functional

import raytrain
from raytrain import InputError, registry
from raytrain.data.labels import keypoints
from raytrain.data.samples import array_of
from raytrain.formats.colmap import read_keypoints, read_model
from raytrain.formats.textures import texture
from raytrain.plan.samplers import TABLE_ROWS
from raytrain.recipe.loading import load_recipe
from raytrain.storage import StoragePath
from raytrain.tasks.local_features import extraction, losses, metrics, networks
from raytrain.tasks.local_features.head import Head

LIFT = {"descriptor": "lift", "loss": "triplet", "batch": 4}


def spec(**keys):
    return load_recipe(recipe({"a": task("local_features", **LIFT | keys)})).tasks["a"]


def read(kind, root, **keys):
    return registry.format_class(kind).model_validate({"format": kind, "root": str(root), **keys}).read()


def test_the_networks_have_their_published_sizes():
    head = Head(spec(), [128.0, 128.0])
    assert [sum(each.numel() for each in part.parameters()) for part in head.children()] == [10_016, 2_019_162, 280_320]
    assert networks.ghh(torch.arange(16.0)[None]).item() == -8


@pytest.mark.parametrize(
    "keys",
    [
        {"activation": "tanh", "pooling": "max", "input_norm": "legacy", "batch_norm": False},
        {"pooling": "l2", "input_norm": "batch"},
        {"input_norm": "patch"},
    ],
)
def test_every_option_gives_descriptors_and_gradients(keys):
    head, patches = Head(spec(**keys), [128.0, 128.0]), 255 * torch.rand(3, 1, 64, 64)
    centres, _ = head.kp(patches)
    descriptors = head.desc(patches, centres, head.ori(patches, centres))
    descriptors.square().sum().backward()
    assert descriptors.shape == (3, 128)
    assert all(each.grad.isfinite().all() for each in head.parameters())


def test_dataset_statistics_are_stored_in_the_model():
    job = job_of(recipe({"a": task("local_features", input_norm="dataset")}))
    pixels = job.data["a"].train.read(np.arange(len(job.data["a"].train)))["image"]
    assert job.initial_weights["heads.a.kp.input.spread"].tolist() == pytest.approx(
        [pixels.mean(), pixels.std()], rel=0.05
    )


def test_position_score_and_turn_of_the_worked_examples():
    detector, maps = networks.Detector(spec(), []), torch.full((2, 14, 14), 0.7)
    maps[1, 0, 13] = 9
    positions, scores = detector.peak(maps)
    assert positions.flatten().tolist() == pytest.approx([0, 0, 0.2766, -0.2766], abs=1e-4)
    assert scores[0].item() == pytest.approx(0.7)
    assert networks.Detector(spec(softargmax=-10), []).peak(maps)[1][1] == 9
    turns = networks.as_rotation(torch.tensor([[0.0, 0], [-3, 0]]))
    assert turns.flatten().tolist() == pytest.approx([0.5**0.5, 0.5**0.5, -1, 0.001], abs=1e-5)


def test_the_detector_matches_a_plain_convolution_on_patches_and_on_images():
    torch.manual_seed(0)
    detector, patches = networks.Detector(spec(), []), 255 * torch.rand(2, 1, 128, 128)
    torch.nn.init.normal_(detector.conv.bias)

    def plain(pixels):
        most = detector.conv((pixels - 128) / 128).unflatten(1, (4, 4)).amax(2)
        return most[:, 0] - most[:, 1] + most[:, 2] - most[:, 3]

    whole = functional.interpolate(patches, 48, mode="bilinear", align_corners=True)
    torch.testing.assert_close(detector(patches), detector.peak(plain(whole)[:, 5:-5, 5:-5]), atol=1e-4, rtol=0)
    torch.testing.assert_close(detector.dense(patches[0, 0, :41, :70]), plain(patches[:1, :, :41, :70])[0])


def test_a_crop_is_the_published_affine_one():
    patches, (cos, sin) = torch.rand(1, 1, 128, 128), (math.cos(0.6), math.sin(0.6))
    theta = torch.tensor([[[0.5 * cos, -0.5 * sin, 0.1], [0.5 * sin, 0.5 * cos, -0.2]]])
    expected = functional.grid_sample(patches, functional.affine_grid(theta, [1, 1, 64, 64], True), align_corners=True)
    found = networks.crop(patches, 64, 0.5, torch.tensor([[0.1, -0.2]]), torch.tensor([[cos, sin]]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_losses_of_the_worked_examples():
    # No triangle has sides of 1, 5 and 3, so the anchor swap's d23 = 3 gets a first and second patch 2 apart.
    def loss(third, first=-1.0, **keys):
        return losses.descriptor_loss(spec(**keys), torch.tensor([[[first], [0], [third]]])).item()

    assert [loss(4, anchor_swap=False), loss(3), loss(3, loss="pair")] == pytest.approx([1, 3, 2])
    assert losses.classification_loss(torch.tensor([[0.0] * 4, [1, 1, 1, -1]])).tolist() == [1, 0]
    errors = torch.tensor([[[0, 0], offset] for offset in ([0, 0], [0.25, 0], [0.5, 0.5], [1.5, 0])])
    assert losses.overlap(errors)[1].tolist() == pytest.approx([0, 0.4, 0.857143, 1.353553], abs=1e-6)
    same = torch.zeros(1, 3, 2, requires_grad=True)
    assert torch.autograd.grad(losses.descriptor_loss(spec(), same).sum(), same)[0].isfinite().all()


def test_the_hardest_negative_is_never_the_same_point():
    descriptors = torch.tensor([[0.0, 0.1], [0.05, 0.15], [0.6, 0.9]])[..., None]
    found = losses.hardest_loss(spec(loss="hardest"), descriptors, torch.tensor([7, 7, 8]))
    assert found.tolist() == pytest.approx([1 + 0.1 - 0.5, 1 + 0.1 - 0.45, 1 + 0.3 - 0.45], abs=1e-5)


def test_patch_figures():
    assert metrics.fpr95(np.arange(1, 21), np.array([0.5, 18.5, 19.5, *range(25, 32)])) == 0.2
    assert metrics.descriptor_error(np.array([1.0, 2]), np.array([3.0, 4])) == 0
    assert metrics.descriptor_error(np.array([1.0, 3]), np.array([2.0, 4])) == pytest.approx(
        0.5 - (1 / 101 + 2 / 102) / 4
    )
    scores = np.array([[1.0, 1, 1, -1]] * 2)
    assert metrics.detector_error(scores, np.array([1, 0.5])) == pytest.approx(0.25)


def test_match_figures():
    places = np.array([[10.0, 10], [50, 10], [10, 50], [50, 50], [30, 25], [20, 40], [95, 5]])
    moved = places[:6] + np.array([[10, 0]] * 4 + [[12, 0], [10, 9]])
    one, other = metrics.Found(places, np.eye(7), (100, 100)), metrics.Found(moved, np.eye(7)[:6], (100, 100))
    found = metrics.pair_metrics(one, other, np.array([[1.0, 0, 10], [0, 1, 0], [0, 0, 1]]))
    names = ("repeatability", "matching_score", "mma1", "mma3", "mma10")
    assert [found[name] for name in names] == pytest.approx([5 / 6, 5 / 6, 4 / 6, 5 / 6, 1])
    exact = metrics.pair_metrics(one, metrics.Found(places + 1, np.eye(7), (100, 100)), np.eye(3))
    assert (exact["homography1"], exact["homography3"]) == (0, 1)
    assert not any(metrics.pair_metrics(one, metrics.Found(places[:0], np.eye(7)[:0], (9, 9)), np.eye(3)).values())


def test_the_pyramids_scales_and_peaks():
    assert [len(extraction.scales_of(frame)) for frame in ((1600, 2000), (1601, 2000), (100, 200))] == [21, 16, 15]
    assert extraction.scales_of((1601, 2000))[::15] == pytest.approx([2, 16])
    y, x = np.mgrid[:60, :90]
    blob, ridge = np.exp(-((x - 20.3) ** 2 + (y - 30.8) ** 2) / 40), np.exp(-((x - 60) ** 2) / 8 - (y - 30) ** 2 / 900)
    maps = [np.float32((blob + ridge) * (1 - 0.02 * (level - 3.25) ** 2)) for level in range(7)]
    (found,) = extraction.peaks(maps, [2 ** (level / 5) for level in range(7)])
    assert found[:3].tolist() == pytest.approx([20.3, 30.8, 2 ** (3.25 / 5)], abs=0.02)
    assert not len(extraction.peaks(maps[2:], [1] * 5))  # the best level is now among the outer two


@pytest.mark.parametrize("rotation", [False, True])
def test_the_two_views_of_a_point_agree_once_they_are_aligned(rotation):
    data = {"format": "textures", "photos": 4, "points": 20, "tilt": 1, "lighting": 0, "rotate": 180}
    own = task("local_features", data=data, batch=32, subtask="kp", rotation=rotation)
    with trainer_of(recipe({"a": own})) as trainer:
        batch = next(batches(trainer, "a"))
    turns = torch.stack([batch["angle"].cos(), batch["angle"].sin()], -1).flatten(0, 1)
    seen = networks.crop(batch["image"], 32, 0.5, batch["offset"].flatten(0, 1), turns).view(32, 4, -1)
    assert (seen[:, 0] - seen[:, 1]).abs().mean() < 0.25 * (seen[:, 0] - seen[:, 2]).abs().mean()
    points = batch["point"]
    assert ((points[:, 0] == points[:, 1]) & (points[:, 0] != points[:, 2]) & (points[:, 3] == -1)).all()
    assert (batch[TABLE_ROWS][:, 0] != batch[TABLE_ROWS][:, 1]).all()
    assert 0.15 < batch["offset"].abs().max() <= 0.2 * 2 ** (0.5 * rotation)


def test_quadruples_are_drawn_afresh_on_every_pass():
    data = job_of(recipe({"a": task("local_features", subtask="kp")}), ["tasks.a.data.views=4"]).data["a"]
    order, points = data.task.input.sampler(data.train.table, 0), data.train.table["point"].to_numpy()
    passes = order.rows(np.arange(30 * order.item_count)).reshape(30, -1, 4)
    assert sorted(points[passes[0, :, 0]]) == sorted(points[passes[1, :, 0]]) == sorted(set(points) - {-1})
    assert not set(map(tuple, passes[0])) & set(map(tuple, passes[1]))
    assert set(passes.ravel()) == set(range(len(points)))


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    stages = [{"name": name, "tasks.a.subtask": name} for name in ("desc", "ori", "kp", "joint")]
    stages[0] |= {"steps": 40, "every": {"validate": 20}}
    keys = recipe({"a": task("local_features")}, steps=4, every={"checkpoint": 2}, stages=stages)
    folder = tmp_path_factory.mktemp("stages") / "run"
    return keys, folder, train(folder, keys)


def test_each_stage_starts_from_the_best_before_it_and_changes_only_its_own_modules(staged):
    _, folder, result = staged
    found = [json.loads((folder / name / "result.json").read_text()) for name in ("desc", "ori", "kp", "joint")]
    for name, before, own, changed in zip(
        ("ori", "kp", "joint"), ("desc", "ori", "kp"), found, ("ori", "kp", "kp"), strict=False
    ):
        names = differing(checkpoint(folder / before, own["best_step"]), checkpoint(folder / name, 4))
        assert {each.split(".")[2] for each in names} == {changed}
    assert {
        each.split(".")[2]
        for each in differing(
            job_of(recipe({"a": task("local_features")})).initial_weights, checkpoint(folder / "desc", 40)
        )
    } == {"desc"}
    assert (
        json.loads((folder / "result.json").read_text())["weights"] == result.weights == f"joint/{found[-1]['weights']}"
    )
    assert raytrain.evaluate(folder, quiet=True)["val/a/error"] == result.metrics["val/a/error"]


def test_stages_resume_inside_any_of_them(staged, tmp_path):
    keys, folder, result = staged
    copy = shutil.copytree(folder, tmp_path / "run")
    for path in (copy / "kp", copy / "joint", copy / "ori/checkpoints/step-00000004"):
        shutil.rmtree(path)
    (copy / "ori/result.json").unlink()
    assert raytrain.inspect(copy, quiet=True).checkpoints == [2]
    with pytest.raises(InputError, match="a later stage has begun from 'desc', whose steps was 40 and is now 50"):
        train(copy, keys, ["stages.desc.steps=50"])
    assert not differing(weights(raytrain.resume(copy, quiet=True)), weights(result))
    assert rows(copy / "desc") == rows(folder / "desc")


def test_one_stage_runs_alone_only_from_trained_weights(staged, tmp_path):
    keys, folder, _ = staged
    with pytest.raises(InputError, match="stage 'ori' starts from stage 'desc', which has not finished"):
        raytrain.train(keys, stage="ori", out=tmp_path, workers=0)
    with pytest.raises(InputError, match="this trains through desc without changing them"):
        train(tmp_path, recipe({"a": task("local_features", subtask="ori")}))
    alone = raytrain.train(keys, {"warm_start": folder / "desc"}, stage="ori", out=tmp_path, workers=0, quiet=True)
    assert not differing(weights(alone), checkpoint(folder / "ori", 4))


def test_in_joint_the_orientation_gets_only_the_pairs_gradient(staged):
    own = task("local_features", subtask="joint", finetune="kp+ori+desc", loss="triplet", margin=5)
    with trainer_of(recipe({"a": own}, warm_start=staged[1] / "joint", optimizer={"lr": 0})) as trainer:
        head, batch = trainer.model.head("a"), next(batches(trainer, "a"))
        trainer.step(0)
        positions, scores = head.kp(batch["image"])
        patches, centres = (each.unflatten(0, (-1, 4))[:, :3].flatten(0, 1) for each in (batch["image"], positions))
        descriptors = head.desc(patches, centres, head.ori(patches, centres)).unflatten(0, (-1, 3))
        joint = losses.descriptor_loss(trainer.job.recipe.tasks["a"], descriptors) + losses.classification_loss(
            scores.view(-1, 4)
        )
        pair = (descriptors[:, 0] - descriptors[:, 1]).norm(dim=1)
        assert trainer.step.meters.pop_means()["train/a/loss"] == pytest.approx(joint.mean().item(), rel=1e-5)
        for module, loss in ((head.kp, joint), (head.ori, pair), (head.desc, joint)):
            expected = torch.cat(
                [
                    each.flatten()
                    for each in torch.autograd.grad(loss.mean(), list(module.parameters()), retain_graph=True)
                ]
            )
            assert (
                torch.cat([each.grad.flatten() for each in module.parameters()]) - expected
            ).norm() < 1e-3 * expected.norm()


def sequence(folder, image="{}.ppm", matrix="H_1_{}"):
    folder.mkdir(parents=True)
    (folder / "raw").write_bytes(texture([9], 240))
    first, change = np.asarray(Image.open(folder / "raw")), np.array([[1.02, 0.1, -8], [-0.1, 1.02, 9], [0, 0, 1]])
    for number, pixels in (
        (1, first),
        (2, cv2.warpPerspective(first, change, (240, 240), borderMode=cv2.BORDER_REFLECT)),
    ):
        Image.fromarray(pixels).convert("RGB").save(folder / image.format(number))
    np.savetxt(folder / matrix.format(2), change)


def test_sequences_are_scored_beside_sift_under_either_naming(staged, tmp_path):
    sequence(tmp_path / "a/v_one")
    sequence(tmp_path / "b/one", "img{}.ppm", "H1to{}p")
    one, other = (
        raytrain.evaluate(
            staged[1] / "desc", {"tasks.a.data": {"format": "hpatches", "root": tmp_path / each}}, quiet=True
        )
        for each in "ab"
    )
    assert one == other
    assert min(one[f"val/a/{name}"] for name in ("mma3", "sift_mma3", "homography3", "sift_homography3")) > 0.7
    assert max(one["val/a/fpr95"], one["val/a/sift_fpr95"]) < 0.1
    chain = {"tasks.a.data": {"format": "hpatches", "root": tmp_path / "a"}, "tasks.a.subtask": "joint"}
    assert raytrain.evaluate(staged[1] / "desc", chain, quiet=True)["val/a/error"] == one["val/a/error"]
    (tmp_path / "a/v_one/H_1_2").write_text("1 0 0\n0 1 0")
    with pytest.raises(InputError, match=r"H_1_2: a homography is 3 lines of 3 numbers, but its lines have \[3, 3\]"):
        read("hpatches", tmp_path / "a")


def test_predictions_come_in_every_form_and_colmap_reads_them(staged, tmp_path):
    sequence(tmp_path / "in")
    raytrain.predict(
        staged[1], tmp_path / "in", ["tasks.a.keypoints=40"], out=tmp_path / "out", overlays=True, quiet=True
    )
    found, out = raytrain.load(staged[1], ["tasks.a.keypoints=40"])(tmp_path / "in/1.ppm")["a"], tmp_path / "out/a"
    assert (found["keypoints"].shape, found["descriptors"].shape) == ((40, 5), (40, 128))
    assert found["opencv"][0].size == pytest.approx(2 * found["keypoints"][0, 2])
    text = np.loadtxt(out / "1_kp.txt", skiprows=2)
    with h5py.File(out / "1_desc.h5") as file:
        np.testing.assert_allclose(file["descriptors"], found["descriptors"], atol=1e-5)
        np.testing.assert_allclose(np.degrees(file["keypoints"][:, 3]), text[:, 3], atol=1e-3)
    assert (out / "1_kp.txt").read_text().split()[:2] == ["13", "40"]
    colmap = np.loadtxt(out / "colmap/1.ppm.txt", skiprows=1)
    np.testing.assert_allclose(colmap[:, :2], text[:, :2] + 0.5, atol=2e-3)
    np.testing.assert_allclose(np.linalg.norm(colmap[:, 4:], axis=1), 512, atol=3)
    assert Image.open(out / "matches.png").size == (480, 240)


def test_a_photo_too_small_for_a_patch_is_named(tmp_path):
    for name, side in (("a", 192), ("b", 192), ("tiny", 48)):
        (tmp_path / f"{name}.jpg").write_bytes(texture([side], side))
    with pytest.raises(InputError, match=r"tiny\.jpg: 48x48 is too small for a patch, which needs 58 pixels"):
        read("photos", tmp_path)
    assert set(read("photos", tmp_path, skip_unreadable=True).train["image"].to_pylist()) == {"a.jpg", "b.jpg"}


def test_phototour_patches_and_pairs(tmp_path):
    sheet = np.random.default_rng(0).integers(0, 256, (1024, 1024), np.uint8)
    for scene in ("liberty", "notredame"):
        (tmp_path / scene).mkdir()
        Image.fromarray(sheet).save(tmp_path / scene / "patches0000.bmp")
        (tmp_path / scene / "info.txt").write_text("".join(f"{index // 2} 0\n" for index in range(40)))
    pairs = [(18, 19), (5, 30), (2, 3), (7, 0)]
    (tmp_path / "notredame/m50_100000_100000_0.txt").write_text(
        "".join(f"{a} {a // 2} 0 {b} {b // 2} 0 0\n" for a, b in pairs)
    )
    own = task(
        "local_features",
        data={"format": "phototour", "root": str(tmp_path), "train": "liberty", "val": "notredame"},
        size=127,
    )
    val = job_of(recipe({"a": own})).data["a"].val
    assert val.read(np.arange(2))["cell"].tolist() == [[18, 19, 5, 30], [2, 3, 7, 0]]
    patch = torch.from_numpy(val.read(np.arange(1))["image"][0, :1]).float()[None]
    assert np.corrcoef(networks.crop(patch, 64, 0.5).flatten(), sheet[64:128, 128:192].ravel())[0, 1] > 0.6
    assert train(tmp_path / "run", recipe({"a": own}, steps=1)).metrics.keys() >= {"val/a/fpr95", "val/a/sift_fpr95"}
    with pytest.raises(InputError, match=r"trains only the subtask desc\. For kp, use the format photos"):
        job_of(recipe({"a": own | {"subtask": "kp"}}))


def test_the_real_phototour_sheet_and_sequences(real_data, tmp_path):
    (sheet,) = (real_data / "phototour/notredame").iterdir()
    shutil.copyfile(sheet, tmp_path / sheet.name)
    (tmp_path / "info.txt").write_text("".join(f"{index // 2} 0\n" for index in range(256)))
    assert read("phototour", tmp_path).train["cell"].to_pylist() == list(range(256))
    table = read("hpatches", real_data / "oxford_affine", sequences=["bark"], points=50).val
    assert (len(table), len(set(table["image"].to_pylist()))) == (300, 6)


@pytest.fixture(scope="module")
def colmap_project(tmp_path_factory):
    import pycolmap

    root = tmp_path_factory.mktemp("colmap")
    options = pycolmap.SyntheticDatasetOptions(
        num_rigs=1, num_frames_per_rig=3, num_points3D=150, num_points2D_without_point3D=5
    )
    with pycolmap.Database.open(root / "database.db") as database:
        model = pycolmap.synthesize_dataset(options, database)
        for image in model.images.values():
            places = database.read_keypoints(image.image_id)[:, :2]
            shape = np.tile(np.float32([0, -3, 3, 0]), (len(places), 1))
            database.update_keypoints(image.image_id, np.hstack([places, shape]))
            (root / "images").mkdir(exist_ok=True)
            Image.new("L", (image.camera.width, image.camera.height), 90).save(root / "images" / image.name, "PNG")
    for kind in ("text", "binary"):
        (root / kind).mkdir()
        getattr(model, f"write_{kind}")(root / kind)
    return root, model


def test_colmaps_own_files_are_read_as_colmap_has_them(colmap_project):
    root, model = colmap_project
    shapes = read_keypoints(StoragePath.parse(root / "database.db"))
    for file in ("text/images.txt", "binary/images.bin"):
        observed = dict(read_model(StoragePath.parse(root / file)))
        for image in model.images.values():
            assert observed[image.name]["point"].tolist() == [
                each.point3D_id if each.has_point3D() else -1 for each in image.points2D
            ]
            np.testing.assert_allclose(observed[image.name]["x"], [each.xy[0] for each in image.points2D])
            np.testing.assert_allclose(
                shapes[image.name], [[*(each.xy - 0.5), 3, np.pi / 2] for each in image.points2D], atol=1e-3
            )
    assert read("colmap", root, model="text").train == read("colmap", root, model="binary").train
    data = job_of(
        recipe({"a": task("local_features", subtask="kp", data={"format": "colmap", "root": str(root)})})
    ).data["a"]
    assert set(data.train.table["point"].to_pylist()) & set(data.val.table["point"].to_pylist()) == {-1}


def test_a_colmap_model_without_its_database_names_the_remedy(colmap_project, tmp_path):
    shutil.copytree(colmap_project[0] / "binary", tmp_path / "sparse/0")
    with pytest.raises(InputError, match=r"found no \.db file\. Set the key database, or use the format photos"):
        read("colmap", tmp_path)


def test_lifts_own_files_are_split_by_image_and_by_point(tmp_path):
    points = np.array([[60 + 12 * index, 90, 2.5, 0, index, 0] for index in range(6)], float)
    for split, names in (("train", "ab"), ("val", "cd")):
        (tmp_path / f"split-60-20-20-{split}-minsc-2.0.h.txt").write_text(
            "".join(f"{name}-kp-minsc-2.0\n" for name in names)
        )
        for name in names:
            (tmp_path / f"{name}.jpg").write_bytes(texture([1]))
            with h5py.File(tmp_path / f"{name}-kp-minsc-2.0.h5", "w") as file:
                file.update(valid_keypoints=points, other_keypoints=[[100.0, 140, 3, 0]])
    with h5py.File(tmp_path / "split-60-20-20-minsc-2.0.h5", "w") as file:
        file.update(indices_train=[0, 1, 2, 3], indices_val=[4, 5])
    dataset = read("lift_h5", tmp_path)
    assert [set(each["point"].to_pylist()) for each in (dataset.train, dataset.val)] == [{-1, 0, 1, 2, 3}, {-1, 4, 5}]
    background = array_of(dataset.train, "keypoint")[dataset.train["point"].to_numpy() == keypoints.BACKGROUND]
    sides = (30 - np.abs(background[:, None, :2] - points[:, :2])).clip(min=0).prod(2)
    assert (sides / (1800 - sides)).max() <= 0.1
