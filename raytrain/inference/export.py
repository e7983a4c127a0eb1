"""`export`."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from raytrain.errors import InputError, suggest
from raytrain.formats.names import refusing_undecodable_names
from raytrain.inference.locating import open_trained
from raytrain.models.passes import describe_encoder_passes
from raytrain.recipe.loading import Overrides
from raytrain.serving import exporting
from raytrain.serving.export_files import refuse_foreign_file
from raytrain.serving.outputs import real_path, refusing_unwritable
from raytrain.serving.overrides import refuse_ignored
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display


@dataclass(frozen=True)
class Exported:
    file: str
    inputs: dict[str, list[int | str]]
    """Shapes of uint8 images, by name."""
    outputs: dict[str, list[int | str]]
    difference: float
    """The largest that was found between the file's outputs and the model's."""


@refusing_undecodable_names()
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
    file = StoragePath.parse(out)
    display = Display(quiet)
    kind = (format or file.name.rpartition(".")[2]).lower()
    if kind not in exporting.FORMATS:
        raise InputError(f"--format: '{kind}' is none; {suggest(kind, exporting.FORMATS)}")
    with refusing_unwritable(file):
        if file.is_folder() or (file.parent / "checkpoint.json").is_file():
            raise InputError(f"--out {file} is a folder, or lies in a checkpoint; name a file elsewhere")
        if real_path(file) == real_path(StoragePath.parse(run)):
            raise InputError(f"--out {file} is the model that is being exported; name another file")
        refuse_foreign_file(file, kind)
    trained = open_trained(run, overrides, tasks, trust_code)
    refuse_ignored(overrides, trained.recipe, tasks, "safetensors" if kind == "safetensors" else "graph")
    with refusing_unwritable(file):
        metadata, difference = exporting.export(trained, kind, file, bgr)
    exported = Exported(str(file), json.loads(metadata["inputs"]), json.loads(metadata["outputs"]), difference)
    display.say(f"Wrote step {metadata['step']} to {file}. Its outputs match the model's within {difference:.1e}.")
    if passes := describe_encoder_passes(trained.tasks, trained.weights):
        display.say(passes)
    rows = [[f"input, uint8 {'BGR' if bgr else 'RGB'}", name, shape] for name, shape in exported.inputs.items()]
    rows += [["output", name, shape] for name, shape in exported.outputs.items()]
    display.table(["", "name", "shape"], [[*row, " x ".join(map(str, shape))] for *row, shape in rows])
    return exported
