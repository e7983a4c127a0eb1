"""COCO's captions: `annotations/captions_train2017.json` and `captions_val2017.json`."""

from typing import Any

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import child, files_in, stem
from raytrain.formats.coco import CocoLayout
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.labels.documents import read_json
from raytrain.formats.videos import Clip, clip_table
from raytrain.storage import StoragePath


def captions_by_id(file: StoragePath, annotations: Any) -> dict[str, list[str]]:
    captions: dict[str, list[str]] = {}
    for number, annotation in enumerate(annotations, 1):
        if not (
            isinstance(annotation, dict) and "image_id" in annotation and isinstance(annotation.get("caption"), str)
        ):
            raise InputError(f"{file}, annotation {number}: expected an image_id and a caption")
        captions.setdefault(str(annotation["image_id"]), []).append(annotation["caption"])
    return captions


class CocoCaptions(CocoLayout):
    def read(self) -> Dataset:
        root = self.folder()
        files = self.without_excluded(root, files_in(child(root, "annotations") or root, (".json",)))
        caption_files = [path for path in files if "caption" in root.relative(path).lower()]
        train, val = self.splits_by_word(root, caption_files or files)
        if not train:
            raise self.wrong_layout("annotations/captions_train*.json")
        if len(train) > 1 or len(val) > 1:
            raise InputError(f"{root} has {some([*train, *val])}; name one of each under the keys train and val")
        finder = self.finder(root, self.all_files(root))
        return Dataset(root, *(self._table(root, root.at(path), finder) for path in (*train, *val)))

    def _table(self, root: StoragePath, file: StoragePath, finder: ImageFinder) -> pa.Table:
        content = read_json(file)
        try:
            captions = captions_by_id(file, content["annotations"])
            names = {str(image["id"]): image["file_name"] for image in content["images"]}
        except (KeyError, TypeError) as error:
            raise InputError(f"{file} is not COCO's images and annotations: {error!r}") from None
        unknown_ids = sorted(captions.keys() - names.keys())
        if not captions or unknown_ids:
            raise InputError(f"{file}: no image has the id {some(unknown_ids) or 'of any caption'}")
        paths = finder.all_named([str(names[image_id]) for image_id in captions], file, self.skip_unreadable)
        pairs = zip(map(root.relative, paths), captions.values(), strict=True)
        return clip_table([Clip(path, stem(path), None, texts, 1, 0, [path]) for path, texts in pairs])
