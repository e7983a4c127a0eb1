"""Moves blocks of samples to the training device."""

import warnings

import torch

from raytrain.data.reader import Block

Batch = dict[str, torch.Tensor]

# Blocks are views of Ray's object store. Nothing writes to them: augmentation starts with a copy to floats.
_READ_ONLY_WARNING = "The given NumPy array is not writable"


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        warnings.filterwarnings("ignore", _READ_ONLY_WARNING)

    def __call__(self, block: Block) -> Batch:
        batch = {name: torch.from_numpy(values) for name, values in block.items()}
        if self._stream is None:
            return batch
        # The host runs ahead of the GPU, so a copy on its own stream overlaps the previous step's compute.
        with torch.cuda.stream(self._stream):
            batch = {name: values.pin_memory().to(self.device, non_blocking=True) for name, values in batch.items()}
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._stream)
        for values in batch.values():
            values.record_stream(compute)
        return batch


def select(batch: Batch, index: slice | torch.Tensor) -> Batch:
    return {name: values[index] for name, values in batch.items()}
