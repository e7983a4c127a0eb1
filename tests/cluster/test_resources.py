"""How many workers a run asks for, and what it does where Ray lacks a private hook."""

import os
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import ENCODER, recipe, task

from drills.rig import wait_until
from raytrain import InputError, host
from raytrain.cluster import compat, resources
from raytrain.cluster.backend import Rendezvous, interface_of
from raytrain.cluster.nodes import Node
from raytrain.cluster.room import steps_between
from raytrain.engine import preflight
from raytrain.recipe.loading import load_recipe
from raytrain.splits import datasets

PACKAGE = Path(__file__).parents[2] / "raytrain"


@pytest.fixture
def cluster_of(monkeypatch):
    def make(nodes):
        monkeypatch.setattr(resources, "live_nodes", lambda: nodes)
        monkeypatch.setattr(compat, "autoscaler", lambda: compat.Autoscaler(is_absent=True))

    return make


@pytest.mark.parametrize(
    ("keys", "nodes", "expected"),
    [
        ({"workers": "1:8"}, [Node(0, 0), Node(8, 1), Node(8, 1), Node(16, 0)], ((1, 2, 4, 8), 2, 1)),
        ({"workers": "3:7"}, [Node(32, 4)], ((4,), 2, 1)),
        ({}, [Node(32, 4)], ((4,), 2, 1)),
        ({}, [Node(32, 3)], ((2,), 2, 1)),
        ({}, [Node(1, 1), Node(1, 1)], ((2,), 1, 1)),
        ({"gpus_per_worker": 0.5}, [Node(8, 1)], ((2,), 2, 0.5)),
        ({"workers": 2}, [Node(8, 0), Node(8, 0)], ((2,), 6, 0)),
        ({"workers": 2}, [Node(2, 0)], ((2,), 1, 0)),
    ],
)
def test_requests_fit_the_batch_and_the_nodes(cluster_of, keys, nodes, expected):
    cluster_of(nodes)
    request = resources.shared_request(load_recipe(recipe(cluster=keys)), print, defaults=[1, 2, 4, 8])
    assert (request.counts, request.cpus, request.gpus) == expected


def test_a_head_alone_without_an_autoscaler_is_refused(cluster_of):
    cluster_of([Node(0, 0)])
    with pytest.raises(InputError, match="no autoscaler, holds at most 0"):
        resources.shared_request(load_recipe(recipe()), print)


@pytest.mark.parametrize(
    ("gpus", "task_keys", "recipe_keys", "workers"),
    [
        (8, {"batch": 128}, {}, 4),
        (3, {"batch": 128}, {}, 2),
        (4, {"batch": 4}, {}, 1),
        (8, {"batch": 12, "micro_batch": 2}, {}, 6),
        (8, {"batch": 12}, {"freeze": "encoder"}, 6),
        (8, {"batch": 8}, {"encoder": ENCODER | {"options": ENCODER["options"] | {"norm_layer": "groupnorm1"}}}, 8),
    ],
)
def test_the_default_count_shares_the_batches_and_spares_batch_norm(monkeypatch, gpus, task_keys, recipe_keys, workers):
    loaded = load_recipe(recipe({"a": task("classification", **task_keys)}, **recipe_keys))
    defaults = preflight.harmless_counts(*preflight.prepare_job(loaded, datasets.prepare_data(loaded, print), print))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert resources.private_request(loaded, defaults=defaults).counts == (workers,)


@pytest.mark.parametrize("workers", ["0:2", "4:2", "two", "1:2:3", -1])
def test_a_bad_range_of_workers(workers):
    with pytest.raises(InputError, match=r"cluster\.workers: expected a number of workers or a range"):
        load_recipe(recipe(), {"cluster.workers": workers})


def test_groups_lead_from_one_usable_count_to_the_next():
    assert steps_between([2, 4, 8]) == [2, 2, 4]
    assert steps_between([2, 4, 8], start=4) == [4]
    assert steps_between(resources.doublings(11)) == [1, 1, 2, 4, 3]


def test_workers_that_share_a_gpu_use_gloo_on_the_nodes_own_interface():
    assert [Rendezvous(gpus).backend for gpus in (0, 0.5, 1)] == ["gloo", "gloo", "nccl"]
    assert interface_of("127.0.0.1") == socket.if_indextoname(1)
    assert interface_of("127.0.1.1") is None


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("300000 100000\n")
    quota, exists, opened = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(
        "builtins.open", lambda path, *how: opened(tmp_path / "cpu.max" if path == quota else path, *how)
    )
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert host.core_count.__wrapped__() == 3


def test_only_one_module_names_rays_private_parts():
    private = ("ray._", "._internal", "._private", "internal_kv", "ray.autoscaler", "unittest")
    naming = [file.name for file in PACKAGE.rglob("*.py") if any(name in file.read_text() for name in private)]
    assert naming == ["compat.py"]


def test_each_hook_has_a_safe_answer_when_it_is_missing(monkeypatch):
    def missing(name):
        raise ImportError(name)

    monkeypatch.setattr(compat, "_private", missing)
    assert compat.autoscaler() == compat.Autoscaler(is_absent=False)
    assert not compat.draining_nodes()
    compat.set_flag("turn")
    assert not compat.is_flag_set("turn")
    with compat.sigterm_handler_kept():
        pass


def test_the_supported_ray_has_every_hook(cluster):
    wait_until(lambda: compat.autoscaler().is_absent, 60, pause=0.1)  # a new cluster has no report yet
    assert compat.autoscaler.__wrapped__().is_absent
    assert compat.draining_nodes.__wrapped__() == set()
    assert not compat._has_dashboard.__wrapped__()
    compat.set_flag("turn")
    assert compat.is_flag_set("turn")
    compat.clear_flag("turn")
    assert not compat.is_flag_set("turn")
    assert not [child for child in psutil.Process().children(True) if "dashboard.py" in " ".join(child.cmdline())]
