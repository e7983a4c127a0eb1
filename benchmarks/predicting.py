"""`predict` on 10,000 crops against a DataLoader loop, and ranking at Market-1501's size against a numpy loop."""

import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, isolated, verdict

IMAGES, QUERIES, GALLERY, WIDTH = 10_000, 3368, 15_913, 512


def plain_predict(listed: Path, tuned: bool) -> float:
    import timm
    import torch
    from PIL import Image
    from torchvision import transforms

    from benchmarks import plain_reid
    from benchmarks.harness import has_bfloat16

    class Images(list):
        def __getitem__(self, index: int) -> torch.Tensor:
            return prepare(Image.open(super().__getitem__(index)).convert("RGB"))

    torch.multiprocessing.set_start_method("fork", force=True)
    started, layout = time.perf_counter(), torch.channels_last if tuned else torch.contiguous_format
    prepare = transforms.Compose([transforms.Resize(plain_reid.SIZE), *plain_reid.AUGMENT.transforms[-2:]])
    network = plain_reid.Network(timm.create_model("resnet18", num_classes=0), 512, 1).eval().to(memory_format=layout)
    loader = torch.utils.data.DataLoader(Images(listed.read_text().splitlines()), batch_size=64, num_workers=2)
    with torch.inference_mode(), torch.autocast("cpu", enabled=tuned and has_bfloat16()):
        features = torch.cat([network(images.to(memory_format=layout)) for images in loader])
    np.save(listed.with_suffix(".npy"), features.numpy())
    return len(features) / (time.perf_counter() - started)


def our_predict(listed: Path, precision: str, workers: int | None) -> float:
    import timm  # noqa: F401  Imports are left out on both sides.

    from raytrain import predict

    started, run = time.perf_counter(), listed.parent / "run"
    options = {"out": listed.parent / "out", "overwrite": True, "workers": workers, "quiet": True}
    return predict(run, listed, {"precision": precision}, **options).rows / (time.perf_counter() - started)


def people():
    """Features with Market-1501's counts: 750 identities, 6 cameras, and a sixth of the gallery distractors."""
    chance = np.random.default_rng(0)
    centres, found = chance.standard_normal((751, WIDTH), np.float32), []
    centres[0] = 0
    for count, distractors in ((QUERIES, 0), (GALLERY, 2798)):
        labels = np.append(np.zeros(distractors, int), chance.integers(1, 751, count - distractors))
        features = centres[labels] + 2.5 * chance.standard_normal((count, WIDTH), np.float32)
        found.append((features / np.linalg.norm(features, axis=1, keepdims=True), labels, chance.integers(0, 6, count)))
    return found


def plain_ranking(tight: bool = True) -> tuple[float, float, float]:
    """One sort of the distances, then numpy per query. The widely copied form divides by the ranks in Python."""
    (features, labels, cameras), (known, known_labels, known_cameras) = people()
    started = time.perf_counter()
    firsts, precisions = [], []
    for order, label, camera in zip(np.argsort(1 - features @ known.T, axis=1), labels, cameras, strict=True):
        same = known_labels[order] == label
        matches = same[~(same & (known_cameras[order] == camera))]
        if matches.any():
            hits = matches.cumsum()
            firsts.append(matches[0])
            shares = hits / np.arange(1, len(hits) + 1) if tight else [each / at for at, each in enumerate(hits, 1)]
            precisions.append((shares * matches).sum() / hits[-1])
    return time.perf_counter() - started, np.mean(firsts), np.mean(precisions)


def our_ranking() -> tuple[float, float, float, float]:
    import torch

    from raytrain.tasks.embedding.ranking import Entries, ranking_scores

    queries, gallery = (Entries(*map(torch.from_numpy, each)) for each in people())
    started = time.perf_counter()
    scores = ranking_scores(queries, gallery)
    seconds = time.perf_counter() - started
    return seconds, scores["rank1"], scores["map"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def milliseconds(measure) -> float:
    return 1000 * measure()[0]


def ranking() -> None:
    theirs, ours = isolated(plain_ranking), isolated(our_ranking)
    assert np.allclose(theirs[1:], ours[1:3], atol=1e-5), (theirs, ours)
    contestants = {
        "the usual loop": partial(milliseconds, partial(plain_ranking, False)),
        "the loop with its inner part in numpy": partial(milliseconds, plain_ranking),
        "raytrain": partial(milliseconds, our_ranking),
    }
    usual, tight, fast = compare(contestants, "ms").values()
    verdict(f"Ranking, with the same mAP of {ours[2]:.4f}, in {ours[3]:.2f} GB with torch", usual / fast, 10)
    verdict("Against the tighter loop", tight / fast)


def main(root: Path) -> None:
    import raytrain

    ranking()
    with tempfile.TemporaryDirectory() as folder:
        listed = Path(folder, "images.txt")
        listed.write_text("\n".join(map(str, sorted(root.glob("*/*.jpg"))[:IMAGES])))
        Path(folder, "bounding_box_train").symlink_to(root / "bounding_box_train")
        keys = {"tasks.people.data.root": folder, "steps": 1, "encoder.pretrained": False, "tracking.mlflow": False}
        raytrain.train("reid", keys, workers=0, out=f"{folder}/run", quiet=True)
        contestants = {
            "a DataLoader loop, float32": partial(plain_predict, listed, False),
            "predict, float32": partial(our_predict, listed, "float32", None),
            "a DataLoader loop with channels_last and autocast": partial(plain_predict, listed, True),
            "predict, defaults": partial(our_predict, listed, "auto", None),
            "predict through Ray Data, with Ray's start": partial(our_predict, listed, "auto", 2),
        }
        plain, float32, hand_tuned, defaults, _ = compare(contestants, "images/s", rounds=2).values()
    verdict("With our defaults", defaults / plain, 1.5)
    verdict("Both in float32", float32 / plain)
    verdict("Our defaults against the hand-tuned loop", defaults / hand_tuned)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if sys.argv[1:] else ranking()
