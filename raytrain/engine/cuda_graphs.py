"""Runs a step as CUDA graphs. A GPU finishes a step's kernels sooner than Python can launch them.

On one rank a step is one graph. On several it is cut at each collective, which is launched between two graphs. That
works with any backend, and the ranks need not agree on when they capture.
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
Update = Callable[[Batches], Batch]
Forward = tuple[str, int]
"""An input, and a micro-batch's index in the global batch."""
_WARM_UP_RUNS = 2  # the first chooses kernels and compiles; the second is watched for host syncs
_MAX_GRAPHS, _MAX_SIGNATURES = 64, 4096


class StepRNG:
    """Dropout is seeded by the micro-batch and not by the rank, so it is the same for any world size."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self.seed = device, seed
        self.forwards: list[Forward] = []
        """Those of this step so far."""
        self._step = 0
        self._generators: Iterator[torch.Generator] | None = None

    def set_step(self, step: int) -> None:
        self._step, self.forwards = step, []

    def seed_of(self, input: str, micro_batch: int) -> int:
        return key_of(self.seed, input, self._step, micro_batch)

    def seed_forward(self, input: str, micro_batch: int) -> None:
        self.forwards.append((input, micro_batch))
        if self._generators:
            torch.cuda.default_generators[self.device.index].graphsafe_set_state(next(self._generators))
        else:
            seed_device(self.device, self.seed_of(input, micro_batch))

    @contextlib.contextmanager
    def drawn_from(self, generators: list[torch.Generator]) -> Iterator[None]:
        """A graph cannot seed, so each of its forward passes has a generator that the host seeds beforehand."""
        default = torch.cuda.default_generators[self.device.index]
        default_state, self._generators = default.graphsafe_get_state(), iter(generators)
        try:
            yield
        finally:
            self._generators = None
            default.graphsafe_set_state(default_state)


@dataclass(frozen=True)
class _Capture:
    launches: list[Callable[[], None]]
    """Graphs and collectives, in turn."""
    static_inputs: Batches
    static_outputs: Batch
    generators: dict[torch.Generator, Forward]


class CudaGraphRunner:
    def __init__(self, rng: StepRNG, dist: DistributedContext) -> None:
        self.rng, self.dist = rng, dist
        self.captures: dict[Hashable, _Capture] = {}
        self._runs: Counter[Hashable] = Counter()
        self._ready_to_capture: dict[Hashable, list[Forward]] = {}
        self._pool = torch.cuda.graph_pool_handle()  # graphs never run together, so they share their memory

    def __call__(self, constants: Hashable, update: Update, batches: Batches) -> Batch:
        """`constants` is all that the host decides within `update`. The result lasts until the next call."""
        shapes = ((name, key, values.shape) for name, batch in batches.items() for key, values in batch.items())
        signature = (constants, *shapes)
        if signature in self._ready_to_capture and len(self.captures) < _MAX_GRAPHS:
            self.captures[signature] = self._capture(update, batches, self._ready_to_capture.pop(signature))
        if (capture := self.captures.get(signature)) is None:
            return self._warm_up(signature, update, batches)
        for name, batch in batches.items():
            for key, values in batch.items():
                capture.static_inputs[name][key].copy_(values)
        for generator, forward in capture.generators.items():
            generator.manual_seed(self.rng.seed_of(*forward))
        for launch in capture.launches:
            launch()
        return capture.static_outputs

    def _warm_up(self, signature: Hashable, update: Update, batches: Batches) -> Batch:
        if len(self._runs) > _MAX_SIGNATURES:  # a constant that changes with every step
            self._runs.clear()
        self._runs[signature] += 1
        if self._runs[signature] != _WARM_UP_RUNS:
            return update(batches)
        with _sync_warnings() as caught, self._launching_with(_launch_unwatched):
            outputs = update(batches)
        if not any("called a synchronizing" in str(warning.message) for warning in caught):  # else it cannot be a graph
            self._ready_to_capture[signature] = self.rng.forwards
        return outputs

    def _capture(self, update: Update, batches: Batches, forwards: list[Forward]) -> _Capture:
        inputs = {name: {key: values.clone() for key, values in batch.items()} for name, batch in batches.items()}
        generators = {torch.Generator(self.rng.device): forward for forward in forwards}
        launches: list[Callable[[], None]] = []
        capturing = contextlib.ExitStack()

        def begin_graph() -> None:
            graph = torch.cuda.CUDAGraph()
            if torch.__version__ < "2.14":  # later releases find the generators by themselves, and warn of this call
                for generator in generators:
                    graph.register_generator_state(generator)
            capturing.enter_context(torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"))
            launches.append(graph.replay)

        def cut_at(collective: Collective) -> None:
            capturing.close()
            launches.append(collective)
            begin_graph()

        try:
            with capturing:
                begin_graph()
                with self.rng.drawn_from(list(generators)), self._launching_with(cut_at):
                    return _Capture(launches, inputs, update(inputs), generators)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise TrainingError(f"a step cannot be a CUDA graph; set gpu.graphs=false. The cause: {error}") from error

    @contextlib.contextmanager
    def _launching_with(self, launch: Callable[[Collective], None]) -> Iterator[None]:
        before, self.dist.launch = self.dist.launch, launch
        try:
            yield
        finally:
            self.dist.launch = before


@contextlib.contextmanager
def _sync_warnings() -> Iterator[list[warnings.WarningMessage]]:
    mode = max(1, torch.cuda.get_sync_debug_mode())
    with warnings.catch_warnings(record=True, action="always") as caught, _sync_debug_mode(mode):
        yield caught if caught is not None else []


def _launch_unwatched(collective: Collective) -> None:
    """gloo syncs with the host, but outside the graphs."""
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
