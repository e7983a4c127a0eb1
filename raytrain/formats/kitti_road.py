"""The KITTI road benchmark's `data_road` folder, with or without KittiSeg's lists."""

import posixpath

import pyarrow as pa

from raytrain.data.decoders import MaskCoding
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import FolderFormat, child, files_in, path_column
from raytrain.formats.list_file import read_list
from raytrain.storage import Place

CODING = MaskCoding(("background", "road"), {(255, 0, 0): 0, (255, 0, 255): 1}, ignore_others=True)


class KittiRoad(FolderFormat):
    train: str | None = None
    """A list of `image mask` lines within `root`. By default `train3.txt` or `train.txt`, or else every image."""
    val: str | None = None
    """By default `val3.txt` or `val.txt`, if there is one."""

    def read(self) -> Dataset:
        root = child(self.folder(), "data_road") or self.folder()
        train = root / self.train if self.train else child(root, "train3.txt", "train.txt")
        val = root / self.val if self.val else child(root, "val3.txt", "val.txt")
        if train is None and val is not None:
            raise InputError(f"{val} has no training list beside it; name one under the key train")
        return Dataset(
            root, _listed(root, train) if train else self._every_image(root), val and _listed(root, val), CODING
        )

    def _every_image(self, root: Place) -> pa.Table:
        images = files_in(root / "training/image_2")
        if not images:
            raise self.wrong_layout("training/image_2/ and training/gt_image_2/")
        names = [posixpath.splitext(posixpath.basename(path))[0].replace("_", "_road_", 1) for path in images]
        masks = [(root / f"training/gt_image_2/{name}.png").path for name in names]
        return pa.table({"image": path_column(root, images), "mask": path_column(root, masks)})


def _listed(root: Place, file: Place) -> pa.Table:
    table = read_list(root, file, "mask")
    masks = [(file.parent / mask.replace("\\", "/")).path for mask in table["mask"].to_pylist()]
    return pa.table({"image": table["image"], "mask": path_column(root, masks)})
