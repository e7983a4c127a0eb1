"""One rank's samples of one input, in order, read ahead in windows on background threads."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from raytrain.data.reader import WINDOW_BYTES, Block, Reader, Source
from raytrain.data.split import Split
from raytrain.host import core_count, on_all_cores
from raytrain.plan.samplers import TABLE_ROWS
from raytrain.plan.seeds import Indices

# Starting a Ray Data execution has a fixed cost, so windows grow until it no longer shows.
_WINDOW_BATCHES = 512
_BLOCK_BYTES = 32 << 20
_FIRST_WINDOW_BATCHES = 8
_GROWTH = 4
WINDOWS_AHEAD = 2  # so that one is decoded while the next is being started


class _Here:
    """The source for runs without Ray."""

    window_bytes = WINDOW_BYTES // 4  # nothing has to be started, so windows need not be large

    def __call__(self, reader: Reader, requests: list[pa.Table]) -> list[Block]:
        return on_all_cores(reader.read, requests)


read_here = _Here()


class Prefetcher:
    """Serves the samples at `positions`. `describe` gives their table rows, and whatever else travels with them."""

    def __init__(
        self,
        split: Split,
        source: Source,
        positions: range,
        describe: Callable[[Indices], Block],
        batch: int,
        expected: int | None = None,
    ) -> None:
        self.waited = 0.0
        self._split, self._source, self._describe, self._batch = split, source, describe, batch
        self._unread = positions
        self._expected = len(positions) if expected is None else expected
        self._sample_bytes = split.sample_bytes * (
            describe(np.array(positions[:1]))[TABLE_ROWS].size if positions else 1
        )
        largest = max(1, min(_WINDOW_BATCHES, source.window_bytes // (batch * self._sample_bytes)))
        self._largest_window = largest * batch
        # From the cache a full window is as quick to start as a small one.
        self._window = self._largest_window if split.is_warm else min(largest, _FIRST_WINDOW_BATCHES) * batch
        # Ray Data takes seconds to start. Meanwhile what this machine has decoded already is read here.
        self._windows_read_here = WINDOWS_AHEAD if split.is_warm and source is not read_here else 0
        self._blocks: deque[Block] = deque()
        self._threads = ThreadPoolExecutor(WINDOWS_AHEAD, "prefetcher")
        self._coming: deque[Future[list[Block]]] = deque()
        self._read_ahead()

    def take(self, count: int) -> Block:
        """The next `count` samples."""
        pieces = []
        while count:
            if not self._blocks:
                self._receive()
            block = self._blocks.popleft()
            if len(block["row"]) > count:
                self._blocks.appendleft({name: values[count:] for name, values in block.items()})
            pieces.append({name: values[:count] for name, values in block.items()})
            count -= len(pieces[-1]["row"])
        if len(pieces) == 1:
            return pieces[0]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _receive(self) -> None:
        started = time.perf_counter()
        if not self._coming:  # more is needed than was expected
            self._expected = len(self._unread)
            self._read_ahead()
        self._blocks.extend(self._coming.popleft().result())
        self._read_ahead()
        self.waited += time.perf_counter() - started

    def _read_ahead(self) -> None:
        while len(self._coming) < WINDOWS_AHEAD and (count := min(self._window, self._expected)):
            source = self._source
            if self._windows_read_here:
                self._windows_read_here -= 1
                source, count = read_here, min(count, _FIRST_WINDOW_BATCHES * self._batch)
            window, self._unread = self._unread[:count], self._unread[count:]
            self._expected -= count
            self._window = min(self._largest_window, self._window * _GROWTH)
            self._coming.append(self._threads.submit(self._read, window, source))

    def _read(self, window: range, source: Source) -> list[Block]:
        described = self._describe(np.arange(window.start, window.stop, window.step))
        # Decoding is worth spreading. A copy from the cache is so quick that Ray Data's cost per block would show.
        spread = max(core_count(), math.ceil(len(window) * self._sample_bytes / _BLOCK_BYTES))
        blocks = 1 if self._split.is_warm else spread
        size = math.ceil(len(window) / blocks / self._batch) * self._batch
        pieces = [
            {name: values[start : start + size] for name, values in described.items()}
            for start in range(0, len(window), size)
        ]
        if not self._split.stamps:
            return [self._split.joined(piece, {}) for piece in pieces]
        pixels = source(self._split.reader, [self._split.request(piece[TABLE_ROWS].ravel()) for piece in pieces])
        return [self._split.joined(piece, block) for piece, block in zip(pieces, pixels, strict=True)]
