import posixpath

from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, files_in, stem
from raytrain.formats.coco import read_json
from raytrain.formats.coco_captions import captions_by_id
from raytrain.formats.flickr import is_caption_list, read_captions
from raytrain.scorers.base import Say, Scorer
from raytrain.storage import StoragePath
from raytrain.tasks.captioning.scores import caption_scores
from raytrain.tasks.captioning.text import words_of


class Captions(Scorer):
    """Each side is COCO's JSON, a JSON of id to captions, Flickr's lines, or a caption per line.

    Several references per line number are a folder of `ref*.txt`. As in COCO, the predicted images are scored.
    """

    tokenize: bool | None = None
    """Lower the case and drop punctuation. By default only if a reference has a capital, and so is raw text."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        files = (
            [
                truth.at(path)
                for path in files_in(truth, (".txt",))
                if posixpath.basename(path).lower().startswith("ref")
            ]
            if truth.is_folder()
            else [truth]
        )
        parts = [_read(file) for file in files]
        found = _read(predictions / "results.json" if predictions.is_folder() else predictions)
        if not (parts and found) or any(part.keys() != parts[0].keys() for part in parts):
            raise InputError(
                f"{truth} or {predictions} holds no captions, or the references differ in their number of lines"
            )
        known = {name: [each for part in parts for each in part[name]] for name in parts[0]}
        if lacking := [name for name in found if not known.get(name)]:
            raise InputError(f"{truth} has no references for {some(lacking)}; it has {some(list(known), 3)}")
        if several := [name for name, own in found.items() if len(own) != 1]:
            raise InputError(f"{predictions} should have one caption each, but has not for {some(several)}")
        if len(found) < len(known):
            say(f"{len(found):,} of the {len(known):,} images have a prediction, and are scored.")
        is_raw = any(each != each.lower() for name in found for each in known[name])
        split = words_of if (is_raw if self.tokenize is None else self.tokenize) else str.split
        references = [[split(each) for each in known[name]] for name in found]
        return caption_scores(references, [split(own[0]) for own in found.values()]) | {"images": len(found)}


def _read(file: StoragePath) -> dict[str, list[str]]:
    if not file.name.lower().endswith(".json"):
        lines = file.read_text().rstrip().splitlines()
        captions = (
            read_captions(file)
            if is_caption_list(lines[:2])
            else {f"line {at}": [each] for at, each in enumerate(lines, 1)}
        )
    elif isinstance(content := read_json(file), dict) and "annotations" not in content:
        captions = {name: [own] if isinstance(own, str) else own for name, own in content.items()}
        if not all(isinstance(own, list) and all(isinstance(each, str) for each in own) for own in captions.values()):
            raise InputError(f"{file}: expected each id with a caption or a list of captions")
    elif isinstance(annotations := content["annotations"] if isinstance(content, dict) else content, list):
        captions = captions_by_id(file, annotations)
    else:
        raise InputError(f"{file}: expected a list of objects with image_id and caption")
    return {stem(name) if name.lower().endswith(IMAGE_SUFFIXES) else name: own for name, own in captions.items()}
