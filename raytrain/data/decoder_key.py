"""The key of a decoder's cache: its `repr` and, for a user's decoder, the code and constants that it reaches.

The loaded code counts, not the source files: a notebook has none, and a file may have been edited since its import.
"""

import functools
import hashlib
import site
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from raytrain.data.decoders import Decoder
from raytrain.plan.seeds import key_of

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def decoder_key(decoder: Decoder) -> int:
    return key_of(_Describer(type(decoder).__module__).describe(decoder))


class _Describer:
    """Turns a value into nested lists whose `repr` is the same in every process. Libraries count by name only."""

    def __init__(self, decoder_module: str) -> None:
        self._package = decoder_module.partition(".")[0]
        self._followed: dict[int, object] = {}

    def describe(self, value: Any) -> object:
        if isinstance(value, np.ndarray):  # its repr leaves most values out
            return value.shape, value.dtype.str, hashlib.blake2b(value.tobytes()).digest()
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, str | bytes | int | float | None):
            return value
        if id(value) in self._followed:
            return list(self._followed).index(id(value))
        self._followed[id(value)] = value
        return [self.describe(part) for part in self._parts(value)]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            return [*value, *value.values()]
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, CodeType):
            return [value.co_code, *value.co_consts, *value.co_names]
        if isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__", "")):
            used = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, used, captured]
        if isinstance(value, ModuleType):
            return [_members(value) if self._is_users(value.__name__) else value.__name__]
        if isinstance(value, type) and self._is_users(value.__module__):
            return [value.__qualname__, _members(value), *value.__bases__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.partial | functools.cached_property):
            return [value.func, getattr(value, "args", None), getattr(value, "keywords", None)]
        if self._is_users(type(value).__module__):
            has_repr = type(value).__repr__ is not object.__repr__  # the default one holds only an address
            return [type(value), has_repr and repr(value), getattr(value, "__dict__", None)]
        if hasattr(value, "__wrapped__"):  # a decorated function, or a static or class method
            return [value.__wrapped__]
        return [f"{value.__module__}.{value.__qualname__}" if isinstance(value, FunctionType) else repr(value)]

    def _is_users(self, module: str) -> bool:
        package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
        if package == "raytrain":  # the cache's VERSION stands for it
            return False
        return package in (self._package, "__main__") or bool(file and not file.startswith(_LIBRARY_FOLDERS))


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


def _members(owner: type | ModuleType) -> dict[str, Any]:
    """Without Python's own records, such as `__file__`."""
    return {
        name: member
        for name, member in vars(owner).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    }
