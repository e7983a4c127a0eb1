"""Joins a Ray cluster, or starts a private one on this machine."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from raytrain.cluster import compat
from raytrain.cluster.ray_log import descriptors_diverted, diverted
from raytrain.cluster.scratch import scratch
from raytrain.errors import InputError
from raytrain.host import default_environment
from raytrain.object_store import best_effort
from raytrain.storage import StoragePath

# Ray reads most of these when it is imported. A value that the user has set wins.
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the current folder
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # the delay in noticing the end of a run, or a failure
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the supervisor watches for drains
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial's closing report has no score
}
_LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, this is what makes Ray bind to 127.0.0.1
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


def cluster_address(address: str | None) -> str | None:
    """The cluster to join, if any. `ray job submit` sets RAY_ADDRESS."""
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address or None


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def ray_session(address: str | None, local_cpus: int, log: TextIO) -> Iterator[None]:
    """Ray is connected inside, and its start prints to `log`. A connection that the caller made is left open."""
    private = not (is_connected() or address)
    settings = _SETTINGS | (_LOCAL_SETTINGS if private else {})
    with default_environment(settings), contextlib.ExitStack() as stack:
        import ray

        if not ray.is_initialized():
            folder = stack.enter_context(scratch()) if private else None
            stack.callback(_shut_down, folder)
            with descriptors_diverted(log), compat.sigterm_handler_kept():
                if folder:
                    _start_private(local_cpus, folder)
                else:
                    _join(str(address))
        yield


@contextlib.contextmanager
def logged_session(address: str | None, local_cpus: int, log_file: StoragePath) -> Iterator[None]:
    """A session in which all that Ray prints goes to `log_file`."""
    with _appending(log_file) as log, diverted(log), ray_session(address, local_cpus, log):
        yield


@contextlib.contextmanager
def _appending(file: StoragePath) -> Iterator[TextIO]:
    if file.is_local:
        with open(file.path, "a", buffering=1) as log:
            yield log
        return
    with tempfile.TemporaryFile("w+") as log:
        try:
            yield log
        finally:
            log.seek(0)
            with best_effort():
                file.write(file.read_if_there() + log.read().encode())


def _start_private(cpus: int, folder: Path) -> None:
    import ray

    # Ray's processes inherit the mask, and so outlive a closed terminal until the run has been saved.
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        with compat.kept_local() as options:
            ray.init(address="local", num_cpus=cpus, include_dashboard=False, _temp_dir=str(folder), **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def _shut_down(private_folder: Path | None) -> None:
    """Ray signals its own services, and leaves their workers to notice, which a busy one can take long to do."""
    import psutil
    import ray

    workers = []
    for service in psutil.Process().children() if private_folder else ():
        with contextlib.suppress(psutil.Error):
            if str(private_folder) in " ".join(service.cmdline()):
                workers += service.children(recursive=True)
    ray.shutdown()
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            worker.kill()


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
