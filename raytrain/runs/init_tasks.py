"""The tasks that `init` finds in one folder: one for each kind of label, with every file accounted for."""

import dataclasses
import re
import statistics
from collections.abc import Collection
from typing import Any

from raytrain import registry
from raytrain.data.reader import refuse_unreadable
from raytrain.data.samples import Dataset, sample_count
from raytrain.errors import InputError, some
from raytrain.formats import accounting
from raytrain.formats.base import FolderFormat
from raytrain.formats.class_folders import why_masks, why_splits
from raytrain.formats.finding.splits import named_split
from raytrain.formats.frames import sample_frames
from raytrain.formats.inventory import Inventory
from raytrain.formats.labels.remarks import AS_BACKGROUND
from raytrain.formats.readings import Reading, sample_files, with_files_read, without_excluded
from raytrain.formats.recognising import Layout, class_folders, recognised, unwrapped, usual_type
from raytrain.recipe.loading import validated
from raytrain.runs.init_inputs import FoundTask
from raytrain.runs.init_keys import GivenKeys
from raytrain.runs.init_tables import ATTRIBUTES, TABLE_FORMATS, column_keys, table_layout
from raytrain.storage import StoragePath

# The format for a type that the user asks for, in place of one that was recognised.
_FORMAT_FOR_TYPE = {
    ("table", "classification"): "image_list",
    ("table", "embedding"): "image_list",
    ("photos", "classification"): "image_names",
    ("photos", "embedding"): "image_names",
    ("image_folder", "video"): "video_folder",
    ("image_list", "video"): "video_list",
}


class FolderSearch:
    def __init__(self, folder: StoragePath, beside: StoragePath, given: GivenKeys, taken: Collection[str]) -> None:
        """The recipe will lie in the folder `beside`, and has the tasks `taken`."""
        self.folder, self.beside, self.given, self.taken = folder, beside, given, taken
        self.name = self._free(re.sub(r"[^A-Za-z0-9_-]+", "_", folder.name).strip("_")[:48] or "task")
        self._remarks: dict[Layout, str] = {}

    def tasks(self) -> tuple[dict[str, FoundTask], list[str]]:
        """By name, and what else the user should hear."""
        if not self.folder.is_folder():
            raise InputError(f"{self.folder} is not a folder")
        files, layouts = self._layouts(Inventory(self.folder))
        kinds = list(dict.fromkeys(layout.kind for layout in layouts))
        names = {kind: self._free(f"{self.name}_{kind}") if kind != kinds[0] else self.name for kind in kinds}
        wanted = {kind: name for kind, name in names.items() if not self.given.leaves_out(name)}
        tasks, by_layout, failures = {}, dict[Layout, Reading](), dict[str, str]()
        for layout in (layout for layout in layouts if layout.kind in wanted):
            if (name := wanted[layout.kind]) not in tasks:
                try:
                    tasks[name], by_layout[layout] = self._task(name, layout, files)
                except (InputError, OSError) as error:
                    failures.setdefault(name, f"{files.root} looks like the format {layout.format}, but: {error}")
        if failures and not tasks:
            raise InputError(f"{next(iter(failures.values()))}\nIf it is in another format, name that as data.format")
        ways_out = [
            failure if name in tasks else f"{failure}\nTo go on without that task, add tasks.{name}=null"
            for name, failure in failures.items()
        ]
        if rivals := [layout for layout in layouts if layout not in by_layout and wanted.get(layout.kind) in tasks]:
            ways_out.append(f"It also looks like the format {rivals[0].format}. Choose one as data.format")
        is_chosen = len(wanted) < len(names) or self._is_told()
        try:
            notes = accounting.account_for_guess(files, list(by_layout.values()), is_chosen) if tasks else []
        except InputError as error:
            raise InputError("\n".join([str(error), *ways_out])) from None
        # A failed table may be a split's list, or another format's file. If it holds labels, it was refused above.
        lost = [layout.kind for layout in layouts if layout.format not in (*TABLE_FORMATS, "table")]
        notes += [
            f"No task {name}: {failures[name]}" for kind, name in wanted.items() if kind in lost and name not in tasks
        ]
        return tasks, notes

    def _is_told(self) -> bool:
        return bool(self.given.type_of(self.name) or self.given.data_key(self.name, "format"))

    def _free(self, name: str) -> str:
        return f"{name}_{len(self.taken) + 1}" if name in (*self.taken, "joint") else name

    def _layouts(self, files: Inventory) -> tuple[Inventory, list[Layout]]:
        kind, format = self.given.type_of(self.name), self.given.data_key(self.name, "format")
        if format:
            try:
                registry.format_class(str(format))
            except ValueError as error:
                raise InputError(f"data.format: {error}") from None
            if not (kind := kind or usual_type(format)):
                raise InputError(f"say with --type what to learn from the format {format}")
            return unwrapped(files)[-1], [Layout(format, kind)]
        files, found = recognised(files, self._without_excluded)
        masks = self.given.data_key(self.name, "masks")
        if (
            masks
            and found[0].format in ("image_folder", "photos")
            and named_split(files.root, files.pictures, str(masks))
        ):
            found = [Layout("mask_folder", "segmentation")]
        layouts = list(dict.fromkeys(self._by_content(layout, files) for layout in found))
        # Beside a table of other things, folders may still be classes, unless they are numbered parts.
        if layouts == [ATTRIBUTES] and len({re.sub(r"\d+", "", name) for name in class_folders(files)}) > 1:
            layouts.append(Layout("image_folder", "classification"))
        if kind and kind not in (layout.type for layout in layouts):
            other = {"attributes": "table", "local_features": "photos"}.get(kind, layouts[0].format)
            return files, [Layout(_FORMAT_FOR_TYPE.get((other, kind), other), kind)]
        return files, [layout for layout in layouts if kind in (None, layout.type)]

    def _without_excluded(self, files: Inventory) -> Inventory:
        keys = {"format": "", "root": files.root.uri, "exclude": self.given.data_key(self.name, "exclude") or []}
        return Inventory(files.root, validated(FolderFormat, keys, "data").without_excluded(files.root, files.paths))

    def _by_content(self, layout: Layout, files: Inventory) -> Layout:
        if layout.format not in TABLE_FORMATS:
            return layout
        names = ("train", "val", "exclude", "image_column", "label_column")
        keys = {name: value for name in names if (value := self.given.data_key(self.name, name)) is not None}
        layout, remark = table_layout(layout, {"format": "image_list", "root": files.root.uri} | keys)
        self._remarks[layout] = remark
        return layout

    def _task(self, name: str, layout: Layout, files: Inventory, **data_keys: Any) -> tuple[FoundTask, Reading]:
        given, kind = self.given.data_keys(name, layout.format), self.given.type_of(name) or layout.type
        use = {"use": layout.use} if layout.use else {}
        data, reading = _read({"format": layout.format, "root": files.root.uri} | use | data_keys | given, kind)
        dataset = reading.dataset
        self._refuse_doubts(reading)
        frames, faults = ([], []) if "keypoint" in dataset.train.column_names else sample_frames(dataset)
        if not (reading.spec.skip_unreadable and frames):
            refuse_unreadable([*faults, *_missing(files, dataset)])
        frame = (
            [] if kind == "local_features" else [statistics.median_low(sides) for sides in zip(*frames, strict=True)]
        )
        keys: dict[str, Any] = {"type": kind, "data": data | {"root": self._written(files.root)}}
        remarks = [_counts(reading), self._remarks.get(layout, "")]
        if kind == "attributes":
            columns, remark = column_keys(reading.spec, dataset, self.given.task_key(name, "columns"))
            keys, remarks = keys | columns, [*remarks, remark]
        elif kind == "classification":
            remarks += ["The class is taken from each file's name."] if layout.format == "image_names" else []
            remarks.append(_classes(reading))
        elif layout.format == "photos":
            remarks.append("No labels were found, so it learns to match points between views of each photo.")
            remarks.append("For classes in the files' names, use the type classification with data.label_pattern.")
        task = FoundTask(keys, dataset, frame, " ".join(filter(None, remarks)))
        if any(note.startswith(AS_BACKGROUND) for note in dataset.notes):
            task = dataclasses.replace(
                task, when_shared=lambda: self._task(name, layout, files, skip_unlabelled=True)[0]
            )
        return task, reading

    def _refuse_doubts(self, reading: Reading) -> None:
        """A recipe that names its format has settled some of these."""
        spec, dataset = reading.spec, reading.dataset
        if dataset.unfit_keys:
            raise InputError(some(dataset.unfit_keys, separator="\n"))
        if spec.exact_labels or self._is_told():
            return
        if spec.format in ("image_folder", "video_folder") and (doubt := why_splits(dataset.root, dataset.train)):
            raise InputError(doubt)
        is_flat = spec.format in ("photos", "image_names")
        if is_flat and (doubt := why_masks(dataset.root, sorted(sample_files(dataset)))):
            raise InputError(doubt)

    def _written(self, root: StoragePath) -> str:
        is_near = root.is_local and self.beside.is_local and not self.beside.relative(root.path).startswith("../..")
        return self.beside.relative(root.path) if is_near else str(root)


