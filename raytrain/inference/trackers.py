"""`box_encoder` and `embed-detections`: an embedding model for multi-object trackers."""

import io
import json
import os

import numpy as np

from raytrain.errors import InputError, refuse_without_onnx
from raytrain.formats.names import refusing_undecodable_names
from raytrain.inference.predict import load
from raytrain.serving.outputs import OutputFolder
from raytrain.serving.tracker import BoxEncoder, sequence_features
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display


@refusing_undecodable_names()
def box_encoder(run: Location, *, task: str | None = None, trust_code: bool = False) -> BoxEncoder:
    """From whatever `load` takes, or from an ONNX export of one embedding task."""
    if os.fspath(run).lower().endswith(".onnx"):
        return _from_onnx(StoragePath.parse(run))
    predictor = load(run, tasks=[task] if task else (), trust_code=trust_code)
    blank = predictor.example()
    names = [name for name, outputs in blank.items() if "features" in outputs]
    if len(names) != 1:
        raise InputError(f"{run} has {len(names)} embedding tasks among {', '.join(blank)}; one is needed (--task)")
    if len(predictor.classes) > 1:
        return box_encoder(run, task=names[0], trust_code=trust_code)
    (canvas,) = predictor.canvases
    return BoxEncoder(lambda crops: predictor.outputs({canvas: crops})[names[0]]["features"], canvas.size)


def _from_onnx(file: StoragePath) -> BoxEncoder:
    refuse_without_onnx("onnxruntime")
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(file.read(), providers=onnxruntime.get_available_providers())
        is_bgr = json.loads(session.get_modelmeta().custom_metadata_map["channels"]) == "BGR"
    except Exception as error:  # ONNX Runtime's errors have no base class
        raise InputError(f"cannot read {file} as a model that raytrain exported: {error!r}") from None
    if [output.name for output in session.get_outputs()] != ["features"]:
        raise InputError(f"{file} should hold one embedding task and no other; export it with --task")

    def features(crops: np.ndarray) -> np.ndarray:
        return np.asarray(session.run(None, {"images": np.ascontiguousarray(crops[..., ::-1] if is_bgr else crops)})[0])

    return BoxEncoder(features, tuple(session.get_inputs()[0].shape[1:3]))


@refusing_undecodable_names()
def embed_detections(
    run: Location,
    sequences: Location,
    *,
    out: Location,
    task: str | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> list[str]:
    """For a MOT sequence, or a folder of them, write `<sequence>.npy`: its detections with their features."""
    root, written = StoragePath.parse(sequences), []
    folders = [folder for folder in (root, *root.folders()) if (folder / "det/det.txt").is_file()]
    if not folders:
        raise InputError(f"{root} holds no sequence with det/det.txt and img1/")
    outputs = OutputFolder(StoragePath.parse(out), "embed-detections")
    names = [f"{sequence.name}.npy" for sequence in folders]
    outputs.claim(names)
    encoder = box_encoder(run, task=task, trust_code=trust_code)
    outputs.begin()
    for sequence, name in zip(folders, names, strict=True):
        rows = sequence_features(encoder, sequence)
        content = io.BytesIO()
        np.save(content, rows)
        outputs.write({name: content.getvalue()})
        Display(quiet).say(f"{outputs.root / name}: {len(rows):,} detections")
        written.append(str(outputs.root / name))
    outputs.merge_records()
    return written
