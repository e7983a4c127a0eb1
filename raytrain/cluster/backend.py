"""The process group of Ray Train's workers. Ray's own backend would make the controller import torch, for nothing."""

import os
import socket
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from raytrain.errors import InputError
from raytrain.host import quick_imports


@dataclass
class Rendezvous(BackendConfig):
    gpus: float = 0
    """Per worker."""
    file: str | None = None
    """On one machine the rendezvous is a file: torch's TCP store would listen on every interface."""

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU. gloo carries CUDA tensors too, through the host."""
        return "nccl" if self.gpus == 1 else "gloo"

    @property
    def backend_cls(self) -> type:
        return _ProcessGroupBackend


class _ProcessGroupBackend(Backend):
    """The group is never destroyed: the processes end next, and that would wait 30 s for any that hangs on a peer."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Rendezvous) -> None:
        addresses = worker_group.execute(_address_without_cuda, backend_config.gpus)
        if cpu_only := [address for address in addresses if address]:
            raise InputError(
                f"the node {cpu_only[0]} declares a GPU, but torch finds none there. Install NVIDIA's driver and a "
                "CUDA build of torch, or set cluster.gpus_per_worker=0"
            )
        url = f"file://{backend_config.file}" if backend_config.file else worker_group.execute_single(0, _free_address)
        worker_group.execute(_init_process_group, backend_config, url)


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if address in (entry.address for entry in entries)), None)


def _address_without_cuda(gpus: float) -> str | None:
    with quick_imports():
        import torch

    return str(ray.util.get_node_ip_address()) if gpus and not torch.cuda.is_available() else None


def _free_address() -> str:
    host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
        return f"tcp://{f'[{host}]' if ':' in host else host}:{server.getsockname()[1]}"


def _init_process_group(rendezvous: Rendezvous, url: str) -> None:
    import torch
    from ray.train.torch import get_device

    # gloo would go by the host's name, which stock Ubuntu resolves to 127.0.1.1.
    if interface := interface_of(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # a worker whose peer is gone ends, and is replaced
    if rendezvous.gpus:
        torch.cuda.set_device(get_device())
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    torch.distributed.init_process_group(rendezvous.backend, url, rank=rank, world_size=world_size)
