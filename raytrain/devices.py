"""Settings that make this machine fast: threads, the allocator and the precision."""

import contextlib
from collections.abc import Collection, Iterator

import torch

from raytrain.host import core_count, keep_freed_memory
from raytrain.recipe.schema import Recipe

CPU = torch.device("cpu")
_MAX_STEADY_THREADS = 8
_LARGEST_INFERENCE_BATCH = 256
_STEPS_THAT_REPAY_COMPILING = 20_000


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


def is_exact(recipe: Recipe, device: torch.device) -> bool:
    """Whether the run is made to give the same bits on any number of workers.

    Training amplifies a difference in the last bit to whole percents within 20 steps, so nearly equal is not enough.
    """
    return device.type == "cpu" and all(spec.micro_batch for spec in recipe.tasks.values())


def thread_count(recipe: Recipe, device: torch.device, share: int | None) -> int | None:
    """A worker's share of the cores or, since threads decide the order of sums, a count that ignores the workers."""
    steady = min(core_count(), _MAX_STEADY_THREADS) if is_exact(recipe, device) else None
    return recipe.cluster.cpus_per_worker or steady or share


def chosen_precision(setting: str, device: torch.device) -> str:
    if setting != "auto":
        return setting
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    abilities = torch.cpu.get_capabilities()
    return "bfloat16" if abilities.get("avx512_bf16") or abilities.get("amx_bf16") else "float32"


def common_precision(chosen: Collection[str]) -> str:
    """One that unlike workers can all use."""
    return next(precision for precision in ("float32", "float16", "bfloat16") if precision in chosen)


def compiles(recipe: Recipe, steps: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if recipe.gpu.compile is not None:
        return recipe.gpu.compile
    has_few_shapes = all(not isinstance(spec.resolution, dict) for spec in recipe.tasks.values())
    return has_few_shapes and steps >= _STEPS_THAT_REPAY_COMPILING * len(set(recipe.input_sizes()))


def inference_batch(pixels: int, device: torch.device) -> int:
    """How many images of so many pixels to run at once: on a CPU, about what its caches hold."""
    return max(1, min(_LARGEST_INFERENCE_BATCH, (1 << 19 if device.type == "cpu" else 1 << 23) // pixels))


def seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
