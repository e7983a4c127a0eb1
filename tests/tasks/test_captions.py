import itertools
import json

import numpy as np
import pytest
import torch
from helpers import job_of, recipe, save_image, task, train, weights

import raytrain
from raytrain import InputError, registry
from raytrain.formats.flickr import read_captions
from raytrain.recipe.loading import load_recipe
from raytrain.storage import StoragePath
from raytrain.tasks.captioning import scores, text
from raytrain.tasks.captioning.decoder import Decoder

NAMES = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")
COCO = [0.579400, 0.404391, 0.278536, 0.190829, 0.396253, 0.599791]


@pytest.mark.parametrize(
    ("truth", "found", "published"),
    [
        ("coco_caption/gts.json", "coco_caption/res.json", COCO),
        ("coco_caption/gts.json", "coco_caption/captions_val2014_fakecap_results.json", COCO),
        ("nlg_eval", "nlg_eval/hyp.txt", [0.550000, 0.428174, 0.284043, 0.201143, 0.522104, 1.242192]),
    ],
)
def test_scores_match_the_published_ones(real_data, truth, found, published):
    figures = raytrain.score("captions", real_data / "oracles" / truth, real_data / "oracles" / found)
    assert [figures[name] for name in NAMES] == pytest.approx(published, abs=1e-6)


def test_empty_captions_score_nothing():
    assert max(scores.caption_scores([[["a", "dog"]], [["a", "cat"]]], [[], []]).values()) < 1e-6


def test_words_and_the_vocabulary():
    assert text.words_of("A grey dog's “ball”, again !", {"grey": "gray"}) == ["a", "gray", "dogs", "ball", "again"]
    assert text.vocabulary_of([["a"]] * 6 + [["b"]] * 5, 5) == ["a", "UNK", "EOS", "BOS"]


def captioned(root, kind):
    captions = {f"{number:012d}.jpg": [f"A cat, number {number}.", "A dog"] for number in range(1, 5)}
    for name in captions:
        save_image(root / "train2017" / name)
    pairs = [(name, caption) for name, own in captions.items() for caption in own]
    if kind == "coco_captions":
        images = [{"id": int(name[:-4]), "file_name": name} for name in captions]
        annotations = [{"image_id": int(name[:-4]), "caption": caption} for name, caption in pairs]
        (root / "captions_train2017.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    elif kind == "flickr":
        (root / "captions.txt").write_text(
            "image,caption\r\n" + "".join(f'{name},"{caption}"\r\n' for name, caption in pairs)
        )
    else:
        (root / "train.txt").write_text("".join(f"train2017/{name} {caption}\n" for name, caption in pairs))
    return {"format": kind, "root": str(root)}, list(captions.values())


@pytest.mark.parametrize("kind", ["coco_captions", "flickr", "video_list"])
def test_each_format_gives_every_caption_once_per_pass(tmp_path, kind):
    keys, captions = captioned(tmp_path, kind)
    assert registry.format_class(kind).model_validate(keys).read().train["captions"].to_pylist() == captions
    data = job_of(recipe({"a": task("captioning", data=keys, rare=1, longest=3, batch=2)})).data["a"]
    words = data.task.input.sampler(data.train.table, 0).targets(np.arange(6))["words"].tolist()
    spelled = sorted(" ".join(data.task.classes[each] if each >= 0 else "_" for each in own) for own in words)
    assert spelled == ["a cat number EOS"] * 3 + ["a dog EOS _"] * 3


def test_a_further_column_is_not_taken_for_words(tmp_path):
    (tmp_path / "captions.txt").write_text('image,caption\na.jpg,"a dog, running",\nb.jpg,a cat,checked')
    with pytest.raises(InputError, match="line 3: more than a caption"):
        read_captions(StoragePath.parse(str(tmp_path / "captions.txt")))


def test_coco_results_are_predicted_and_scored(tmp_path):
    keys, _ = captioned(tmp_path, "coco_captions")
    (tmp_path / "glove.txt").write_text("dog\t1 2 3\nzebra 9 9 9\ncat -1 0 1\n")
    own = task("captioning", data=keys, batch=2, word_vectors=str(tmp_path / "glove.txt"))
    result = train(tmp_path / "run", recipe({"a": own}, steps=40, optimizer={"lr": 0.03}))
    vectors, vocabulary = weights(result)["heads.a.embedding.weight"], raytrain.load(result.folder).classes["a"]
    assert (vectors[vocabulary.index("dog")].tolist(), vectors.min(), vectors.max()) == ([1, 2, 3], -1, 3)
    raytrain.predict(result.folder, tmp_path / "train2017", out=tmp_path / "out", quiet=True)
    assert [each["image_id"] for each in json.loads((tmp_path / "out/a/results.json").read_text())] == [1, 2, 3, 4]
    assert raytrain.score("captions", tmp_path / "captions_train2017.json", tmp_path / "out/a")["bleu1"] > 0.6
    with pytest.raises(InputError, match=r"glove\.txt has no vectors for .*number"):
        job_of(recipe({"a": own | {"missing_vectors": "refuse"}}))


@pytest.mark.parametrize("conditioning", ["input_concat", "state_bias", "input_bias"])
@torch.no_grad()
def test_decoding_agrees_with_teacher_forcing(conditioning):
    torch.manual_seed(0)
    spec = load_recipe(recipe({"a": task("captioning", conditioning=conditioning, frames="lstm", layers=2)})).tasks["a"]
    decoder, frames, (unknown, end, start) = Decoder(spec, 4, 5, 8).eval(), torch.randn(6, 2, 4), (2, 3, 4)
    for parameter in decoder.parameters():
        torch.nn.init.normal_(parameter, std=0.8)

    def chances(seen, words):
        logits = decoder(seen, words)
        logits[..., [unknown, start]] = -torch.inf
        return logits.log_softmax(2)

    greedy = decoder.beam_search(frames, 3, 1)
    written = until_end(greedy, end)
    assert torch.equal(chances(frames, greedy).argmax(2)[written], greedy[written])
    every = torch.tensor(
        [[*words, *[end] * (3 - length)] for length in range(4) for words in itertools.product((0, 1), repeat=length)]
    )
    for seen, found in zip(frames, decoder.beam_search(frames, 3, 27), strict=True):
        totals = (
            chances(seen.expand(len(every), -1, -1), every).gather(2, every[..., None])[..., 0] * until_end(every, end)
        ).sum(1)
        assert found.tolist() == every[(totals / (1 + (every != end).sum(1))).argmax()].tolist()


def until_end(words, end):
    """The places up to and including the first EOS."""
    return ((words == end).cumsum(1) - (words == end).long()) == 0


def test_a_video_is_captioned_by_the_order_of_its_frames(tmp_path):
    data = {"format": "moving_shapes", "samples": 200, "val_samples": 40}
    own = task(
        "captioning",
        data=data,
        size=[32, 32],
        clip=2,
        stride=7,
        frames="lstm",
        hidden=32,
        batch=32,
        dropout=0,
        augment=False,
    )
    assert train(tmp_path, recipe({"a": own}, steps=200, optimizer={"lr": 0.015})).metrics["val/a/bleu1"] > 0.9


def test_the_real_flickr8k(real_data):
    dataset = registry.format_class("flickr")(format="flickr", root=str(real_data / "flickr8k")).read()
    assert (len(dataset.train), len(dataset.val), set(map(len, dataset.val["captions"].to_pylist()))) == (800, 100, {5})
