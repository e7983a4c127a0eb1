"""Tells an export of raytrain's from any other file, by the description that every export carries."""

import json
import os
import zipfile
from collections.abc import Collection

from raytrain.errors import InputError, refuse_without_onnx
from raytrain.storage import StoragePath

_DESCRIPTION = {"inputs", "channels", "outputs", "classes", "step", "metrics"}


def refuse_foreign_file(file: StoragePath, kind: str) -> None:
    """An empty file, such as `mktemp` makes, has nothing to lose."""
    if file.is_file():
        is_foreign = not _is_empty(file) and not set(_description_keys(file, kind)) >= _DESCRIPTION
    else:
        is_foreign = file.is_local and os.path.exists(file.path)  # a device or a pipe
    if is_foreign:
        raise InputError(f"{file} exists, and is no {kind} export of raytrain's; choose another --out, or move it")


def _is_empty(file: StoragePath) -> bool:
    with file.open() as opened:
        return not opened.size()


def _description_keys(file: StoragePath, kind: str) -> Collection[str]:
    if kind == "onnx":
        refuse_without_onnx("onnx")
    with file.open() as opened:
        try:
            if kind == "onnx":
                import onnx

                return [entry.key for entry in onnx.load_from_string(opened.read()).metadata_props]
            if kind == "pt2":  # only listed: loading it could run code
                return [name.partition("/extra/")[2] for name in zipfile.ZipFile(opened).namelist()]
            header_bytes = min(int.from_bytes(opened.read(8), "little"), opened.size())
            return list(json.loads(opened.read(header_bytes))["__metadata__"])
        except Exception:  # another kind of file fails in many ways
            return ()
