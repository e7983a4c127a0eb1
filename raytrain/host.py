"""The cores, memory and environment of the machine that a process runs on."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


@functools.cache
def core_count() -> int:
    """Within this process's affinity and its container's CPU quota."""
    import joblib

    return int(joblib.cpu_count())


@contextlib.contextmanager
def default_environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Variables that hold while inside, unless the user has set them."""
    with environment({name: value for name, value in settings.items() if name not in os.environ}):
        yield


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)


@functools.cache
def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, so that each step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30), (_M_TOP_PAD, 64 << 20)):
            ctypes.CDLL(None).mallopt(setting, value)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """A third of the time of importing torch goes to collecting garbage that is not there."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def on_all_cores(work: Callable[..., T], *items: Iterable[Any]) -> list[T]:
    """As `map`. An error or an interrupt does not wait for the rest."""
    pool = ThreadPoolExecutor(core_count())
    try:
        return list(pool.map(work, *items))
    finally:
        pool.shutdown(cancel_futures=True)
