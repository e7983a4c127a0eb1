"""Runs an update as CUDA graphs. A GPU finishes a step's kernels sooner than Python can launch them.

On one worker a step is one graph. On several it is cut at each collective, which is issued between two graphs as it
is without them. So that works with any backend, and workers need not agree on when they record.
"""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch

from raytrain.data.batch import Batch
from raytrain.devices import seed_device
from raytrain.distributed.context import Collective, DistributedContext
from raytrain.errors import TrainingError
from raytrain.plan.seeds import key_of

Batches = dict[str, Batch]
_RUNS_BEFORE_RECORDING = 2  # the first chooses kernels and compiles; the second is watched for waits
_MOST_GRAPHS, _MOST_KINDS = 64, 4096


class StepRNG:
    """Dropout is keyed by the forward group and not by the worker, so it is the same on any number of workers."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self.seed = device, seed
        self.passes: list[tuple[str, int]] = []
        """The task and group of each forward pass of this step."""
        self._step = 0
        self._prepared: Iterator[torch.Generator] | None = None

    def begin(self, step: int) -> None:
        self._step, self.passes = step, []

    def key(self, task: str, group: int) -> int:
        return key_of(self.seed, task, self._step, group)

    def before_pass(self, task: str, group: int) -> None:
        self.passes.append((task, group))
        if self._prepared:
            torch.cuda.default_generators[self.device.index].graphsafe_set_state(next(self._prepared))
        else:
            seed_device(self.device, self.key(task, group))

    @contextlib.contextmanager
    def drawn_from(self, generators: list[torch.Generator]) -> Iterator[None]:
        """A graph cannot seed, so each of its passes has a generator that the host seeds beforehand."""
        default = torch.cuda.default_generators[self.device.index]
        own, self._prepared = default.graphsafe_get_state(), iter(generators)
        try:
            yield
        finally:
            self._prepared = None
            default.graphsafe_set_state(own)


@dataclass(frozen=True)
class _Recording:
    launches: list[Callable[[], None]]
    """Graphs and collectives, in turn."""
    inputs: Batches
    outputs: Batch
    generators: dict[torch.Generator, tuple[str, int]]


class CudaGraphRunner:
    def __init__(self, chance: StepRNG, dist: DistributedContext) -> None:
        self.chance, self.dist = chance, dist
        self.recordings: dict[Hashable, _Recording] = {}
        self._runs: Counter[Hashable] = Counter()
        self._passes: dict[Hashable, list[tuple[str, int]]] = {}
        self._pool = torch.cuda.graph_pool_handle()  # graphs never run together, so they share their memory

    def __call__(self, settings: Hashable, update: Callable[[Batches], Batch], batches: Batches) -> Batch:
        """`settings` is all that the host decides within `update`. The result lasts until the next call."""
        kind = (settings, *((task, name, each.shape) for task, own in batches.items() for name, each in own.items()))
        if kind in self._passes and len(self.recordings) < _MOST_GRAPHS:
            self.recordings[kind] = self._record(update, batches, self._passes.pop(kind))
        if (recording := self.recordings.get(kind)) is None:
            return self._rehearse(kind, update, batches)
        for task, batch in batches.items():
            for name, values in batch.items():
                recording.inputs[task][name].copy_(values)
        for generator, of_pass in recording.generators.items():
            generator.manual_seed(self.chance.key(*of_pass))
        for launch in recording.launches:
            launch()
        return recording.outputs

    def _rehearse(self, kind: Hashable, update: Callable[[Batches], Batch], batches: Batches) -> Batch:
        if len(self._runs) > _MOST_KINDS:  # a setting that changes with every step
            self._runs.clear()
        self._runs[kind] += 1
        if self._runs[kind] != _RUNS_BEFORE_RECORDING:
            return update(batches)
        with _waits_noted() as noted, self._issuing(_unwatched):
            outputs = update(batches)
        if not any("called a synchronizing" in str(each.message) for each in noted):  # else it cannot be a graph
            self._passes[kind] = self.chance.passes
        return outputs

    def _record(
        self, update: Callable[[Batches], Batch], batches: Batches, passes: list[tuple[str, int]]
    ) -> _Recording:
        inputs = {task: {name: each.clone() for name, each in batch.items()} for task, batch in batches.items()}
        generators = {torch.Generator(self.chance.device): of_pass for of_pass in passes}
        launches: list[Callable[[], None]] = []
        capture = contextlib.ExitStack()

        def begin_graph() -> None:
            graph = torch.cuda.CUDAGraph()
            if torch.__version__ < "2.14":  # later releases find the generators by themselves, and warn of this call
                for generator in generators:
                    graph.register_generator_state(generator)
            capture.enter_context(torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"))
            launches.append(graph.replay)

        def cut_at(collective: Collective) -> None:
            capture.close()
            launches.append(collective)
            begin_graph()

        try:
            with capture:
                begin_graph()
                with self.chance.drawn_from(list(generators)), self._issuing(cut_at):
                    return _Recording(launches, inputs, update(inputs), generators)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise TrainingError(f"a step cannot be a CUDA graph; set gpu.graphs=false. The cause: {error}") from error

    @contextlib.contextmanager
    def _issuing(self, issue: Callable[[Collective], None]) -> Iterator[None]:
        before, self.dist.issue = self.dist.issue, issue
        try:
            yield
        finally:
            self.dist.issue = before


@contextlib.contextmanager
def _waits_noted() -> Iterator[list[warnings.WarningMessage]]:
    mode = max(1, torch.cuda.get_sync_debug_mode())
    with warnings.catch_warnings(record=True, action="always") as noted, _sync_debug_mode(mode):
        yield noted if noted is not None else []


def _unwatched(collective: Collective) -> None:
    """gloo waits for the device, but outside the graphs."""
    with _sync_debug_mode(0):
        collective()


@contextlib.contextmanager
def _sync_debug_mode(mode: int) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
