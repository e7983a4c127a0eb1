"""Takes tensors off the training thread: one quick copy, and then a file that is written piece by piece."""

import json
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

_KINDS = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U"}


class Staging:
    """Its memory serves every checkpoint, since fresh pages cost ten times what the copy does."""

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}

    def copied(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The result lasts until the next call."""
        for name, tensor in tensors.items():
            if name not in self._copies:
                self._copies[name] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            self._copies[name].copy_(tensor.detach(), non_blocking=True)
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.current_stream().synchronize()
        return {name: self._copies[name] for name in tensors}


def safetensors_pieces(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    """The library would make the whole file in memory, and hold the interpreter's lock while it does."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # keeps all aligned
    header, end = {}, 0
    for name in names:
        tensor, kind = tensors[name], str(tensors[name].dtype).removeprefix("torch.").rstrip("0123456789")
        dtype = "BOOL" if kind == "bool" else f"{_KINDS[kind]}{8 * tensor.itemsize}"
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (end, end + tensor.nbytes)}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for tensor in map(tensors.__getitem__, names):
        # By numpy, because torch would use the threads that are training.
        values = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
        yield values.ravel().view(np.uint8).data
