"""What several GPUs depend on, shown on two CPU processes: the same collectives everywhere, and graphs between them."""

import contextlib
import datetime
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed

import cpu_graphs
import numpy as np
import pytest
import torch
from helpers import job_of, recipe, shared_recipe, task, trainer_of
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raytrain import registry
from raytrain.data.prefetcher import read_here
from raytrain.devices import CPU, tuned
from raytrain.distributed.context import DistributedContext
from raytrain.engine import gpu_cache
from raytrain.engine.cuda_graphs import CudaGraphRunner
from raytrain.engine.trainer import Trainer
from raytrain.optim.balance_methods import METHODS

SGD = {"type": "sgd", "lr": 0.01}
STEPS, PATIENCE = 5, datetime.timedelta(seconds=30)
NO_DROPOUT = {"video": {"dropout": 0}, "captioning": {"dropout": 0}, "lanes": {"dropout": 0}}
MINING = {"schedule": "step", "base": 2, "step": 100}
PAIR = {"a": task("classification", size=32), "b": task("embedding", size=32)}
CASES = {kind: recipe({"a": task(kind, **NO_DROPOUT.get(kind, {}))}) for kind in registry.TASK_TYPES}
CASES |= {f"balance {name}": recipe(PAIR, balance=name) for name in METHODS if name != "equal"}
CASES |= {
    "mining": recipe({name: keys | {"mining": MINING} for name, keys in PAIR.items()}),
    "skipping": recipe({name: keys | {"mining": {"skip_easy": 0.5}} for name, keys in PAIR.items()}),
    "groups": recipe({name: keys | {"micro_batch": 2} for name, keys in PAIR.items()}),
    "turns": recipe(PAIR, selection="round_robin", ema=0.9, steps=2 * STEPS),
    "stored features": recipe({"a": task("classification", augment=False)}, freeze="encoder"),
}
FEW_SHAPES = {"format": "shapes", "samples": 12, "val_samples": 3}
TWO_DATASETS = [FEW_SHAPES, FEW_SHAPES | {"split_seed": 1, "rename": {"disc": "ball"}}]
CASES["several datasets"] = recipe(
    {
        "a": task("detection", data=TWO_DATASETS),
        "b": task("segmentation", data=TWO_DATASETS),
        "c": task("segmentation", data=TWO_DATASETS, loss="soft_iou"),
    }
)
PARTLY = {"segmentation": 30, "detection": 12, "attributes": 20}
CASES |= {
    "shared": shared_recipe(PARTLY, {"micro_batch": 2}, selection={"weights": {"detection": 0.05}}, ema=0.9),
    "shared and mixed": shared_recipe(PARTLY, {"augment": {"mosaic": 0.4, "mixup": 0.3, "cutmix": 0.3}}),
    "shared and mined": shared_recipe(PARTLY, {"mining": MINING}, balance="cagrad"),
}
REPLAYED = [case for case in CASES if case != "balance pcgrad"]
MOODY = recipe({"a": task("probes:Moody", batch=4, micro_batch=2)})


@contextlib.contextmanager
def collectives_noted():
    noted = []

    def noting(name, collective):
        def note(given, *arguments, **options):
            tensors = [(tuple(each.shape), str(each.dtype)) for each in tree_leaves(given) if torch.is_tensor(each)]
            noted.append((name, tensors))
            return collective(given, *arguments, **options)

        return note

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "all_gather", "all_gather_object", "gather_object", "broadcast_object_list"):
            patch.setattr(distributed, name, noting(name, getattr(distributed, name)))
        yield noted


def trained(keys, dist, replays=False):
    job = job_of({**keys, "optimizer": SGD, "steps": keys["steps"] if keys["steps"] > 6 else STEPS})
    with (
        tuned(CPU, 1),
        collectives_noted() as noted,
        contextlib.closing(Trainer(job, dist, read_here, None)) as trainer,
    ):
        if replays:
            trainer.step.graphs = CudaGraphRunner(trainer.step.rng, dist)
        trainer.run()
    recordings = trainer.step.graphs.captures.values() if replays else ()
    return {
        "collectives": noted,
        "weights": {name: tensor.numpy() for name, tensor in trainer.model.state_dict().items()},
        "has_moved": any(not torch.equal(job.initial_weights[k], v) for k, v in trainer.model.state_dict().items()),
        "launches": [len(recording.launches) for recording in recordings],
        "is_resident": [bool(transform.cached_columns) for transform in trainer.step.transforms.values()],
    }


