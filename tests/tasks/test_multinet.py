"""MultiNet's encoder, heads, losses and update rules, and its configuration files."""

import json
import shutil

import pytest
import torch
import yaml
from helpers import batches, differing, job_of, plain_copy, recalled, recipe, rows, task, train, trainable, trainer_of
from torch.nn import functional

import raytrain
from raytrain import InputError
from raytrain.encoders.base import Features, Maps
from raytrain.encoders.catalogue import build_encoder
from raytrain.plan.schedules import rate_factor, value_at
from raytrain.plan.selection import Selection
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.schema import EncoderSpec
from raytrain.recipe.updating import RateSpec
from raytrain.tasks.classification.task import Classification
from raytrain.tasks.segmentation.task import Segmentation

CONSTANT = {"decay": "constant", "warmup": 0}


def spec(kind, **keys):
    return load_recipe(recipe({"a": task(kind, **keys)})).tasks["a"]


def test_vgg_has_its_taps_and_stops_at_the_last_that_is_wanted():
    with torch.device("meta"):
        encoder = build_encoder(EncoderSpec(model="multinet_vgg16", options={"fc": True}), [], False)
        maps, features = encoder(torch.zeros(1, 3, 375, 1242)), encoder.features
        encoder.network.fc[0].register_forward_hook(lambda *_: pytest.fail("fc6 ran"))
        assert len(encoder(torch.zeros(1, 3, 64, 64), len(features.until("pool5").channels))) == 5
    shapes = {name: tuple(each.shape[1:]) for name, each in zip(features.names, maps, strict=True)}
    assert [shapes[name] for name in ("conv4_3", "pool5", "fc7")] == [(512, 47, 156), (512, 12, 39), (4096, 12, 39)]
    assert [features.names[level] for level in features.levels(8)] == ["fc7", "pool4", "pool3"]
    assert sum(each.numel() for each in encoder.network.parameters()) == 134_260_544


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"class_weights": [1, 2], "divide_by": "all"}, 0.319038),
        ({"loss": "soft_f1"}, 0.272727),
        ({"loss": "soft_iou"}, 0.464286),
    ],
)
def test_segmentation_losses_of_the_worked_example(keys, expected):
    own, road = Segmentation(spec("segmentation", **keys)), torch.tensor([0.8, 0.4, 0.5])
    logits = torch.stack([1 - road, road], 1).log().view(3, 2, 1, 1)  # a pixel per image: the sums span the batch
    batch = {"mask": torch.tensor([1, 0, 255], dtype=torch.uint8).view(3, 1, 1)}
    outputs = own.outputs(lambda _: {"logits": logits}, [], batch)
    if own.gathered:
        loss = own.batch_losses(outputs)[keys["loss"]].mean()
    else:
        loss = own.losses(outputs, batch)["cross_entropy"].sum() / own.counts(batch)["cross_entropy"].sum()
    assert loss.item() == pytest.approx(expected, abs=1e-6)


def test_a_soft_loss_in_micro_batches_has_the_whole_batchs_gradient():
    keys = recipe({"a": task("segmentation", loss="soft_iou", micro_batch=4, augment="none", head="fcn8s")})
    with trainer_of(keys) as trainer:
        plain, batch = plain_copy(trainer, "a"), next(batches(trainer, "a"))
        trainer.step(0)
        chances = torch.cat([plain(batch["image"][first::2])["logits"] for first in (0, 1)]).softmax(1)
        truth = functional.one_hot(torch.cat([batch["mask"][::2], batch["mask"][1::2]]).long(), 4).permute(0, 3, 1, 2)
        both = (chances * truth).sum((0, 2, 3))
        (1 - (both / ((chances + truth).sum((0, 2, 3)) - both)).mean()).backward()
        found = [parameter.grad for parameter in trainable(trainer.model)]
        torch.testing.assert_close(found, [each.grad for each in plain.parameters()], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("keys", "inputs"),
    [
        ({"head": "high_res"}, 11100),
        ({"head": "high_res", "drop_border": True}, 8 * 34 * 30),
        ({"head": "multiclass2", "depth": 2}, 46800),
        ({"head": "low_res"}, 512),
    ],
)
def test_classifier_heads_have_their_published_sizes(keys, inputs):
    own = recalled(Classification, spec("classification", size=[384, 1248], **keys), {"classes": "ab"})
    head = own.head(Features([512], [32]))
    assert head.linear.in_features == inputs
    assert head(Maps([torch.zeros(1, 512, 12, 39)], (384, 1248)))["logits"].shape == (1, 2)


