"""How Ray Train's workers find each other. Ray's own backend would make the controller import torch, for nothing."""

from dataclasses import dataclass
from typing import Any

import ray
from ray._common.network_utils import build_address
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig

from raytrain.data.host import quick_imports


@dataclass
class Meeting(BackendConfig):
    backend: str = "gloo"
    file: str | None = None
    """On one machine the workers meet through a file: torch's TCP store would listen on every interface."""

    @property
    def backend_cls(self) -> type:
        return _Joining

    @property
    def train_func_context(self) -> Any:
        from ray.train.torch.config import TorchConfigContextManager

        return TorchConfigContextManager


class _Joining(Backend):
    """It never closes the group: the processes end next, and closing would wait 30 s for any that hangs on a peer."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Meeting) -> None:
        url, size = f"file://{backend_config.file}", len(worker_group)
        if backend_config.file is None:
            url = f"tcp://{build_address(*worker_group.execute_single(0, get_address_and_port))}"
        backend = backend_config.backend
        ray.get([worker_group.execute_single_async(rank, _join, backend, rank, size, url) for rank in range(size)])


def _join(backend: str, rank: int, size: int, url: str) -> None:
    with quick_imports():
        from ray.train.torch import config

    config._set_torch_distributed_env_vars()
    config._setup_torch_process_group(backend, rank, size, url)
