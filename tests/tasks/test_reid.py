"""Re-identification: the magnet loss, false alarms, tracklets, the formats, and scores against plain loops."""

import shutil

import numpy as np
import pytest
import torch
from helpers import batches, image_folder, job_of, recalled, recipe, save_image, task, train, trainer_of
from scipy.io import savemat
from torch.nn import functional

from raytrain import InputError
from raytrain.encoders.base import Features
from raytrain.formats.mars import Mars, read_tracks
from raytrain.formats.mot import Mot
from raytrain.recipe.loading import load_recipe
from raytrain.serving.tracker import crop_of
from raytrain.storage import StoragePath
from raytrain.tasks.base import Tally
from raytrain.tasks.embedding import losses, ranking
from raytrain.tasks.embedding.reranking import reranked
from raytrain.tasks.embedding.task import Embedding

COMPASS = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])


def embedding(classes="ab", **keys):
    return recalled(Embedding, load_recipe(recipe({"a": task("embedding", **keys)})).tasks["a"], {"classes": classes})


def clustered(count, identities, noise, width=8):
    generator = torch.Generator().manual_seed(0)
    labels, cameras = (torch.randint(most, (count,), generator=generator) for most in (identities, 3))
    centres, spread = (torch.randn(rows, width, generator=generator) for rows in (identities, count))
    return ranking.Entries(functional.normalize(centres[labels] + noise * spread), labels, cameras)


@pytest.mark.parametrize(("labels", "loss"), [([0, 0, 1, 1], 0), ([0, 1, 0, 1], 0.999828)])
def test_magnet_examples(labels, loss):
    assert losses.magnet(COMPASS, torch.tensor(labels)).mean().item() == pytest.approx(loss, abs=1e-6)


def test_magnet_matches_a_version_with_one_column_per_class():
    entries = clustered(30, 5, 2)
    features = entries.features.requires_grad_()
    own = functional.one_hot(entries.labels).float()
    squares = torch.cdist(features, own.T @ features / own.sum(0)[:, None]).square()
    closeness = -squares / (2 * ((own * squares).sum() / 29 + 1e-4)) - own
    weights = (closeness - closeness.amax(1, keepdim=True)).exp()
    expected = functional.relu(-(1e-4 + (own * weights).sum(1) / (1e-4 + ((1 - own) * weights).sum(1))).log())
    found = losses.magnet(features, entries.labels)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), features) for each in (found, expected)))


def test_cosine_softmax_example_with_a_learned_scale():
    own = embedding(scale="learned", neck=False)
    head = own.head(Features([2], [8]))
    head.centres.data = 3 * torch.eye(2)
    terms = own.losses(head([torch.tensor([5.0, 0]).view(1, 2, 1, 1)]), {"label": torch.tensor([0])})
    assert [terms[name].item() for name in ("softmax", "accuracy", "scale")] == pytest.approx([0.405465, 1, np.log(2)])


def test_false_alarms_are_only_negatives():
    features, labels = torch.cat([COMPASS[:2], -COMPASS[:1], COMPASS[:1]]), torch.tensor([0, 0, -1, -1])
    terms = embedding().batch_losses({"features": features, "label": labels})
    expected = (np.log1p(np.exp(2**0.5 - 1e-5**0.5)) + np.log(2)) / 2
    assert (terms["triplet"].mean().item(), terms["triplet"][2:].tolist()) == (
        pytest.approx(expected, abs=1e-4),
        [0, 0],
    )
    assert terms["plain_magnet"].isfinite().all()


def test_a_folder_of_false_alarms_trains_and_is_never_scored(tmp_path):
    data = image_folder(tmp_path / "people", ["-1", *"abcdef"], each=4)
    keys = recipe({"a": task("embedding", data=data, batch=10, false_alarms=2, magnet=1)}, steps=2)
    with trainer_of(keys) as trainer:
        assert (next(batches(trainer, "a"))["label"] < 0).tolist() == [False] * 8 + [True] * 2
    result = train(tmp_path / "run", keys)
    assert (result.metrics["val/a/samples"], result.skipped_steps) == (8, 0)
    shutil.rmtree(tmp_path / "people/-1")
    with pytest.raises(InputError, match="no training image has a negative label"):
        job_of(keys)


