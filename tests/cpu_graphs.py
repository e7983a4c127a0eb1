"""CUDA graphs as they behave, on a CPU: a capture changes nothing, and a replay runs its operations on its tensors."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raytrain.engine.cuda_graphs import StepRNG


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self._overwritten = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.namespace != "c10d", "a collective was captured"
        options = options or {}
        given = dict(zip((each.name for each in operation._schema.arguments), arguments, strict=False)) | options
        for argument in operation._schema.arguments:
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written or argument.name in ("running_mean", "running_var"):  # batch norm's schema does not say so
                self._overwritten += [(each.detach(), each.clone()) for each in _tensors(given.get(argument.name))]
        outputs = operation(*arguments, **options)
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags or operation.namespace == "profiler"):
            self.operations.append((operation, *_as_they_are_now((arguments, options, outputs))))
        return outputs

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self._overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, outputs in self.operations:
            # A recurrent layer keeps its workspace only while gradients are on.
            with torch.set_grad_enabled("rnn" in operation.__name__):
                new = operation(*arguments, **options)
            for kept, fresh in zip(_tensors(outputs), _tensors(new), strict=True):
                if kept.data_ptr() != fresh.data_ptr():
                    kept.copy_(fresh)

    def register_generator_state(self, generator):
        pass


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _as_they_are_now(tree):
    """A graph keeps addresses and shapes, and not Python's objects."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def install(set_attribute):
    """Random numbers are left out: a CPU's generators cannot be captured."""
    set_attribute(torch.cuda, "CUDAGraph", Graph)
    set_attribute(torch.cuda, "graph", lambda graph, *_, **__: graph)
    set_attribute(torch.cuda, "graph_pool_handle", lambda: None)
    set_attribute(torch.cuda, "get_sync_debug_mode", lambda: 0)
    set_attribute(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    set_attribute(StepRNG, "drawn_from", lambda *_: contextlib.nullcontext())
