"""Where the steps' time goes, by task and phase."""

import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from raytrain.data.prefetcher import Prefetcher

_TRACED_STEPS = range(5, 8)


class PhaseTimer:
    """A GPU runs behind the host, so there phases are timed only when `profiling`, which waits for it after each."""

    def __init__(self, device: torch.device, profiling: bool) -> None:
        self._is_on, self._profiling, self._device = profiling or device.type == "cpu", profiling, device
        self._seconds: dict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = 0.0

    @contextlib.contextmanager
    def __call__(self, phase: str, task: str | None = None) -> Iterator[None]:
        """The time of a phase inside another counts for the inner one only."""
        self._charge()
        self._open.append(f"{phase}/{task}" if task else phase)
        try:
            with torch.profiler.record_function(self._open[-1]) if self._profiling else contextlib.nullcontext():
                yield
                self._charge()
        finally:
            self._open.pop()

    def pop_metrics(self, steps: int) -> dict[str, float]:
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"speed/ms/{name}": round(1000 * total / steps, 3) for name, total in seconds.items()}

    def _charge(self) -> None:
        if self._is_on:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            now = time.perf_counter()
            if self._open:
                self._seconds[self._open[-1]] += now - self._since
            self._since = now


class Throughput:
    """Of the steps since the last logged row, without validation."""

    def __init__(self, prefetchers: Sequence[Prefetcher], timer: PhaseTimer) -> None:
        self.prefetchers, self.timer = prefetchers, timer
        self.restart()

    def restart(self) -> None:
        self.started, self.samples, self.steps = time.perf_counter(), 0, 0
        for prefetcher in self.prefetchers:
            prefetcher.waited = 0.0

    def metrics(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.started
        waited = sum(prefetcher.waited for prefetcher in self.prefetchers)
        metrics = {"speed/samples_per_second": self.samples / seconds, "speed/data_wait": waited / seconds}
        return metrics | {"speed/step_ms": 1000 * seconds / self.steps} | self.timer.pop_metrics(self.steps)


class Tracer:
    """Records a few steps, after the slow first ones if the run is long enough, as a Chrome trace."""

    def __init__(self, first_step: int, steps: int, deliver: Callable[[bytes], None]) -> None:
        self._last = min(first_step + _TRACED_STEPS.stop, steps) - 1
        self._first, self._deliver = max(first_step, self._last + 1 - len(_TRACED_STEPS)), deliver
        self._profiler = torch.profiler.profile(acc_events=True)
        self._recording = contextlib.ExitStack()

    def before(self, step: int) -> None:
        if step == self._first:
            self._recording.enter_context(self._profiler)

    def after(self, step: int) -> None:
        if step == self._last:
            self.close()
            with tempfile.TemporaryDirectory() as folder:
                self._profiler.export_chrome_trace(file := f"{folder}/trace.json")
                self._deliver(Path(file).read_bytes())

    def close(self) -> None:
        self._recording.close()
