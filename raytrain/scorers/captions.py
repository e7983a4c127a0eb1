from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, files_in, stem
from raytrain.formats.coco_captions import captions_by_id
from raytrain.formats.flickr import is_caption_list, read_captions
from raytrain.formats.labels.documents import read_json
from raytrain.scorers.base import Say, Scorer
from raytrain.storage import StoragePath
from raytrain.tasks.captioning.scores import caption_scores
from raytrain.tasks.captioning.text import words_of


class Captions(Scorer):
    """Each side is COCO's JSON, a JSON of id to captions, Flickr's lines, or a caption per line.

    For several references per line, give a folder of `ref*.txt`. As in COCO, only predicted images are scored.
    """

    tokenize: bool | None = None
    """Lower-case and strip punctuation. By default only if a reference has a capital, and so is raw text."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        files = [truth.at(path) for path in files_in(truth, (".txt",))] if truth.is_folder() else [truth]
        parts = [_read(file) for file in files if file is truth or file.name.lower().startswith("ref")]
        predicted = _read(predictions / "results.json" if predictions.is_folder() else predictions)
        if not (parts and predicted) or any(part.keys() != parts[0].keys() for part in parts):
            raise InputError(
                f"{truth} or {predictions} holds no captions, or the references differ in their number of lines"
            )
        references = {name: [caption for part in parts for caption in part[name]] for name in parts[0]}
        if lacking := [name for name in predicted if not references.get(name)]:
            raise InputError(f"{truth} has no references for {some(lacking)}; it has {some(list(references), 3)}")
        if several := [name for name, captions in predicted.items() if len(captions) != 1]:
            raise InputError(f"{predictions} should have one caption each, but has not for {some(several)}")
        if len(predicted) < len(references):
            say(f"{len(predicted):,} of the {len(references):,} images have a prediction, and are scored.")
        has_capitals = any(caption != caption.lower() for name in predicted for caption in references[name])
        is_raw = has_capitals if self.tokenize is None else self.tokenize
        tokenize = words_of if is_raw else str.split
        reference_tokens = [[tokenize(caption) for caption in references[name]] for name in predicted]
        predicted_tokens = [tokenize(caption) for (caption,) in predicted.values()]
        return caption_scores(reference_tokens, predicted_tokens) | {"images": len(predicted)}


def _read(file: StoragePath) -> dict[str, list[str]]:
    if not file.name.lower().endswith(".json"):
        lines = file.read_text().rstrip().splitlines()
        by_line = {f"line {number}": [line] for number, line in enumerate(lines, 1)}
        by_id = read_captions(file) if is_caption_list(lines[:2]) else by_line
    elif isinstance(content := read_json(file), dict) and "annotations" not in content:
        by_id = {name: value if isinstance(value, list) else [value] for name, value in content.items()}
        if not all(isinstance(caption, str) for captions in by_id.values() for caption in captions):
            raise InputError(f"{file}: expected each id with a caption or a list of captions")
    elif isinstance(annotations := content["annotations"] if isinstance(content, dict) else content, list):
        by_id = captions_by_id(file, annotations)
    else:
        raise InputError(f"{file}: expected a list of objects with image_id and caption")
    return {stem(name) if name.lower().endswith(IMAGE_SUFFIXES) else name: captions for name, captions in by_id.items()}
