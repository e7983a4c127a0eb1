"""Evaluation on Ray actors, and prediction through Ray Data."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from raytrain.checkpoint.store import Tensors
from raytrain.cluster import nodes, resources, session
from raytrain.cluster.reach import refuse_unseen
from raytrain.cluster.scratch import scratch
from raytrain.cluster.worker import own_device
from raytrain.errors import InputError
from raytrain.evaluation.evaluator import Share
from raytrain.evaluation.offline import Exam, Examiner
from raytrain.host import core_count
from raytrain.recipe.loading import extend_import_path
from raytrain.recipe.schema import Recipe
from raytrain.serving.inputs import Input
from raytrain.serving.predictor import Predictor
from raytrain.serving.trained import Trained
from raytrain.serving.writing import Destination, Writer
from raytrain.storage import StoragePath

_IMAGES_PER_BLOCK = 1024
_CORES_PER_WORKER = 4
_ANY_COUNT = range(1, 10_000)


def is_on_cluster(address: str | None) -> bool:
    return bool(session.cluster_address(address)) or session.is_connected()


@contextlib.contextmanager
def connected(recipe: Recipe, workers: int | None, address: str | None) -> Iterator[resources.Request]:
    """With no count given: a worker per GPU, or else per node of a cluster, or per four cores of this machine."""
    recipe = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"workers": None})})
    counts, say = [workers] if workers else [], functools.partial(print, file=sys.stderr, flush=True)
    request = None
    if not is_on_cluster(address):
        request = resources.private_request(recipe, counts, _ANY_COUNT)
        if not (counts or request.gpus):
            request = resources.private_request(recipe, [max(1, core_count() // _CORES_PER_WORKER)])
    with (
        scratch() as folder,
        session.logged_session(
            session.cluster_address(address),
            request.private_cpus if request else 0,
            StoragePath.parse(folder / "ray.log"),
        ),
    ):
        request = request or resources.shared_request(recipe, say, counts, _ANY_COUNT)
        if not (counts or request.gpus or request.private):
            recipe.cluster.gpus_per_worker = 0
            request = resources.shared_request(recipe, say, [sum(node.cpus > 0 for node in nodes.live_nodes())])
        yield request


class _Examining:
    def __init__(self, python_path: list[str], exam: list[Any], request: resources.Request) -> None:
        import ray

        extend_import_path(python_path)  # before the exam, which may hold the user's classes
        self.examiner = Examiner(ray.get(exam[0]), own_device(request.gpus), request.threads)

    def share(self, weights: Tensors, rank: int, workers: int) -> dict[str, Share] | InputError:
        try:
            return self.examiner.share(weights, rank, workers)
        except InputError as error:  # travels as data, to arrive without Ray's wrapping
            return error


@contextlib.contextmanager
def examiners(exam: Exam, request: resources.Request) -> Iterator[Callable[[Tensors], list[dict[str, Share]]]]:
    """Gives a function from weights to every worker's share of the scores."""
    import ray

    refuse_unseen([file for split in exam.splits.values() if (file := split.first_file())])
    remote = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus, max_restarts=3, max_task_retries=3)(_Examining)
    stored = [ray.put(exam)]
    actors = [remote.remote(exam.recipe.python_path, stored, request) for _ in range(request.most)]

    def shares(weights: Tensors) -> list[dict[str, Share]]:
        shared = ray.put(weights)
        found = ray.get([actor.share.remote(shared, rank, len(actors)) for rank, actor in enumerate(actors)])
        for error in (each for each in found if isinstance(each, InputError)):
            raise error
        return list(found)

    try:
        yield shares
    finally:
        for actor in actors:
            ray.kill(actor)


class _Predicting:
    def __init__(self, python_path: list[str], stored: list[Any], to: Destination, request: resources.Request) -> None:
        import ray

        extend_import_path(python_path)
        self.writer = Writer(Predictor(ray.get(stored[0]), own_device(request.gpus)), to, request.threads)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self.writer.tables(
            [Input(StoragePath.parse(row["uri"]), row["name"], row["is_video"]) for row in block.to_pylist()]
        )


def predicted_tables(
    trained: Trained, inputs: Sequence[Input], to: Destination, request: resources.Request
) -> Iterator[pa.Table]:
    import ray.data

    from raytrain.data.ray_source import configure

    images, videos = ([each for each in inputs if each.is_video == is_video] for is_video in (False, True))
    size = max(1, min(_IMAGES_PER_BLOCK, len(images) // request.most))
    blocks = [images[start : start + size] for start in range(0, len(images), size)] + [[each] for each in videos]
    dataset = ray.data.from_blocks(
        [
            pa.Table.from_pylist(
                [{"uri": file.uri, "name": name, "is_video": is_video} for file, name, is_video in block]
            )
            for block in blocks
        ]
    )
    configure(dataset.context)
    dataset.context.target_max_block_size = 64 << 20  # a long video leaves in pieces
    predicted = dataset.map_batches(
        _Predicting,
        fn_constructor_args=(trained.recipe.python_path, [ray.put(trained)], to, request),
        compute=ray.data.ActorPoolStrategy(size=min(request.most, len(blocks))),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=request.cpus,
        num_gpus=request.gpus,
    )
    try:
        yield from predicted.iter_batches(batch_size=None, batch_format="pyarrow")
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError):  # such as a full disk; Ray's text has the worker's traceback
            raise InputError(str(error.cause)) from None
        raise
