"""Writes a model as ONNX, pt2 or safetensors, and checks the file against the model that training would run."""

import contextlib
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raytrain.devices import CPU
from raytrain.errors import InputError, TrainingError, refuse_without_onnx
from raytrain.models.multitask import MultiTaskModel
from raytrain.serving.network import ExportedModel, form_of
from raytrain.serving.outputs import refusing_unwritable
from raytrain.serving.trained import Trained
from raytrain.storage import StoragePath
from raytrain.tasks.base import Outputs

ONNX_OPSET = 18
MAX_DIFFERENCE = 1e-3
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 3)
Run = Callable[[Sequence[Tensor]], Outputs]


def export(trained: Trained, kind: str, out: StoragePath, bgr: bool) -> tuple[dict[str, str], float]:
    """Returns the file's metadata, and the largest difference of its outputs. A file that differs is not written."""
    network = ExportedModel(trained, bgr)
    metadata = describe(trained, network)
    with tempfile.TemporaryDirectory() as folder, _hushed():
        file = Path(folder, f"model.{kind}")
        with refusing_unwritable(StoragePath.parse(tempfile.gettempdir())):
            run = FORMATS[kind](trained, network, metadata, file)
        model, difference = trained.model().place(CPU), 0.0
        for images in map(network.examples, _CHECKED_BATCHES):
            found = run(images)
            for name, expected in _live_outputs(model, network, images).items():
                gaps = (found[name] - expected).abs() / expected.abs().clamp(min=1)
                difference = max(difference, gaps.nan_to_num(torch.inf).max().item())
        if difference > MAX_DIFFERENCE:
            raise TrainingError(
                f"the {kind} file's outputs differ from the model's by {difference:.2g}; it was not written"
            )
        out.write(file.read_bytes())
    return metadata, difference


def describe(trained: Trained, network: ExportedModel) -> dict[str, str]:
    """Each value is JSON."""
    with torch.no_grad():
        outputs = network(*network.examples(1))
    described = {
        "inputs": {name: ["batch", *shape] for name, shape in network.inputs.items()},
        "fit": {name: fit for name, (_, fit) in network.forms.items()},
        "channels": "BGR" if network.bgr else "RGB",
        "outputs": {name: ["batch", *output.shape[1:]] for name, output in outputs.items()},
        "classes": {name: list(task.classes) for name, task in trained.tasks.items()},
        "step": trained.step,
        "metrics": {name: value for name, value in trained.metrics.items() if name.split("/")[1] in trained.tasks},
    }
    return {key: json.dumps(value) for key, value in described.items()}


@torch.no_grad()
def _live_outputs(model: MultiTaskModel, network: ExportedModel, images: Sequence[Tensor]) -> Outputs:
    by_form, served = network.rgb_by_form(images), dict[str, Outputs]()
    for name, task in model.tasks.items():
        normalized = task.input.normalizer(model.backbone)(by_form[form_of(task.input)])
        served |= model.eval().use_norm_stats([name]).serve(normalized, [name])
    return network.named(served)


def _traced(network: ExportedModel) -> torch.export.ExportedProgram:
    batch = torch.export.Dim.DYNAMIC
    shapes = (tuple({0: batch} for _ in network.inputs),)
    return torch.export.export(network, network.examples(_TRACED_BATCH), dynamic_shapes=shapes)


def _onnx(trained: Trained, network: ExportedModel, metadata: dict[str, str], file: Path) -> Run:
    refuse_without_onnx("onnxruntime", "onnxscript")
    import onnxruntime

    outputs = list(json.loads(metadata["outputs"]))
    names = {"input_names": list(network.inputs), "output_names": outputs}
    program = torch.onnx.export(_traced(network), **names, opset_version=ONNX_OPSET, verbose=False)  # type: ignore[arg-type]
    assert program is not None
    graph = program.model.graph
    for index, input in enumerate(graph.inputs):
        program.rename_axes({input.shape[0]: f"batch{index or ''}"})  # type: ignore[index, dict-item]
    parts: list[Any] = [graph, *graph.all_nodes(), *graph.initializers.values()]
    for part in parts:
        part.metadata_props.clear()  # these hold stack traces, with this machine's paths
    program.model.metadata_props.update(metadata)
    program.save(file, external_data=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def run(images: Sequence[Tensor]) -> Outputs:
        found = session.run(outputs, {name: batch.numpy() for name, batch in zip(network.inputs, images, strict=True)})
        return dict(zip(outputs, map(torch.from_numpy, found), strict=True))

    return run


def _pt2(trained: Trained, network: ExportedModel, metadata: dict[str, str], file: Path) -> Run:
    program = _traced(network)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, content := io.BytesIO(), extra_files=metadata)  # on a full disk, torch would abort
    file.write_bytes(content.getvalue())
    module = torch.export.load(file).module()
    return lambda images: module(*images)


def _safetensors(trained: Trained, network: ExportedModel, metadata: dict[str, str], file: Path) -> Run:
    if network.bgr:
        raise InputError("--bgr is for onnx and pt2; raytrain.load, which reads safetensors, takes RGB")
    file.write_bytes(trained.as_safetensors(metadata))
    again = ExportedModel(Trained.of_file(StoragePath.parse(file)))
    return lambda images: again(*images)


FORMATS = {"onnx": _onnx, "pt2": _pt2, "safetensors": _safetensors}


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The exporters warn of their internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
