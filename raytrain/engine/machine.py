"""Settings that make this machine fast: threads, the allocator and the number format."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import torch

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


@contextlib.contextmanager
def tuned(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """Tune this process for training, and leave the caller's random state and threads as they were."""
    keep_freed_memory()
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, so that each step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30), (_M_TOP_PAD, 64 << 20)):
            ctypes.CDLL(None).mallopt(setting, value)


def chosen_precision(setting: str, device: torch.device) -> str:
    if setting != "auto":
        return setting
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    abilities = torch.cpu.get_capabilities()
    return "bfloat16" if abilities.get("avx512_bf16") or abilities.get("amx_bf16") else "float32"


def seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
