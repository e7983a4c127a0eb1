"""Every use of a private part of Ray. Where a release lacks one, its function still returns a safe default."""

import contextlib
import functools
import json
import os
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from raytrain.errors import InputError
from raytrain.host import environment

T = TypeVar("T")
_MISSING = (ImportError, AttributeError, KeyError, TypeError)
_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY")


def _private(name: str) -> Any:
    return pkgutil.resolve_name(name)


def _if_missing(fallback: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except _MISSING:
                return fallback

        return guarded

    return decorate


@contextlib.contextmanager
def _replaced(owner_name: str, attribute: str, value: object) -> Iterator[bool]:
    """Yields whether there was anything to replace."""
    with contextlib.ExitStack() as stack:
        exists = False
        with contextlib.suppress(*_MISSING):
            owner = _private(owner_name)
            stack.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)
            exists = True
        yield exists


def _do_nothing(*arguments: object, **options: object) -> None:
    pass


# Starting


@contextlib.contextmanager
def sigterm_handler_kept() -> Iterator[None]:
    """`ray.init` would replace it by a plain exit."""
    handler = signal.getsignal(signal.SIGTERM)
    with _replaced("ray._private.utils", "set_sigterm_handler", _do_nothing):
        yield
    if threading.current_thread() is threading.main_thread():  # Ray's compiled code installs one too
        signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def kept_local() -> Iterator[dict[str, Any]]:
    """For `ray.init` of a private cluster, to which it gives further arguments."""
    import ray

    # Ray read this when it was imported, which the caller may have done already.
    with _replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", _wants_outward_address()):
        if not (_wants_outward_address() or ray.util.get_node_ip_address() in ("127.0.0.1", "::1")):
            raise InputError(
                "Ray would listen on this machine's network. Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing "
                "it, or use --workers 0"
            )
        # Ray starts its API server even without a dashboard, and that asks cloud metadata addresses where it is.
        with _replaced("ray._private.node:Node", "start_api_server", _do_nothing) as is_disabled:
            if is_disabled:
                yield {}
                return
            # Then it gets a proxy that is no address, and only the workers get the user's.
            user_proxies = {name: os.environ.get(name, "") for name in _PROXY_VARIABLES}
            with environment({name: "" if name.lower() == "no_proxy" else "none://" for name in user_proxies}):
                yield {"runtime_env": {"env_vars": user_proxies}}


def _wants_outward_address() -> bool:
    return os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0").lower() in ("1", "true")


def lean_torch_trainer() -> Any:
    """Ray's TorchTrainer, without two helper processes."""
    import ray.train.torch

    class LeanTorchTrainer(ray.train.torch.TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # Workers build their own datasets, and without a dashboard to ask, the cleaner only delays the end by 12 s.
            unused = {"DatasetsCallback", *([] if _has_dashboard() else ["PlacementGroupCleanerCallback"])}
            return [hook for hook in super()._create_default_callbacks() if type(hook).__name__ not in unused]

    return LeanTorchTrainer


@_if_missing(True)
def _has_dashboard() -> bool:
    return bool(_private("ray._private.worker:global_worker").node.webui_url)


# The cluster's state


@_if_missing(frozenset())
def draining_nodes() -> frozenset[str]:
    """Without this, a drained node is a lost one, and the run goes on from its last checkpoint."""
    return frozenset(_private("ray._private.state:state").get_draining_nodes())


@dataclass(frozen=True)
class Autoscaler:
    """What it last reported. By default nothing is known, so nodes may come."""

    is_absent: bool = False
    is_launching: bool = False
    refused_groups: frozenset[str] = frozenset()
    """The placement groups that it cannot add nodes for. Only version 2 says so."""
    is_version_1: bool = False


@_if_missing(Autoscaler())
def autoscaler() -> Autoscaler:
    """Open-source Ray tells a job neither the autoscaler's node types nor its limits."""
    if not _private("ray.autoscaler.v2.utils:is_autoscaler_v2")():
        return _autoscaler_v1()
    client = _private("ray.experimental.internal_kv:internal_kv_get_gcs_client")()
    reply = _private("ray.core.generated.autoscaler_pb2:GetClusterStatusReply").FromString(client.get_cluster_status())
    state = reply.autoscaling_state
    return Autoscaler(
        is_absent=not any(node.instance_id for node in reply.cluster_resource_state.node_states),
        is_launching=bool(state.pending_instance_requests or state.pending_instances),
        refused_groups=frozenset(gang.details.partition(":")[0] for gang in state.infeasible_gang_resource_requests),
    )


def _autoscaler_v1() -> Autoscaler:
    status = _kv_store()._internal_kv_get(_private("ray._private.ray_constants:DEBUG_AUTOSCALING_STATUS"))
    if not status:
        return Autoscaler(is_version_1=True)
    report = json.loads(status)["autoscaler_report"]
    node_types = report["node_availability_summary"]["node_availabilities"].values()
    is_retrying = not all(node_type["is_available"] for node_type in node_types)
    return Autoscaler(
        # On a cluster that was made by hand it only watches, and names a node type after each node.
        is_absent=all(name == f"node_{node_id}" for node_id, name in report["node_type_mapping"].items()),
        is_launching=bool(report["pending_nodes"] or any(report["pending_launches"].values()) or is_retrying),
        is_version_1=True,
    )


# Flags that every process of a cluster sees. Without them, a worker learns the same from the run folder, but later.


@_if_missing(None)
def set_flag(name: str) -> None:
    _kv_store()._internal_kv_put(f"raytrain/{name}", b"1")


@_if_missing(None)
def clear_flag(name: str) -> None:
    _kv_store()._internal_kv_del(f"raytrain/{name}")


@_if_missing(False)
def is_flag_set(name: str) -> bool:
    return bool(_kv_store()._internal_kv_exists(f"raytrain/{name}"))


def _kv_store() -> Any:
    return _private("ray.experimental.internal_kv")
