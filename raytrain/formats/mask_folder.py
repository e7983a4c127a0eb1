"""Images with a mask each: in another folder, or beside them with a mark such as `_mask`."""

from raytrain.data.samples import Dataset
from raytrain.formats import legacy
from raytrain.formats.base import IMAGE_SUFFIXES, having
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.pairs import sort_pictures
from raytrain.formats.labels.masks import MaskFormat


class MaskFolder(MaskFormat):
    images: str | None = None
    """The name of the folders of images, where it is no usual one or there are several."""
    masks: str | None = None
    """The same for the masks."""

    def read(self) -> Dataset:
        root = self.folder()
        files = self.all_files(root)
        if self.legacy_layout:
            sides, masks = legacy.images_and_masks(self, root)
            if not sides[0]:
                raise self.wrong_layout("images/ and masks/, or the same under train/ and val/")
            class_list = [path for path in files if root.relative(path).lower() == "classes.txt"]
            return self.masked(ImageFinder(root, sorted({*sides[0], *sides[1]})), masks, class_list, sides=sides)
        pictures = having(files, IMAGE_SUFFIXES)
        images, masks = sort_pictures(root, pictures)
        if self.masks:
            masks = self.named_files(root, pictures, self.masks, what="folder")
            images = sort_pictures(root, sorted(set(pictures) - set(masks))).images
        if self.images:
            images = sorted(set(self.named_files(root, pictures, self.images, what="folder")) - set(masks))
        if not (images and masks):
            raise self.wrong_layout("images/ and masks/, or masks such as a_mask.png beside a.jpg")
        return self.masked(ImageFinder(root, images, any_mark=True), masks, files, having(files, (".txt",)))
