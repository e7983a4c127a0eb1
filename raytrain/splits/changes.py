"""Notices when the data under a run has changed, since a resume would then not continue what it began."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.data import samples
from raytrain.data.copies import MAX_FILES_COMPARED
from raytrain.data.split import Split
from raytrain.host import on_all_cores
from raytrain.plan.seeds import key_of
from raytrain.tasks.base import Task


def label_digests(task: Task, splits: Sequence[Split]) -> dict[str, int]:
    """Of the files that hold labels, such as masks. In object storage only their sizes are cheap enough."""
    root, columns = splits[0].reader.root, [column for column in task.geometry if column in splits[0].stamps]
    references = [
        path for split in splits for name in columns for path in split.table[name][:MAX_FILES_COMPARED].to_pylist()
    ]
    files = [file for reference in references if (file := samples.file_of(root, reference))]
    digests = {"sizes": key_of(root.sizes([file.path for file in files]))}
    if root.is_local:
        digests["contents"] = key_of(on_all_cores(lambda file: zlib.crc32(file.read()), dict.fromkeys(files)))
    return digests


def change_since(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    """Both are what a checkpoint holds of a task."""
    if stored["fingerprint"] != present["fingerprint"]:
        return "samples were added, removed or relabelled"
    if list(stored.get("classes", ())) != list(present.get("classes", ())):
        return "the classes were renamed or reordered"
    digests = stored.get("label_files", {})
    if any(digests[kind] != present["label_files"][kind] for kind in digests.keys() & present["label_files"].keys()):
        return "masks or other label files were edited"
    return None