def on_a_rank(rank, meeting):
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2, timeout=PATIENCE)
    cpu_graphs.install(setattr)
    dist = DistributedContext(CPU, rank, 2)
    # Only rank 1 replays: the ranks need not agree on that, and rank 0 is the reference.
    found = {case: trained(keys, dist, replays=rank == 1 and case in REPLAYED) for case, keys in CASES.items()}
    found |= {
        f"launched {case}": trained(CASES[case], dist) for case in ("segmentation", "groups", "balance famo", "shared")
    }
    found["moody"] = trained(MOODY, dist)
    gpu_cache.budget = lambda *_: rank << 30
    return found | {"unequal memory": trained(CASES["mining"] | {"steps": 12}, dist)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    meeting = tmp_path_factory.mktemp("ranks") / "meeting"
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        started = [pool.submit(on_a_rank, rank, meeting) for rank in range(2)]
        for ended in as_completed(started):  # the first to fail has the cause
            ended.result()
        return [future.result() for future in started]


@pytest.mark.parametrize("case", [*CASES, "moody", "unequal memory"])
def test_all_ranks_issue_the_same_collectives_and_end_with_the_same_weights(ranks, case):
    first, second = (rank[case] for rank in ranks)
    assert first["collectives"] == second["collectives"]
    assert len(first["collectives"]) > 2 * STEPS
    assert first["has_moved"]
    np.testing.assert_equal(first["weights"], second["weights"])
    assert bool(second["launches"]) == (case in REPLAYED)


@pytest.mark.parametrize("case", ["segmentation", "groups", "balance famo", "shared"])
def test_graphs_between_collectives_give_the_bits_of_launched_steps(ranks, case):
    np.testing.assert_equal(ranks[1][case]["weights"], ranks[1][f"launched {case}"]["weights"])


def test_a_replayed_step_is_a_few_launches(ranks):
    assert ranks[1]["classification"]["launches"] == [3]  # the passes, the all-reduce, the update
    assert ranks[1]["segmentation"]["launches"] == [5]  # and before them the count of labelled pixels


def test_terms_that_a_rank_lacks_count_as_zero(ranks):
    assert any(name == "all_gather_object" for name, _ in ranks[0]["moody"]["collectives"])
    np.testing.assert_equal(ranks[0]["moody"]["weights"], trained(MOODY, DistributedContext(CPU))["weights"])


def test_pixels_stay_on_the_device_on_all_ranks_or_none(ranks):
    assert [rank["unequal memory"]["is_resident"] for rank in ranks] == [[False, False]] * 2


class NoHostTensors(TorchDispatchMode):
    """Reading a value of a `meta` tensor raises by itself. A host's scalar is allowed, as on a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
        assert all(each.is_meta or each.ndim == 0 for each in tensors), f"{operation} was given a host tensor"
        has_no_meta_form = operation.__name__.startswith("_fused_adam")  # it works in place
        return None if has_no_meta_form else operation(*arguments, **(options or {}))


@pytest.fixture
def without_autocast(monkeypatch):
    """The `meta` device has none."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)


def step_on_meta(keys):
    meta = torch.device("meta")
    with trainer_of(keys) as on_host, trainer_of(keys, device=meta) as trainer:
        trainer.step.rng.set_step(0)
        trainer.step.optimizer.set_step("joint", 0)
        batches = {name: miner.next_batch(0) for name, miner in on_host.step.miners.items()}
        batches = {name: {key: value.to(meta) for key, value in batch.items()} for name, batch in batches.items()}
        with NoHostTensors():
            return trainer.step._update(0, list(trainer.job.tasks), batches, overlap=False)


@pytest.mark.parametrize("case", [case for case in REPLAYED if case != "stored features"])
def test_a_step_mixes_in_no_host_tensor_and_reads_no_value(case, without_autocast):
    assert all(outcome.is_meta for outcome in step_on_meta(CASES[case] | {"ema": None}).values())


def test_fastbox_on_several_datasets_reads_no_value(without_autocast):
    outcomes = step_on_meta(recipe({"a": task("detection", data=TWO_DATASETS, head="fastbox")}))
    assert all(outcome.is_meta for outcome in outcomes.values())


def test_keynet_reads_no_value(without_autocast):
    keys = {"keypoint_networks": "keynet", "subtask": "joint", "finetune": "kp+ori+desc", "rotation": True}
    assert all(outcome.is_meta for outcome in step_on_meta(recipe({"a": task("local_features", **keys)})).values())


def test_a_step_that_reads_a_value_is_noticed(without_autocast):
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        step_on_meta(MOODY)
