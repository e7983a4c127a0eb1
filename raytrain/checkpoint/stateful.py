"""Parts that own their state. `state_dict` gives views of their tensors, and loading copies into those."""

from collections.abc import Mapping
from typing import Any, Protocol

from raytrain.checkpoint.store import Tensors


class Stateful(Protocol):
    def state_dict(self) -> Tensors: ...

    def load_state_dict(self, saved: Tensors, /) -> Any: ...


class StateMismatch(Exception):
    def __init__(self, names: list[str]) -> None:
        self.names = names
        """Of the tensors that the saved state lacks, or has in another shape."""


def copy_state(state: Tensors, saved: Tensors) -> None:
    """In place, because optimisers and CUDA graphs hold on to the tensors. All of it is copied, or none."""
    if unfit := [name for name, tensor in state.items() if name not in saved or saved[name].shape != tensor.shape]:
        raise StateMismatch(unfit)
    for name, tensor in state.items():
        tensor.copy_(saved[name])


def joint_state_dict(parts: Mapping[str, Stateful]) -> Tensors:
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.state_dict().items()}


def load_joint_state_dict(parts: Mapping[str, Stateful], saved: Tensors) -> None:
    for prefix, part in parts.items():
        try:
            part.load_state_dict(
                {name[len(prefix) + 1 :]: saved[name] for name in saved if name.startswith(f"{prefix}.")}
            )
        except StateMismatch as error:
            raise StateMismatch([f"{prefix}.{name}" for name in error.names]) from None
