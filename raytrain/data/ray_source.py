"""Reads a window of requests through Ray Data: map tasks anywhere in the cluster, results in order.

Each window is a small, finite dataset that is run to its end. A dataset kept open would burn the worker's CPU while it
waits, and Ray Data's own shuffle and split depend on timing and drop rows.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError

from raytrain.data.fields import Field
from raytrain.data.reader import WINDOW_BYTES, Block, Reader
from raytrain.errors import InputError
from raytrain.host import keep_freed_memory

_SECONDS_WITHOUT_A_FREE_CPU = 60


@dataclass
class RaySource:
    cpus_per_task: int = 1
    """0 where the workers leave no CPU free, so that decoding cannot starve."""
    window_bytes: int = WINDOW_BYTES

    def shared_by(self, workers: int) -> "RaySource":
        return RaySource(self.cpus_per_task, min(WINDOW_BYTES, self.window_bytes // workers))

    def __call__(self, reader: Reader, requests: list[pa.Table]) -> list[Block]:
        try:
            return self._read(reader, requests)
        except ExecutionTimeoutError:  # the nodes with free CPUs are gone, or another job holds them
            self.cpus_per_task = 0
            return self._read(reader, requests)

    def _read(self, reader: Reader, requests: list[pa.Table]) -> list[Block]:
        def decode(request: pa.Table) -> pa.Table:
            keep_freed_memory()
            try:
                return pa.table({column: _as_column(pixels) for column, pixels in reader.read(request).items()})
            except InputError as error:  # travels as data, to arrive without Ray's wrapping
                return pa.table({"error": [str(error)]})

        window = ray.data.from_blocks(requests)
        configure(window.context)
        if self.cpus_per_task:
            window.context.execution_no_progress_timeout_s = _SECONDS_WITHOUT_A_FREE_CPU
        decoded = window.map_batches(decode, batch_size=None, batch_format="pyarrow", num_cpus=self.cpus_per_task)
        blocks = []
        for table in ray.get(decoded.to_arrow_refs()):
            if "error" in table.column_names:
                raise InputError(table["error"][0].as_py())
            blocks.append({name: _as_array(table[name], field) for name, field in reader.fields.items()})
        return blocks


def configure(context: ray.data.DataContext) -> None:
    context.execution_options.preserve_order = True
    context.target_max_block_size = None  # one block out for each block in
    context.enable_progress_bars = False
    context.print_on_execution_start = False


def _as_column(pixels: np.ndarray) -> pa.Array:
    """Without a copy: one fixed-size value per sample."""
    return pa.Array.from_buffers(pa.binary(pixels[0].nbytes), len(pixels), [None, pa.py_buffer(pixels)])


def _as_array(column: pa.ChunkedArray, field: Field) -> np.ndarray:
    """Without a copy: a read-only view of the object store."""
    (values,) = column.chunks
    return field.view(values.buffers()[1], len(values), values.offset * field.nbytes)