def test_the_held_out_identities_are_the_originals():
    keys = {
        "format": "shapes",
        "label": "identity",
        "samples": 751 * 2,
        "views": 2,
        "val_samples": 1,
        "split_seed": 1234,
        "hold_out": "shuffled",
    }
    own = embedding(data=keys)
    samples = own.spec.data.read().train
    names = sorted(set(samples["label"].to_pylist()))
    expected = np.random.RandomState(1234).choice(names, 75, replace=False)
    assert set(own.splitter(samples, own.spec.data)[1]["label"].to_pylist()) == set(expected)


def test_single_shot_scores_have_the_expectation_of_a_plain_draw():
    entries, chance, ranks = clustered(400, 30, 0.7), np.random.default_rng(0), []
    for _ in range(100):
        pairs = []
        for label in range(30):
            own = (entries.labels == label).nonzero()[:, 0].numpy()
            cameras = entries.cameras[own].numpy()
            pairs.append([chance.choice(own[cameras == each]) for each in chance.permutation(np.unique(cameras))[:2]])
        probes, gallery = entries.features[torch.tensor(pairs)].unbind(1)
        ranks += (torch.cdist(probes, gallery).argsort(1) == torch.arange(30)[:, None]).nonzero()[:, 1].tolist()
    found = ranking.single_shot_scores(entries, 100)
    assert list(found.values()) == pytest.approx([np.mean(np.array(ranks) < k) for k in (1, 5, 10, 20)], abs=0.035)
    few = ranking.Entries(COMPASS[[0, 0, 1, 1, 2]], torch.tensor([0, 0, 1, 1, 2]), torch.zeros(5).long())
    assert ranking.single_shot_scores(few, 2) == dict.fromkeys(found, 1)


def test_the_suggested_threshold_is_the_best_one():
    entries = clustered(200, 20, 0.5)
    found = ranking.suggested_threshold(entries, entries)
    cosines, good, wrong = ranking.compare(entries, entries)

    def merit(threshold):
        return (
            (1 - cosines[good] <= threshold).float().mean() - (1 - cosines[wrong] <= threshold).float().mean()
        ).item()

    assert merit(found["threshold"]) == pytest.approx(
        found["threshold_recall"] - found["threshold_false_accepts"], abs=1e-3
    )
    assert merit(found["threshold"]) >= max(map(merit, np.linspace(0, 2, 41))) - 1e-4


def test_reranking_matches_the_papers_dense_procedure_and_raises_map():
    entries, queries = clustered(240, 12, 0.7), 40
    distances = torch.cdist(entries.features, entries.features).square().numpy()
    distances /= distances.max(1, keepdims=True)
    order = distances.argsort(1)

    def mutual(index, k):
        return {each for each in order[index, : k + 1] if index in order[each, : k + 1]}

    weights = np.zeros_like(distances)
    for index in range(240):
        near = mutual(index, 20)
        others = [each for each in (mutual(one, 10) for one in near) if len(each & near) > 2 / 3 * len(each)]
        chosen = list(near.union(*others))
        weights[index, chosen] = np.exp(-distances[index, chosen]) / np.exp(-distances[index, chosen]).sum()
    weights = weights[order[:, :6]].mean(1)
    least = np.minimum(weights[:queries, None], weights[queries:]).sum(2)
    expected = 0.7 * (1 - least / (2 - least)) + 0.3 * distances[:queries, queries:]
    similarity = reranked(entries.features[:queries], entries.features[queries:])
    np.testing.assert_allclose(-similarity(torch.arange(queries)), expected, atol=1e-4)
    plain, again = (ranking.ranking_scores(entries[:queries], entries[queries:], each) for each in (None, similarity))
    assert again["map"] > plain["map"]


def test_the_crop_of_the_worked_example():
    assert crop_of((100, 50, 30, 100), (128, 64), (480, 640)) == [90, 50, 140, 150]
    assert crop_of((-30, 400, 30, 100), (128, 64), (480, 640)) == [0, 400, 10, 479]


def test_the_real_mars_tables(real_data):
    train, test = (read_tracks(StoragePath.parse(real_data / "oracles/mars_info"), each) for each in ("train", "test"))
    assert (len(train.table), len(set(train.table[:, 2])), train.table[:, 1].max()) == (8298, 625, 509_914)
    assert (len(test.table), test.table[:, 1].max()) == (12180, 681_089)
    assert [(test.table[:, 2] == each).sum() for each in (-1, 0)] == [870, 3248]
    assert (len(test.queries), len(set(test.table[test.queries, 2]))) == (1980, 626)


