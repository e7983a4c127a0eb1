"""LRCN's worked examples and tables, video files, streams in lockstep, and stored features."""

import io
import shutil
from fractions import Fraction

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import batches, differing, job_of, recipe, task, train, trainer_of, weights
from PIL import Image
from torch.nn import functional

import raytrain
from raytrain import InputError, registry
from raytrain.data.augment import Normalizer
from raytrain.data.media import video
from raytrain.encoders.catalogue import build_encoder
from raytrain.inputs.clips import sampler
from raytrain.inputs.clips.transforms import Crops
from raytrain.plan.schedules import rate_factor
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.schema import EncoderSpec
from raytrain.recipe.updating import RateSpec
from raytrain.storage import StoragePath
from raytrain.tasks.clips.lstm import Lstm
from raytrain.tasks.video import fusion
from raytrain.tasks.video.head import Head, fused_frames, fused_streams


def spec(**keys):
    return load_recipe(recipe({"a": task("video", **keys)})).tasks["a"]


def read(kind, root, **keys):
    return registry.format_class(kind).model_validate({"format": kind, "root": str(root), **keys}).read()


def write_video(path, levels, codec="mpeg4", times=None, size=32, **options):
    """Each frame is one grey level."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            codec, 25, {"g": "6", **options}, width=size, height=size, time_base=Fraction(1, 25)
        )
        for index, level in enumerate(levels):
            frame = av.VideoFrame.from_ndarray(np.full((size, size, 3), level, np.uint8))
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_frames(folder, levels, pattern="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, level in enumerate(levels, 1):
        Image.new("L", (32, 32), int(level)).save(folder / pattern.format(number))


def test_the_fusions_of_the_worked_examples():
    frames, streams = (
        torch.tensor([[[1.0, 2], [3, 4], [8, 0]]]),
        [torch.tensor([[[1.0, 5]]]), torch.tensor([[[3.0, 2]]])],
    )
    assert [fused_frames(frames, how).flatten().tolist() for how in ("avg", "last")] == [[4, 2], [8, 0]]
    assert [fused_streams(streams, how).flatten().tolist() for how in ("avg", "maximum", "concat")] == [
        [2, 3.5],
        [3, 5],
        [1, 5, 3, 2],
    ]
    assert fused_streams([frames, streams[1]], "concat")[0, 2].tolist() == [3, 2, 8, 0]
    assert fused_streams([frames, streams[1]], "ibias")[0].tolist() == [[3, 2], [1, 2], [3, 4], [8, 0]]
    clips = np.array([[2.0, 0], [0, 1]])
    assert [fusion.fused_clips(clips, how).argmax() for how in ("avg", "last")] == [0, 1]
    assert fusion.top_accuracy(np.array([[1, 0]] * 4), np.array([0, 0, 0, 1])) == 0.75


def test_the_lstm_is_torchs_with_a_forget_bias_of_one():
    ours, plain = Lstm(3, 4, 2), torch.nn.LSTM(3, 4, 2, batch_first=True)
    for layer, (weights_of_inputs, weights_of_states, bias, other_bias) in enumerate(plain.all_weights):
        weights_of_inputs.data, weights_of_states.data = (
            ours.of_inputs[layer].weight.data,
            ours.of_states[layer].weight.data,
        )
        bias.data, other_bias.data = torch.zeros(16), (torch.arange(16) // 4 == 1).float()
    steps, first = torch.randn(2, 5, 3), torch.randn(2, 4)
    outputs, state = ours(steps, ours.starting_with(first))
    expected, (_, cells) = plain(steps, (first.repeat(2, 1, 1),) * 2)
    torch.testing.assert_close((outputs, state[:, :, 1]), (expected, cells.transpose(0, 1)))


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        *(({"input_fusion": how}, 1) for how in ("concat", "avg", "maximum", "ibias", "state")),
        *(
            ({"lstm": {"pooling": how, "layers": 2}}, 2 if how == "reshape" else 1)
            for how in ("last", "state", "reshape")
        ),
        ({"classifier": "fc", "early_fusion": "last", "normalize": False}, 1),
        ({"classifier": "fc", "late_fusion": "last"}, 1),
        ({"classifier": "attention", "input_fusion": "ibias"}, 1),
    ],
)
def test_every_pipeline_uses_both_streams(keys, steps):
    other = {"data": {"format": "moving_shapes"}, "early_fusion": "avg", "project": 6}
    head, streams = (
        Head(spec(streams={"b": other}, **keys), [6, 9], 5),
        [torch.randn(3, 2, width, requires_grad=True) for width in (6, 9)],
    )
    logits = head(streams)
    assert logits.shape == (3, steps, 5)
    assert all(each.abs().sum() > 0 for each in torch.autograd.grad(logits.square().sum(), streams))


def test_alexnet_has_caffes_shapes_and_normalisation():
    with torch.device("meta"):
        maps = build_encoder(EncoderSpec(model="caffe_alexnet"), [(227, 227)], False)(torch.zeros(1, 3, 227, 227))
    assert [tuple(each.shape[1:3]) for each in maps] == [(96, 28), (256, 13), (256, 6), (4096, 1), (4096, 1)]
    from raytrain.encoders.alexnet import _response_norm

    values = 100 * torch.rand(1, 9, 2, 2)
    torch.testing.assert_close(_response_norm(values), functional.local_response_norm(values, 5, 1e-4, 0.75, 1))


def test_decay_as_a_number_of_drops():
    def rates(**keys):
        return [0.1 * rate_factor(RateSpec(warmup=0, factor=0.5, **keys), step, 10) for step in range(10)]

    expected = pytest.approx([0.1] * 3 + [0.05] * 3 + [0.025] * 3 + [0.0125])
    assert rates(decay="staircase", period=3) == expected == rates(decay="staircase", drops=4)
    assert rates(decay="staircase", period=3, hold=2)[4:6] == [0.1, 0.05]
    assert rates(decay="exponential", drops=4)[1] == pytest.approx(0.1 * 0.5 ** (1 / 3))


@pytest.mark.parametrize(
    ("batches_per_pass", "cadence", "passes", "saved"),
    [
        (10, "1 pass", 3, [10, 20, 30]),
        (10, "1/3 pass", 2, [4, 8, 12, 16, 20]),
        (10, "0.25 epochs", 2, [3, 6, 9, 12, 15, 18, 20]),
        (10, "2 passes", 4, [20, 40]),
        (3, "0.1 pass", 1, [1, 2, 3]),
    ],
)
def test_the_saving_table(tmp_path, batches_per_pass, cadence, passes, saved):
    own = task("classification", batch=30 // batches_per_pass, size=[32, 32])
    train(tmp_path, recipe({"a": own}, steps=None, epochs=passes, every={"checkpoint": cadence}, keep_checkpoints=99))
    assert raytrain.inspect(tmp_path, quiet=True).checkpoints == saved


@pytest.mark.parametrize("cadence", [0, 0.5, "0 passes", "often"])
def test_a_cadence_must_be_steps_or_passes(cadence):
    with pytest.raises(InputError, match=r"every\.checkpoint: expected"):
        load_recipe(recipe(every={"checkpoint": cadence}))


def test_the_samplers_of_the_worked_examples():
    for gap, starts in ((2, [0, 18]), (-8, [0, 8, 16, 24, 32])):
        order = sampler.ClipSampler(spec(clip=16, sampler="iterative", gap=gap), np.array([50]), 0)
        assert sorted(order.rows(np.arange(order.item_count))[:, 0]) == starts
    assert sampler.drawn_clip(spec(clip=5), 3, 0, 1).tolist() == [0, 0, 0, 1, 2]
    for name in ("iterative", "rand_frames"):
        short = sampler.drawn_clip(spec(clip=5, sampler=name), 3, 0, 1).tolist()
        assert (len(short), set(short), sorted(short)) == (5, {0, 1, 2}, short)
    spread = [sampler.drawn_clip(spec(clip=4, sampler="rand_frames"), 9, 0, key) for key in range(30)]
    assert all((np.diff(each) > 0).all() for each in spread) and set(np.concatenate(spread)) == set(range(9))


def test_random_clips_do_not_overlap_reach_every_start_and_change_with_each_pass():
    passes = np.sort(
        sampler.ClipSampler(spec(clip=16, clips=2), np.array([50]), 0).rows(np.arange(800))[:, 0].reshape(-1, 2)
    )
    assert (np.diff(passes) >= 16).all()
    assert set(passes.ravel()) == set(range(35))
    assert [sampler.drawn_clip(spec(clip=16), 16, number, 3)[0] for number in range(3)] == [0, 0, 0]


def test_ten_crops_start_with_the_centre():
    rows, columns = np.mgrid[:240, :320]
    clips = torch.tensor(np.stack([rows, columns % 256, rows], -1), dtype=torch.uint8)[None, None]
    crops = Crops(Normalizer([0] * 3, [1 / 255] * 3, (227, 227)), 10, [False])(clips)
    assert crops[:5, :2, 0, 0].round().tolist() == [[6, 46], [0, 0], [0, 93], [13, 0], [13, 93]]
    assert torch.equal(crops[5:], crops[:5].flip(-1))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("keyframes.avi", {}),
        ("reordered.mp4", {"codec": "h264", "bf": "2"}),
        ("variable.mkv", {"times": [index**2 for index in range(20)]}),
    ],
)
def test_any_frames_of_a_file_are_those_of_decoding_all_of_it(tmp_path, name, options):
    write_video(tmp_path / name, range(10, 210, 10), **options)
    content = (tmp_path / name).read_bytes()
    with video.opened(io.BytesIO(content)) as opened:
        assert opened.count() == 20
    for wanted in ([0], [19], [5, 6, 7], [3, 13, 18], range(20)):
        with video.opened(io.BytesIO(content)) as opened:
            found = {number: pixels.mean() for number, pixels in opened.frames(wanted, (8, 8))}
        assert found == pytest.approx({number: 10 + 10 * number for number in wanted}, abs=4)


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "a/real.avi", range(5))
    (tmp_path / "a/list.mp4").write_text("ffconcat version 1.0\nfile real.avi\n")
    with pytest.raises(InputError, match=r"list\.mp4: not a readable video"):
        read("video_folder", tmp_path)


def test_empty_truncated_and_short_videos_are_named_before_training(tmp_path):
    for name in ("a/1", "a/2", "a/cut", "b/1", "b/2"):
        write_video(tmp_path / f"{name}.avi", np.random.default_rng(0).integers(0, 255, 3 if name == "b/2" else 60))
    content = (tmp_path / "a/cut.avi").read_bytes()
    (tmp_path / "a/cut.avi").write_bytes(content[: content.index(b"movi") + 500])
    (tmp_path / "b/empty.mp4").touch()
    with pytest.raises(
        InputError, match=r"(?s)cut\.avi: it is cut short: \d+ of its 60 frames.*empty\.mp4: not a readable"
    ):
        read("video_folder", tmp_path)
    data = {"format": "video_folder", "root": str(tmp_path), "skip_unreadable": True}
    assert job_of(recipe({"a": task("video", data=data, batch=2)})).data["a"].epoch_length == 3
    for policy in ("abort", "report"):
        with pytest.raises(InputError, match=r"fewer than 2 frames:\n  b/2 \(1\)"):
            job_of(recipe({"a": task("video", data=data, short=policy)}))


def test_lists_as_people_have_them(tmp_path):
    for name in ("cat/v 1", "cat/v2", "dog/v3", "dog/v4"):
        write_frames(tmp_path / name, range(1, 12))
        write_frames(tmp_path / name, range(10), "flow_x_{}.png")
        write_frames(tmp_path / name, range(10), "flow_y_{}.png")
    (tmp_path / "val.txt").write_text("dog/v4\r\n")
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    for text in (
        'path label\n"cat/v 1" 0\ncat\\v2 0\ndog/v3 1',
        "cat/v 1\t1\ncat/v2,1\ndog/v3;2\n",
        "\ufeffcat/v 1\t11 0\ncat/v2 11 0\ndog/v3 11 1",
    ):
        (tmp_path / "train.txt").write_text(text)
        dataset = read("video_list", tmp_path, names="names.txt")
        assert (dataset.train["label"].to_pylist(), dataset.val["label"].to_pylist()) == (
            ["cat", "cat", "dog"],
            ["dog"],
        )
        assert dataset.train["files"][0].as_py() == [f"cat/v 1/{number}.png" for number in range(1, 12)]
    (tmp_path / "train.txt").write_text("cat/v2/3.png 0 1\ndog/v3/3.png 1")
    with pytest.raises(InputError, match="cat/v2/3 needs one label, but has 0 1"):
        job_of(recipe({"a": task("video", data={"format": "video_list", "root": str(tmp_path), "val": "train.txt"})}))


@pytest.mark.parametrize(
    ("text", "message"), [("a,0,checked\nb,1,checked", "line 1: more than a label"), ("a,0\nb,", "none for b")]
)
def test_a_column_too_many_or_an_empty_cell_is_no_class(tmp_path, text, message):
    for name in "ab":
        write_frames(tmp_path / name, range(3))
    (tmp_path / "train.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read("video_list", tmp_path)


def test_vectors_train_without_an_encoder(tmp_path):
    for split, second in (("train", 0.5), ("val", 0.49)):
        (tmp_path / f"{split}.txt").write_text(
            "".join(f"{index % 2},{second},{-index / 9:.2f} {index % 2}\n" for index in range(10))
        )
    own = task(
        "video",
        data={"format": "video_list", "root": str(tmp_path)},
        kind="vectors",
        clip=1,
        classifier="fc",
        dropout=0,
    )
    result = train(tmp_path / "run", recipe({"a": own}, steps=60, optimizer={"lr": 0.1}))
    assert result.metrics["val/a/accuracy"] == 1
    assert not [name for name in weights(result) if name.startswith("encoder")]


@pytest.fixture
def streams(tmp_path):
    """A video's number is in the grey level of each stream. The streams differ in length and in their order on disk."""
    for number in range(10):
        label = "ab"[number % 2]
        write_video(tmp_path / f"rgb/{label}/v{number}.avi", [20 + 20 * number] * 12)
        write_frames(tmp_path / f"sound/v{number}", [20 + 20 * number] * 3, "x_segment{}.png")
        for axis, level in (("x", 140), ("y", 20 + 20 * number)):
            write_frames(tmp_path / f"flow/{label}/v{number}", [level] * 11, f"flow_{axis}_{{}}.png")
        (tmp_path / f"vectors/{label}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"vectors/{label}/v{number}.npy", [[number, frame] for frame in range(12)])
    (tmp_path / "sound/train.txt").write_text(
        "".join(f"v{number} {'ab'[number % 2]}\n" for number in reversed(range(10)))
    )
    others = {
        "sound": {
            "data": {"format": "video_list", "root": str(tmp_path / "sound")},
            "kind": "spectrogram",
            "early_fusion": "avg",
        },
        **{
            kind: {"data": {"format": "video_folder", "root": str(tmp_path / kind)}, "kind": kind}
            for kind in ("flow", "vectors")
        },
    }
    data, augment = (
        {"format": "video_folder", "root": str(tmp_path / "rgb")},
        {"brightness": 0, "contrast": 0, "shift": 0},
    )
    own = task("video", data=data, streams=others, batch=4, clips=2, stride=2, augment=augment)
    return recipe({"a": own}, steps=7, every={"checkpoint": 3})


def test_streams_stay_paired_and_resume_bit_equal_in_mid_pass(streams, tmp_path):
    with trainer_of(streams) as trainer:
        mirrors = set()
        for _, batch in zip(range(9), batches(trainer, "a"), strict=False):
            normalizer = trainer.job.tasks["a"].input.normalizer(trainer.model.backbone).normalizer
            levels = (batch["image"] / normalizer.gain + normalizer.mean)[..., 16, 16].view(4, 3, 2, 3)
            numbers, frames = batch["streams.vectors"].unbind(2)
            torch.testing.assert_close(levels[..., 1], (20 + 20 * numbers)[:, None].expand(-1, 3, -1), atol=4, rtol=0)
            assert (numbers[:, 0] % 2).tolist() == batch["label"][:, 0].tolist()
            assert torch.equal(frames, batch["image:frame"].float())
            mirrors |= set(map(tuple, levels[:, 2, :, 0].round().tolist()))
    assert mirrors == {(140, 140), (115, 115)}  # a clip is mirrored whole, and its flow in x with it
    unbroken = weights(train(tmp_path / "run", streams))
    for step in (6, 7):
        shutil.rmtree(tmp_path / f"run/checkpoints/step-{step:08d}")
    assert not differing(weights(raytrain.resume(tmp_path / "run", quiet=True)), unbroken)


def test_streams_that_disagree_are_named(streams, tmp_path):
    listed = tmp_path / "sound/train.txt"
    listed.write_text(listed.read_text().replace("v3 b", "v3 a"))
    with pytest.raises(InputError, match=r"streams\.sound disagrees in its labels: v3 is a, not b"):
        job_of(streams)
    listed.write_text(listed.read_text().replace("v3 a\n", ""))
    with pytest.raises(InputError, match=r"streams\.sound disagrees in its videos: it lacks v3"):
        job_of(streams)


@pytest.fixture(scope="module")
def ordered(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("order"), {"format": "moving_shapes", "samples": 120, "val_samples": 100}
    keys = {"data": data, "clip": 4, "stride": 2, "batch": 16, "augment": False, "dropout": 0, "lstm": {"hidden": 16}}
    return {
        kind: train(
            folder / kind, recipe({"a": task("video", classifier=kind, **keys)}, steps=steps, optimizer={"lr": 0.01})
        )
        for kind, steps in (("lstm", 120), ("attention", 120), ("fc", 40))
    }


def test_only_a_temporal_head_learns_the_order_of_frames(ordered):
    accuracies = {kind: each.metrics["val/a/accuracy"] for kind, each in ordered.items()}
    assert min(accuracies["lstm"], accuracies["attention"]) > 0.95
    assert accuracies["fc"] == pytest.approx(0.5, abs=0.15)


def test_logits_are_saved_fused_and_predicted_alike(ordered, tmp_path):
    for kind in ("lstm", "fc"):
        raytrain.evaluate(ordered[kind].folder, out=tmp_path / kind, quiet=True)
    fused = raytrain.score("fusion", tmp_path / "lstm/a", tmp_path / "fc/a/logits.parquet")
    assert [fused["accuracy/1.0"], fused["accuracy/0.0"]] == [
        ordered[kind].metrics["val/a/accuracy"] for kind in ("lstm", "fc")
    ]
    content = (
        load_recipe(raytrain.inspect(ordered["lstm"].folder, quiet=True).recipe)
        .tasks["a"]
        .data.read()
        .val["image"][1]
        .as_py()
    )
    (tmp_path / "in").mkdir()
    (tmp_path / "in/file.mov").write_bytes(content)
    (tmp_path / "in/frames").mkdir()
    with video.opened(io.BytesIO(content)) as opened:
        for number, image in enumerate(opened.images(), 8):
            image.save(tmp_path / f"in/frames/{number}.png")
    found = pq.read_table(
        raytrain.predict(ordered["lstm"].folder, tmp_path / "in", out=tmp_path / "out", overlays=True, quiet=True).table
    )
    saved = pq.read_table(tmp_path / "lstm/a/logits.parquet")["logits"][1].as_py()
    assert (found["name"].to_pylist(), found["a/label"].to_pylist()) == (["file", "frames"], ["shrinks"] * 2)
    np.testing.assert_allclose(found["a/logits"].to_pylist(), [saved] * 2, atol=1e-4)
    assert (tmp_path / "out/overlays/file.mp4").is_file()


@pytest.mark.parametrize("kind", ["video", "classification", "captioning"])
def test_stored_features_train_as_recomputed_ones_do(tmp_path, kind):
    keys = recipe({"a": task(kind, augment=False)}, freeze="encoder", optimizer="sgd", every={"checkpoint": 3})
    stored, again = (weights(train(tmp_path / str(each), keys, {"reuse_features": each})) for each in (True, False))
    torch.testing.assert_close(stored, again, atol=1e-4, rtol=0)
    with trainer_of(keys, {"precision": "bfloat16"}) as trainer:
        trainer.model.encoder.register_forward_hook(lambda *_: pytest.fail("the encoder ran"))
        trainer.step(0)
    shutil.rmtree(tmp_path / "True/checkpoints/step-00000006")
    assert not differing(weights(raytrain.resume(tmp_path / "True", quiet=True)), stored)


def test_the_real_ucf101(real_data, tmp_path):
    root = real_data / "ucf101"
    dataset = read("ucf101", root)
    assert (len(dataset.train), len(dataset.val), len(set(dataset.val["label"].to_pylist()))) == (540, 180, 9)
    assert not set(dataset.train["group"].to_pylist()) & set(dataset.val["group"].to_pylist())
    assert sorted(read("video_folder", root / "original").train["frames"].to_pylist()) == [51, 141, 164]
    assert read("video_list", root / "frames", train="paths.txt").train["frames"].to_pylist() == [15, 20]
    shutil.copytree(root / "ucfTrainTestlist", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (tmp_path / "classInd.txt").write_text((tmp_path / "classInd.txt").read_text().replace("Archery", "Archer"))
    with pytest.raises(InputError, match=r"trainlist01\.txt, line \d+: the class 'Archery' is not in classInd\.txt"):
        read("ucf101", tmp_path)


def test_a_written_video_keeps_each_frames_time(tmp_path):
    file, seconds = StoragePath.parse(tmp_path / "overlay.mp4"), [0.5, 0.52, 0.9, None, 1.25]
    with video.writing(file, Fraction(10)) as append:
        for second in seconds:
            append(Image.new("RGB", (16, 16)), second)
    with video.opened(file) as written:
        assert [second for second, _ in written.timed_images()] == pytest.approx([0, 0.02, 0.4, 0.5, 0.75])