def _read(keys: dict[str, Any], task_type: str) -> tuple[dict[str, Any], Reading]:
    """With the keys that it took. Images without their label file can only be left out, so that needs no asking."""

    def attempt(data: dict[str, Any]) -> tuple[dict[str, Any], Reading]:
        spec = validated(registry.format_class(data["format"]), data, "data").for_task(task_type)
        return data, Reading(spec, without_excluded(spec, with_files_read(spec.survey)))

    try:
        return attempt(keys)
    except InputError as error:
        if "skip_unlabelled" in keys or "skip_unlabelled" not in str(error):
            raise
    return attempt(keys | {"skip_unlabelled": True})


def _missing(files: Inventory, dataset: Dataset) -> list[str]:
    if "frames" in dataset.train.column_names:  # videos have been opened, and may be folders
        return []
    unlisted = sample_files(dataset) - set(files.paths)
    inside = sorted(path for path in unlisted if path.startswith(f"{files.root.path}/"))
    sizes = zip(inside, files.root.sizes(inside), strict=True)
    return [f"{files.root.at(path)}: no such file" for path, size in sizes if size is None]


def _classes(reading: Reading) -> str:
    if "label" not in reading.dataset.train.column_names:
        raise InputError(f"the format {reading.spec.format} has no class for each image. Choose another --type")
    classes = reading.dataset.train["label"].unique().sort().to_pylist()
    if len(classes) < 2:
        raise InputError(f"classification needs at least 2 classes, but the data has only {some(classes)}")
    remark = "If they are individuals to recognise again, use the type embedding."
    return f"The {len(classes):,} classes are {some(classes)}. {remark}"


def _counts(reading: Reading) -> str:
    dataset = reading.dataset
    held_out = f"of which about {reading.spec.val_fraction:.0%} are held out"
    text = f"{sample_count(dataset.train):,} samples, "
    text += f"and {sample_count(dataset.val):,} to validate." if dataset.val else f"{held_out}."
    if dataset.unlabelled:
        names = [dataset.root.relative(path) if path.startswith("/") else path for path in dataset.unlabelled]
        text += f" Images without a label, left out: {len(names):,} ({some(names, 2)})."
    return text