def test_mars_is_scored_by_tracklet_with_the_queries_in_the_gallery(tmp_path):
    for identity in range(1, 4):
        for frame in range(4):
            save_image(tmp_path / f"bbox_train/{identity:04d}/{identity:04d}C1T0001F{frame:03d}.jpg")
    tracks = [(-1, 1), (0, 1), (4, 1), (4, 1), (4, 2), (6, 2)]
    for number, (identity, camera) in enumerate(tracks):
        name = "00-1" if identity < 0 else f"{identity:04d}"
        for frame in range(2):
            save_image(tmp_path / f"bbox_test/{name}/{name}C{camera}T{number:04d}F{frame:03d}.jpg")
    data = {"format": "mars", "root": str(tmp_path)}
    with pytest.raises(InputError, match="has no info/"):
        Mars(**data).read()
    (tmp_path / "info").mkdir()
    table = [(2 * number + 1, 2 * number + 2, *each) for number, each in enumerate(tracks)]
    savemat(tmp_path / "info/tracks_test_info.mat", {"track_test_info": table})
    savemat(tmp_path / "info/query_IDX.mat", {"query_IDX": [[3]]})
    own = job_of(recipe({"a": task("embedding", data=data)})).data["a"]
    rows = {name: torch.tensor(each) for name, each in own.val.targets(np.arange(10)).items()}
    # The good tracklet's frames are far from the query, and their mean is nearer than all but the distractor.
    angles = torch.tensor([0.1, 0.1, 0, 0, 0, 0, 1.2, -0.8, 0.3, 0.3])
    scores = own.task.metrics(Tally(rows=rows | {"features": torch.stack([angles.cos(), angles.sin()], 1)}))
    assert (len(own.val), scores["queries"], scores["rank1"], scores["map"], scores["map_trapezoid"]) == (
        10,
        1,
        0,
        0.5,
        0.25,
    )
    assert len(Mars(**data, frames=1).read().val) == 5


def test_mot_boxes_are_cut_from_their_frames(tmp_path):
    for sequence in ("MOT17-02-DPM", "MOT17-02-SDP"):
        frames = [save_image(tmp_path / f"train/{sequence}/img1/{n:06d}.png", n, (60, 80)) for n in (1, 2)]
        (tmp_path / f"train/{sequence}/gt").mkdir()
        lines = [f"{frame},{track},{10 * track + 1},6,8,16,1,1,1" for track in range(1, 6) for frame in (1, 2)]
        lines += ["1,7,1,1,8,16,0,8,1", "1,8,1,1,8,16,1,1,0.1", "1,9,1,1,8,16,0,3,1", "2,1,200,1,8,16,1,1,1"]
        (file := tmp_path / f"train/{sequence}/gt/gt.txt").write_text("\n".join(lines))
    data = {"format": "mot", "root": str(tmp_path), "every": 1}
    assert sorted(Mot(**data).read().train["label"].to_pylist()) == [
        "-1",
        *sorted([f"MOT17-02/{n}" for n in range(1, 6)] * 2),
    ]
    split = (
        job_of(recipe({"a": task("embedding", data=data, size=[16, 8], batch=4, per_identity=2)}, encoder="deepsort"))
        .data["a"]
        .train
    )
    left = int(split.table["image"][0].as_py().partition("[")[2].partition(",")[0])
    assert np.array_equal(split.read(np.array([0]))["image"][0], frames[0][5:21, left : left + 8])
    file.write_text("1,1,1,1,8,16\n3,1,1,1,8,16")
    with pytest.raises(InputError, match=r"gt\.txt, line 2: img1/ has no frame 3"):
        Mot(**data).read()


def test_single_shot_scores_allocate_no_more_than_their_entries_need():
    """Fresh memory for each chunk of pairs fragments the heap, which then grows with their square."""
    labels = torch.arange(16_000) // 2
    features = torch.nn.functional.normalize(torch.randn(8000, 8, generator=torch.Generator().manual_seed(0)))[labels]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        scores = ranking.single_shot_scores(ranking.Entries(features, labels, torch.arange(16_000)), 1)
    assert scores["cmc1"] == 1
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 32 << 20
