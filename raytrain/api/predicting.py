"""`predict` and `load`."""

import contextlib
import os
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from raytrain.api.signals import Signals
from raytrain.cluster import inference
from raytrain.cluster.worker import own_device
from raytrain.data.host import core_count
from raytrain.errors import InputError, some, suggest
from raytrain.recipe.loading import Overrides
from raytrain.serving.inputs import find_inputs
from raytrain.serving.predictor import Predictor
from raytrain.serving.writing import OVERLAYS, TABLE, Destination, Writer
from raytrain.storage import Location, Place
from raytrain.tracking.display import Display
from raytrain.tracking.locating import open_trained

# Below these, starting Ray's workers takes longer than it saves.
_MANY_ON_A_CLUSTER, _MANY_ON_ONE_MACHINE = 2_000, 100_000
_IMAGES_IN_A_VIDEO = 500
_MARKER = ".predictions"


@dataclass(frozen=True)
class Predicted:
    table: str
    rows: int
    """Images and video frames."""
    unreadable: list[str]
    """Each names an input that has no predictions, and the cause."""


def load(
    run: Location,
    overrides: Overrides = (),
    *,
    tasks: Collection[str] = (),
    device: str | torch.device | None = None,
    trust_code: bool = False,
) -> Predictor:
    """A predictor from a run's best checkpoint, one checkpoint, an exported safetensors file or `runs:/<MLflow id>`.

    `trust_code`, here and wherever a model is opened, lets it import classes that none of your own recipes has used.
    """
    return Predictor(
        open_trained(run, overrides, tasks, trust_code), torch.device(device) if device else own_device(None)
    )


def predict(
    run: Location,
    inputs: Location | Sequence[Location],
    overrides: Overrides = (),
    *,
    out: Location,
    tasks: Collection[str] = (),
    overlays: bool = False,
    also: Collection[str] = (),
    overwrite: bool = False,
    workers: int | None = None,
    address: str | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> Predicted:
    """Predict files, folders, globs, lists and videos into `out`. `workers` is 0 for this process; by default it suits
    the number of inputs."""
    display, folder, started = Display(quiet), Place.parse(out), time.monotonic()
    with Signals().caught(), contextlib.ExitStack() as stack:
        trained = open_trained(run, overrides, tasks, trust_code)
        known = {extra for task in trained.tasks.values() for extra in task.Reporter.extras}
        for extra in set(also) - known:
            raise InputError(
                f"--also {extra}: no task writes that; {suggest(extra, known) if known else 'leave it out'}"
            )
        only_videos = all(len(task.input_shape) > 3 for task in trained.tasks.values())
        found = find_inputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs, folder, only_videos)
        marker, to = (
            _claim(folder, [TABLE, OVERLAYS, *trained.recipe.tasks], overwrite),
            Destination(folder, overlays, also),
        )
        many = _MANY_ON_A_CLUSTER if inference.is_on_cluster(address) else _MANY_ON_ONE_MACHINE
        is_many = sum(_IMAGES_IN_A_VIDEO if each.is_video else 1 for each in found) >= many
        uses_ray = bool(found) and (is_many if workers is None else workers > 0)
        writer = Writer(
            Predictor(trained, own_device(0 if uses_ray else None)), to, min(core_count(), torch.get_num_threads())
        )
        if uses_ray:
            request = stack.enter_context(inference.connected(trained.recipe, workers, address))
            tables = inference.predicted_tables(trained, found, to, marker, request)
        else:
            tables = writer.tables(found)
        rows, unreadable = writer.finish(stack.enter_context(contextlib.closing(tables)))  # type: ignore[type-var]
    seconds = time.monotonic() - started
    display.say(f"Predicted {rows:,} inputs and frames with step {trained.step} in {seconds:.1f} s, into {folder}")
    return Predicted(str(folder / TABLE), rows, unreadable)


def _claim(folder: Place, names: Sequence[str], overwrite: bool) -> Place:
    """Old predictions among new ones would be scored with them, so none may stay."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; --out takes a folder")
    marker, taken = folder / _MARKER, [each for each in folder.children() if each.name in names]
    if taken and not marker.is_file():
        raise InputError(
            f"predictions would mix with {some(taken)}, which raytrain did not write; choose another --out"
        )
    if taken and not overwrite:
        raise InputError(
            f"{folder} holds earlier predictions; add --overwrite to replace them, or choose another --out"
        )
    try:
        for each in taken:
            each.remove()
        marker.write(uuid.uuid4().hex.encode())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}; choose another --out") from None
    return marker
