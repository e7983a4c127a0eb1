"""Formats with a file of objects for each image, which some images may lack."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from raytrain.errors import InputError, some
from raytrain.formats.base import IF_VALIDATION
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.pairs import refuse_left_over, split_images
from raytrain.formats.labels.boxes import BoxFormat
from raytrain.formats.labels.remarks import AS_BACKGROUND, Remarks


class LabelFiles(BoxFormat):
    missing_is_background: ClassVar[bool] = False
    """Whether the format's own tools read an image without a label file so. A shared input never does."""

    unlabelled_is_empty: bool = False
    """Take an image without a label file to show no objects, so that all of it is trained as background."""

    def labelled_splits(
        self,
        finder: ImageFinder,
        files: Sequence[str],
        lists: Sequence[str],
        remarks: Remarks,
        stated_image: Callable[[str], str],
    ) -> tuple[dict[str, str], list[list[str]]]:
        """Each image's label file, and the images to train and to validate on.

        A file's own name comes before `stated_image`, since files that were renamed still state the old one.
        """
        file_of, orphans = finder.paired(files, stated_image)
        splits = [self.labelled(side, file_of, remarks) for side in split_images(self, finder, file_of, lists)]
        refuse_left_over(self, finder, splits, file_of, orphans)
        return file_of, splits

    def labelled(self, images: Sequence[str], label_files: Mapping[str, str], remarks: Remarks) -> list[str]:
        """The images of a split that are samples. Those that are not in `label_files` then show no objects."""
        if not (missing := [image for image in images if image not in label_files]):
            return list(images)
        if len(missing) == len(images):
            raise InputError(f"there is no label file for any image of a split: {some(missing, 3)}. {IF_VALIDATION}")
        if self.unlabelled_is_empty or (self.missing_is_background and self.skip_unlabelled is None):
            remarks.add(AS_BACKGROUND, missing[0], len(missing))
            return list(images)
        if not self.skip_unlabelled:
            raise InputError(
                f"there is no label file for {some(missing, 3)}. "
                "If those images are not labelled, set skip_unlabelled: true under data. If they are known to show no "
                "objects, add empty files, or set unlabelled_is_empty: true"
            )
        remarks.unlabelled += missing
        return [image for image in images if image in label_files]