def test_two_classes_are_made_balanced_and_scored_on_the_centre(tmp_path):
    keys = recipe({"a": task("classification", positive="disc", balanced=True, crop=40, train_eval=0.5)})
    with trainer_of(keys) as trainer:
        batch = next(batches(trainer, "a"))
        assert (batch["label"].sum(), batch["image"].shape[2:]) == (4, (40, 40))
        pixels = torch.zeros(1, 48, 48, 3, dtype=torch.uint8)
        pixels[:, 4:44, 4:44] = 255
        assert (trainer.evaluator.transforms["a"]({"image": pixels})["image"] > 0).all()
    result = train(tmp_path, keys)
    last = rows(tmp_path)[-1]
    assert (last["train_eval/a/samples"], last["speed/a/ms_per_image"] > 0) == (15, True)
    assert not [name for name in result.metrics if not name.startswith("val/")]


def test_the_rate_halves_after_two_periods():
    schedule = RateSpec(decay="exponential", warmup=0, factor=0.5, period=1000, hold=2000)
    rates = [1e-5 * rate_factor(schedule, step, 9000) for step in (0, 2000, 2500, 3000, 4000)]
    assert rates == pytest.approx([1e-5, 1e-5, 7.07107e-6, 5e-6, 2.5e-6])


def test_own_optimisers_joint_steps_and_penalties_match_a_plain_loop():
    tasks = {"a": task("classification"), "b": task("classification", optimizer={"lr": 0.03, "clip": 0, "eps": 1e-2})}
    optimizer = {
        "type": "adam",
        "lr": 0.01,
        "eps": 1e-3,
        "clip": 0.3,
        "penalties": {"encoder.layer4": 0.5, "heads.b": 2},
    }
    selection = {"policy": "cycle", "weights": {"joint": 1, "a": 0}, "joint_weights": {"a": 0.7, "b": 2}}
    with trainer_of(recipe(tasks, optimizer=optimizer, selection=selection, schedule=CONSTANT)) as trainer:
        plain = {name: plain_copy(trainer, name) for name in tasks}
        plain["b"][0] = plain["a"][0]
        streams, everything = {name: batches(trainer, name) for name in tasks}, torch.nn.ModuleList(plain.values())
        joint = torch.optim.Adam(everything.parameters(), 0.01, eps=1e-3)
        own = torch.optim.Adam(plain["b"].parameters(), 0.03, eps=1e-2)
        kernels = [(0.5, each) for each in plain["a"][0].layer4.parameters() if each.ndim > 1]
        for step, weights in enumerate([{"a": 0.7, "b": 2}, {"b": 1}] * 2):
            assert trainer.step(step) == list(weights)
            everything.zero_grad()
            loss = penalty = sum(
                k * each.square().sum() / 2 for k, each in [*kernels, (2, plain["b"][1].linear.weight)]
            )
            for name, batch in ((name, next(streams[name])) for name in weights):
                logits = plain[name](batch["image"])["logits"]
                loss = loss + weights[name] * functional.cross_entropy(logits, batch["label"], label_smoothing=0.1)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(everything.parameters(), 0.3 if "a" in weights else torch.inf)
            (joint if "a" in weights else own).step()
            assert trainer.step.meters.pop_means()["train/weight_loss"] == pytest.approx(penalty.item(), rel=1e-3)
        found = trainable(trainer.model)
        torch.testing.assert_close(found, list(everything.parameters()), atol=1e-3, rtol=1e-3)


def test_a_tasks_own_optimiser_state_rests_in_other_steps():
    tasks = {"a": task("classification", optimizer={}), "b": task("classification", optimizer={"type": "sgd"})}
    assert job_of(recipe(tasks, selection="round_robin")).recipe.tasks["b"].optimizer.lr == 0.05
    with trainer_of(recipe(tasks, selection="round_robin")) as trainer:
        for step, name in enumerate("abab"):
            before = {key: each.clone() for key, each in trainer.step.optimizer.state_dict().items()}
            trainer.step(step)
            assert {key.rpartition(".")[2] for key in differing(before, trainer.step.optimizer.state_dict())} == {name}


