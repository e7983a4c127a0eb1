"""The KITTI road benchmark's `data_road` folder, with or without KittiSeg's lists."""

import posixpath

import pyarrow as pa

from raytrain.data.decoders import Colour, MaskCoding
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, child, files_in, path_column, text_column
from raytrain.formats.labels.mask_values import counts_in
from raytrain.formats.list_file import read_list
from raytrain.storage import StoragePath


class KittiRoad(FolderFormat):
    """A list has `image mask` lines. Each image's label is its street's kind: `um`, `umm` or `uu`."""

    road: Colour = (255, 0, 255)
    """The road's colour in the masks."""
    background: Colour = (255, 0, 0)
    """The colour of what is not road. Any other colour is ignored."""

    def read(self) -> Dataset:
        root = child(self.folder(), "data_road") or self.folder()
        train, val = self.splits(root, (".txt",), (("train3", "train"), ("val3", "val")))
        if train is None and val is not None:
            raise InputError(f"{val} has no training list beside it; name one under the key train")
        coding = MaskCoding(("background", "road"), {self.background: 0, self.road: 1}, ignore_others=True)
        samples = _listed(root, train) if train else self._every_image(root)
        val_samples = val and _listed(root, val)
        return Dataset(root, samples, val_samples, coding, unfit_keys=self._unseen_colours(root, samples))

    def _unseen_colours(self, root: StoragePath, samples: pa.Table) -> list[str]:
        """Other colours are ignored, so a wrong one would leave a single class to score."""
        seen: set[int | Colour] = set()
        for mask in samples["mask"].to_pylist():
            seen |= counts_in(root / mask, by_colour=True).keys()
            if seen >= {self.road, self.background}:
                break
        return [
            f"{key}: no mask in {root} has the colour {list(colour)}; give one of {some(sorted(map(list, seen)))}"  # type: ignore[arg-type]
            for key, colour in (("road", self.road), ("background", self.background))
            if seen and colour not in seen
        ]

    def _every_image(self, root: StoragePath) -> pa.Table:
        images = files_in(root / "training/image_2")
        if not images:
            raise self.wrong_layout("training/image_2/ and training/gt_image_2/")
        names = [posixpath.splitext(posixpath.basename(path))[0].replace("_", "_road_", 1) for path in images]
        masks = [(root / f"training/gt_image_2/{name}.png").path for name in names]
        return _table(path_column(root, images), path_column(root, masks))


def _listed(root: StoragePath, file: StoragePath) -> pa.Table:
    table = read_list(root, file, "mask")
    masks = [(file.parent / mask.replace("\\", "/")).path for mask in table["mask"].to_pylist()]
    return _table(table["image"], path_column(root, masks))


def _table(images: pa.Array, masks: pa.Array) -> pa.Table:
    streets = [posixpath.basename(path).partition("_")[0].lower() for path in images.to_pylist()]
    return pa.table({"image": images, "mask": masks, "label": text_column(streets)})
