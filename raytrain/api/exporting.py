"""`export`."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from raytrain.errors import InputError, suggest
from raytrain.recipe.loading import Overrides
from raytrain.serving import exporting
from raytrain.storage import Location, Place
from raytrain.tracking.display import Display
from raytrain.tracking.locating import open_trained


@dataclass(frozen=True)
class Exported:
    file: str
    inputs: dict[str, list[int | str]]
    """Shapes of uint8 images, by name."""
    outputs: dict[str, list[int | str]]
    difference: float
    """The largest that was found between the file's outputs and the model's."""


def export(
    run: Location,
    overrides: Overrides = (),
    *,
    out: Location,
    format: str | None = None,
    tasks: Collection[str] = (),
    bgr: bool = False,
    trust_code: bool = False,
    quiet: bool = False,
) -> Exported:
    """Write a model as `onnx`, `pt2` or `safetensors`; by default the suffix of `out` decides."""
    file, display = Place.parse(out), Display(quiet)
    kind = (format or file.name.rpartition(".")[2]).lower()
    if kind not in exporting.FORMATS:
        raise InputError(f"--format: '{kind}' is none; {suggest(kind, exporting.FORMATS)}")
    if file.is_folder() or (file.parent / "checkpoint.json").is_file():
        raise InputError(f"--out {file} is a folder, or lies in a checkpoint; name a file elsewhere")
    try:
        metadata, difference = exporting.export(open_trained(run, overrides, tasks, trust_code), kind, file, bgr)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror or error}") from None
    found = Exported(str(file), json.loads(metadata["inputs"]), json.loads(metadata["outputs"]), difference)
    display.say(f"Wrote step {metadata['step']} to {file}. Its outputs match the model's within {difference:.1e}.")
    rows = [[f"input, uint8 {'BGR' if bgr else 'RGB'}", name, shape] for name, shape in found.inputs.items()]
    rows += [["output", name, shape] for name, shape in found.outputs.items()]
    display.table(["", "name", "shape"], [[*row, " x ".join(map(str, shape))] for *row, shape in rows])
    return found