@pytest.fixture
def hypes(real_data, tmp_path):
    return shutil.copytree(real_data / "multinet_hypes", tmp_path / "hypes", copy_function=shutil.copyfile)


def imported(file):
    return load_recipe(yaml.safe_load(raytrain.import_hypes(file)))


def changed(file, **sections):
    content = json.loads(file.read_text())
    for key, value in sections.items():
        content[key] = content[key] | value if isinstance(value, dict) else value
    file.write_text(json.dumps(content))
    return file


def test_every_hypes_file_becomes_a_recipe(hypes):
    recipes = {file.stem: imported(file) for file in hypes.rglob("*.json")}
    assert len(recipes) == 19
    assert {each.encoder.model for each in recipes.values()} == {
        "multinet_vgg16",
        "resnet50.a1_in1k",
        "resnet101.a1_in1k",
    }
    low, vgg = recipes["simple_class"].tasks["classification"], recipes["multinet3_VGG"]
    assert (low.size, low.crop, low.head) == ((256, 832), (224, 224), "low_res")
    assert (vgg.tasks["segmentation"].scale_down, vgg.tasks["road"].head, vgg.steps) == (0.01, "high_res", 100_000)
    notes = raytrain.import_hypes(hypes / "hypes/multinet3.json").partition("\nname:")[0]
    assert all(key in notes for key in ("use_fc_wd", "arch.whitening", "solver.hungarian_iou", "loss_build.weights"))
    assert "clip_norm" not in notes


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("multinet2", "multinet2"),
        ("multinet3", "multinet3"),
        ("kitti_seg", "KittiSeg"),
        ("kitti_box", "kittiBox"),
        ("kitti_class", "KittiClass"),
    ],
)
def test_the_shipped_recipes_have_the_published_settings(hypes, name, file):
    def settings(loaded):
        keys = loaded.model_dump(exclude={"name": True, "optimizer": {"momentum", "weight_decay"}})
        keys["optimizer"]["penalties"] = list(keys["optimizer"]["penalties"].values())
        return keys | {"tasks": [each | {"data": each["data"]["format"]} for each in keys["tasks"].values()]}

    assert settings(load_recipe(name)) == settings(imported(next(hypes.rglob(f"{file}.json"))))


def test_selection_and_solvers_are_imported(hypes):
    changed(
        hypes / "submodules/KittiBox/hypes/kittiBox.json",
        solver={"opt": "RMS", "learning_rates": [0.1, 0.01], "steps": [5, 9]},
        clip_norm=0,
    )
    file = changed(hypes / "hypes/multinet3.json", selection={"weights": [2, 1, 1]}, loss_build={"weighted": True})
    file.write_text("// a comment\n" + file.read_text().replace("{", "{ # another\n", 1))
    loaded = imported(file)
    assert [len(Selection(loaded).at(step)) for step in range(8)] == [3, 3, 1, 1] * 2
    assert loaded.selection.joint_weights == {"segmentation": 0.7, "detection": 2, "road": 0.7}
    own = loaded.tasks["detection"].optimizer
    assert (own.type, own.clip, [value_at(own.lr, step) for step in (0, 4, 5, 99)]) == (
        "rmsprop",
        0,
        [0.1, 0.1, 0.01, 0.01],
    )


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"objective_file": "mine.py"}}, "model.objective_file: 'mine.py' has no counterpart"),
        ({"solver": {"momentun": 1}}, "solver.momentun: unknown"),
        ({"use_moving_average_bn": False}, "use_moving_average_bn: only true can be mapped"),
        ({"grid_width": 40}, "grid_width: only 39"),
        ({"batch_size": "many"}, "tasks.detection.batch"),
        ({"image_width": "wide"}, "a value of the wrong kind"),
    ],
)
def test_what_cannot_be_mapped_is_refused(hypes, sections, message):
    with pytest.raises(InputError, match=rf"kittiBox_ResNet\.json.*{message}"):
        raytrain.import_hypes(changed(hypes / "submodules/KittiBox/hypes/kittiBox_ResNet.json", **sections))
