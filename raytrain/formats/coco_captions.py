"""COCO's captions: `annotations/captions_train2017.json` and `captions_val2017.json`."""

from typing import Any

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, child, files_in, stem
from raytrain.formats.coco import image_paths, read_json
from raytrain.formats.videos import Clip, clip_table
from raytrain.storage import StoragePath


def captions_by_id(file: StoragePath, annotations: Any) -> dict[str, list[str]]:
    captions: dict[str, list[str]] = {}
    for number, each in enumerate(annotations, 1):
        if not (isinstance(each, dict) and "image_id" in each and isinstance(each.get("caption"), str)):
            raise InputError(f"{file}, annotation {number}: expected an image_id and a caption")
        captions.setdefault(str(each["image_id"]), []).append(each["caption"])
    return captions


class CocoCaptions(FolderFormat):
    images: str | None = None
    """The folder within `root` that `file_name` counts from. By default it is looked for."""

    def read(self) -> Dataset:
        root = self.folder()
        files = files_in(child(root, "annotations") or root, (".json",))
        train, val = self.splits_by_word(
            root, [path for path in files if "caption" in root.relative(path).lower()] or files
        )
        if not train:
            raise self.wrong_layout("annotations/captions_train*.json")
        if len(train) > 1 or len(val) > 1:
            raise InputError(f"{root} has {some([*train, *val])}; name one of each under the keys train and val")
        return Dataset(root, self._table(root, root.at(train[0])), self._table(root, root.at(val[0])) if val else None)

    def _table(self, root: StoragePath, file: StoragePath) -> pa.Table:
        content = read_json(file)
        try:
            captions, names = (
                captions_by_id(file, content["annotations"]),
                {str(each["id"]): each["file_name"] for each in content["images"]},
            )
        except (KeyError, TypeError) as error:
            raise InputError(f"{file} is not COCO's images and annotations: {error!r}") from None
        if not captions or captions.keys() - names.keys():
            raise InputError(
                f"{file}: no image has the id {some(sorted(captions.keys() - names.keys())) or 'of any caption'}"
            )
        paths = map(root.relative, image_paths(root, file, [names[each] for each in captions], self.images))
        return clip_table(
            [
                Clip(path, stem(path), None, own, 1, 0, [path])
                for path, own in zip(paths, captions.values(), strict=True)
            ]
        )
