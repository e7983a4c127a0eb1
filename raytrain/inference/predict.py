"""`predict` and `load`."""

import contextlib
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from raytrain.cluster import inference
from raytrain.cluster.reach import refuse_unseen
from raytrain.cluster.worker import local_device
from raytrain.errors import InputError, some, suggest
from raytrain.formats.names import refusing_undecodable_names
from raytrain.host import core_count
from raytrain.inference.locating import open_trained
from raytrain.recipe.loading import Overrides
from raytrain.serving.inputs import FoundInputs, Input, find_inputs
from raytrain.serving.outputs import OutputFolder
from raytrain.serving.overrides import refuse_ignored
from raytrain.serving.pictures import Frames
from raytrain.serving.predictor import Predictor
from raytrain.serving.writing import OVERLAYS, TABLE, Destination, Writer
from raytrain.signals import Signals
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display

# Below these, starting Ray's workers takes longer than it saves.
_MANY_ON_A_CLUSTER, _MANY_ON_ONE_MACHINE = 2_000, 100_000
_IMAGES_IN_A_VIDEO = 500


@dataclass(frozen=True)
class Predicted:
    table: str
    rows: int
    """Images and video frames."""
    unreadable: list[str]
    """Each names an input that has no predictions, and the cause."""


@refusing_undecodable_names()
def load(
    run: Location,
    overrides: Overrides = (),
    *,
    tasks: Collection[str] = (),
    device: str | torch.device | None = None,
    tile: int | None = None,
    trust_code: bool = False,
) -> Predictor:
    """A predictor from a run's best checkpoint, one checkpoint, an exported safetensors file or `runs:/<MLflow id>`.

    `trust_code`, here and wherever a model is opened, lets it import classes that none of your own recipes has used.
    """
    trained = open_trained(run, overrides, tasks, trust_code)
    refuse_ignored(overrides, trained.recipe, tasks, "predict")
    return Predictor(trained, torch.device(device) if device else local_device(None), tile)


@refusing_undecodable_names()
def predict(
    run: Location,
    inputs: Location | Sequence[Location],
    overrides: Overrides = (),
    *,
    out: Location,
    tasks: Collection[str] = (),
    overlays: bool = False,
    also: Collection[str] = (),
    tile: int | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    address: str | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> Predicted:
    """Predict files, folders, globs, lists and videos into `out`. `workers` is 0 for this process; by default it suits
    the number of inputs. With `tile`, boxes and masks are found in tiles of that many pixels."""
    display, outputs, started = Display(quiet), OutputFolder(StoragePath.parse(out), "predict"), time.monotonic()
    with Signals().caught(), contextlib.ExitStack() as stack:
        trained = open_trained(run, overrides, tasks, trust_code)
        known = {extra for task in trained.tasks.values() for extra in task.Reporter.extras}
        for extra in set(also) - known:
            raise InputError(
                f"--also {extra}: no task writes that; {suggest(extra, known) if known else 'leave it out'}"
            )
        # Old predictions among new ones would be scored with them, so none may stay.
        earlier = outputs.claim([TABLE, OVERLAYS, *trained.recipe.tasks])
        if earlier and not overwrite:
            raise InputError(
                f"{outputs.root} holds earlier predictions; add --overwrite to replace them, or choose another --out"
            )
        only_videos = all(task.input.kind == "clips" for task in trained.tasks.values())
        found = find_inputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs, outputs, only_videos)
        if found.earlier_predictions:
            display.say(f"Leaving out {found.earlier_predictions:,} files that are earlier predictions.")
        uses_ray = _uses_ray(found.inputs, workers, address)
        refuse_ignored(overrides, trained.recipe, tasks, "predict", has_workers=uses_ray)
        to, threads = Destination(outputs, overlays, also), min(core_count(), torch.get_num_threads())
        writer = Writer(Predictor(trained, local_device(0 if uses_ray else None), tile), to, threads)
        if earlier:
            _refuse_unusable(found, writer.predictor, outputs.root)
        marker = outputs.begin()
        if uses_ray:
            request = stack.enter_context(inference.connected(trained.recipe, workers, address))
            refuse_unseen([marker, found.inputs[0].file])
            tables = inference.predicted_tables(trained, tile, found.inputs, to, request)
        else:
            tables = writer.tables(found.inputs)
        outputs.remove(earlier)
        rows, unreadable = writer.finish(stack.enter_context(contextlib.closing(tables)), found.inputs)  # type: ignore[type-var]
        outputs.merge_records()
    seconds = time.monotonic() - started
    display.say(
        f"Predicted {rows:,} inputs and frames with step {trained.step} in {seconds:.1f} s, into {outputs.root}"
    )
    return Predicted(str(outputs.root / TABLE), rows, [*found.faults, *unreadable])


def _uses_ray(inputs: Sequence[Input], workers: int | None, address: str | None) -> bool:
    many = _MANY_ON_A_CLUSTER if inference.is_on_cluster(address) else _MANY_ON_ONE_MACHINE
    is_many = sum(_IMAGES_IN_A_VIDEO if given.is_video else 1 for given in inputs) >= many
    return bool(inputs) and (is_many if workers is None else workers > 0)


def _refuse_unusable(found: FoundInputs, predictor: Predictor, out: StoragePath) -> None:
    """A mistyped input must not cost the earlier predictions."""
    kept = f"The earlier predictions in {out} are kept; mend the inputs"
    if found.absent:
        raise InputError(f"there is no image or video at {some(found.absent)}. {kept}")
    faults = []
    for given in found.inputs:
        try:
            Frames(given.file.uri) if given.is_video else predictor(given.file.uri)
        except InputError as error:
            faults.append(error)
        else:
            return
    raise InputError(f"no input can be read: {some(faults, 3, '; ') or 'there is none'}. {kept}")
