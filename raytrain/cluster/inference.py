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
from raytrain.cluster.worker import local_device
from raytrain.devices import tuned
from raytrain.errors import InputError
from raytrain.evaluation.evaluator import RankResult
from raytrain.evaluation.offline import EvalData, build_evaluator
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


class _EvalWorker:
    def __init__(self, python_path: list[str], data: list[Any], request: resources.Request) -> None:
        import ray

        extend_import_path(python_path)  # before the data, which may hold the user's classes
        self.evaluator, self.threads = build_evaluator(ray.get(data[0]), local_device(request.gpus)), request.threads

    def run_shard(self, weights: Tensors, rank: int, world_size: int) -> RankResult | InputError:
        self.evaluator.model.load_state_dict(weights)
        try:
            with tuned(self.evaluator.model.device, self.threads):
                return self.evaluator.run_shard(rank, world_size)
        except InputError as error:  # travels as data, to arrive without Ray's wrapping
            return error


@contextlib.contextmanager
def eval_workers(data: EvalData, request: resources.Request) -> Iterator[Callable[[Tensors], list[RankResult]]]:
    """Gives a function from weights to every rank's result."""
    import ray

    refuse_unseen([file for split in data.splits.values() if (file := split.first_file())])
    remote = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus, max_restarts=3, max_task_retries=3)(_EvalWorker)
    stored = [ray.put(data)]
    actors = [remote.remote(data.recipe.python_path, stored, request) for _ in range(request.most)]

    def run(weights: Tensors) -> list[RankResult]:
        shared = ray.put(weights)
        results = ray.get([actor.run_shard.remote(shared, rank, len(actors)) for rank, actor in enumerate(actors)])
        for result in results:
            if isinstance(result, InputError):
                raise result
        return list(results)

    try:
        yield run
    finally:
        for actor in actors:
            ray.kill(actor)


class _PredictWorker:
    def __init__(
        self, python_path: list[str], stored: list[Any], tile: int | None, to: Destination, request: resources.Request
    ) -> None:
        import ray

        extend_import_path(python_path)
        self.writer = Writer(Predictor(ray.get(stored[0]), local_device(request.gpus), tile), to, request.threads)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self.writer.tables(
            [Input(StoragePath.parse(row["uri"]), row["name"], row["is_video"]) for row in block.to_pylist()]
        )


def predicted_tables(
    trained: Trained, tile: int | None, inputs: Sequence[Input], to: Destination, request: resources.Request
) -> Iterator[pa.Table]:
    import ray.data

    from raytrain.data.ray_source import configure

    images = [given for given in inputs if not given.is_video]
    size = max(1, min(_IMAGES_PER_BLOCK, len(images) // request.most))
    blocks = [images[start : start + size] for start in range(0, len(images), size)]
    blocks += [[given] for given in inputs if given.is_video]
    rows = [
        [{"uri": file.uri, "name": name, "is_video": is_video} for file, name, is_video in block] for block in blocks
    ]
    dataset = ray.data.from_blocks(list(map(pa.Table.from_pylist, rows)))
    configure(dataset.context)
    dataset.context.target_max_block_size = 64 << 20  # a long video leaves in pieces
    predicted = dataset.map_batches(
        _PredictWorker,
        fn_constructor_args=(trained.recipe.python_path, [ray.put(trained)], tile, to, request),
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
