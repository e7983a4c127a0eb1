from collections import Counter

import numpy as np
import pytest
import torch
from helpers import recipe, task

from raytrain import InputError
from raytrain.plan.samplers import ClassBalancedSampler, IdentitySampler, RandomSampler
from raytrain.plan.schedules import rate_factor, value_at
from raytrain.plan.seeds import key_of, mix, permute
from raytrain.plan.selection import Selection
from raytrain.plan.sharding import positions_of_rank, refuse_unshared
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.updating import RateSpec


def selection(**keys):
    return Selection(load_recipe(recipe({name: task("classification") for name in "abc"}, selection=keys)))


def test_mix_is_splitmix64():
    assert mix(0, [0, 1]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, key_of(size))) == list(range(size))


def test_permutations_favour_no_place():
    keys = mix(1, np.arange(10_000))
    for index in range(5):
        assert np.abs(np.bincount(permute(np.full(10_000, index), 5, keys)) - 2000).max() < 160  # four sigma


def test_each_pass_has_every_sample_once_in_a_new_order():
    first, second = RandomSampler(50, 7).rows(np.arange(100)).reshape(2, 50)
    assert sorted(first) == sorted(second) == list(range(50))
    assert (first != second).sum() > 40


def test_any_position_is_a_seek():
    order = RandomSampler(10_000_000, 7)
    positions = np.arange(10**12, 10**12 + 1000)
    assert order.rows(positions)[500::2].tolist() == order.rows(positions[500::2]).tolist()
    assert len(set(order.rows(positions))) == 1000


def identity_batches(counts, batch, per_identity, false_alarms=0, alarms=0, batches=300):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(-1, len(counts)), [alarms, *counts]))
    order = IdentitySampler(labels, batch, per_identity, false_alarms, key=5)
    rows = order.rows(np.arange(batch * batches))
    assert order.rows(np.arange(batch * batches)[1::3]).tolist() == rows[1::3].tolist()
    rows = rows.reshape(batches, batch)
    assert all(len(set(each)) == batch for each in rows)
    return rows, [Counter(each) for each in labels[rows].tolist()]


def test_identity_batches_have_distinct_images_and_at_most_k_of_each():
    counts = [2, 4, 9, 5, 30, 4, 7, 1]
    rows, batches = identity_batches(counts, 12, 4)
    assert all(max(each.values()) <= 4 and len(each) >= 3 for each in batches)
    assert set(rows.flat) == set(range(sum(counts)))


@pytest.mark.parametrize(
    ("sizes", "counts", "alarms", "drawn", "expected"),
    [
        ((128, 4, 0), [4] * 40, 0, (), {(0, *[4] * 32)}),
        ((10, 4, 2), [9] * 5, 5, (), {(2, 4, 4)}),
        ((10, 4, 2), [4, 1], 5, (), {(5, 1, 4)}),
        ((8, 4, 0), [4, 2, 6], 0, (0, 1, 2), {(0, 2, 2, 4)}),
    ],
)
def test_the_sampler_table(sizes, counts, alarms, drawn, expected):
    batches = [each for each in identity_batches(counts, *sizes, alarms, batches=30)[1] if set(drawn) <= each.keys()]
    assert {(each.pop(-1, 0), *sorted(each.values())) for each in batches} == expected


def test_the_sampler_refuses_what_it_cannot_fill():
    with pytest.raises(InputError, match="per_identity 4 does not divide batch 10"):
        load_recipe(recipe({"a": task("embedding", batch=10)}))
    for counts in ([20], [4, 2, 1]):
        with pytest.raises(InputError, match="needs 2 identities and 8 images"):
            identity_batches(counts, 8, 4)


def test_balanced_classes_take_turns_and_each_passes_over_its_own_samples():
    labels = np.array([0] * 9 + [1] * 3)
    rows = ClassBalancedSampler(labels, 3).rows(np.arange(18))
    assert np.sort(labels[rows].reshape(9, 2)).tolist() == [[0, 1]] * 9
    assert np.bincount(rows).tolist() == [1] * 9 + [3] * 3
    assert len(set(labels[rows[::2]])) == 2


def test_a_joint_step_can_be_selected_beside_single_tasks():
    chosen = selection(policy="cycle", weights={"joint": 2, "a": 0})
    assert ["".join(chosen.at(step)) for step in range(5)] == ["abc", "abc", "b", "c", "abc"]
    assert [chosen.objective(chosen.at(step)) for step in (0, 2)] == ["joint", "b"]


def test_policies():
    assert selection().at(3) == ["a", "b", "c"]
    assert "".join(selection(policy="round_robin").at(step)[0] for step in range(5)) == "abcab"
    assert "".join(selection(policy="cycle", weights={"a": 2}).at(step)[0] for step in range(8)) == "aabcaabc"


def test_random_selection_normalises_its_weights_and_follows_their_schedule():
    chosen = selection(policy="random", weights={"a": 2, "c": {19_999: 1, 20_000: 0}}).table(np.arange(40_000))
    assert chosen.sum(1).tolist() == [1] * 40_000
    assert chosen[:20_000].mean(0) == pytest.approx([0.5, 0.25, 0.25], abs=0.015)
    assert chosen[20_000:].mean(0) == pytest.approx([2 / 3, 1 / 3, 0], abs=0.015)
    assert not chosen[20_000:, 2].any()


def test_epochs_count_only_the_first_tasks_steps():
    assert selection(policy="round_robin").steps_until(4) == 10
    with pytest.raises(InputError, match="not selected"):
        selection(policy="random", weights={"a": 0}).steps_until(1)


def test_weights_that_select_nothing_are_refused():
    with pytest.raises(InputError, match="all are 0 at step 9"):
        selection(policy="random", weights={"a": {0: 1, 9: 0}, "b": 0, "c": 0})


def test_schedules_are_lines_between_points():
    assert [value_at({10: 1.0, 20: 3.0}, step) for step in (0, 15, 99)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({"decay": "constant"}, lambda rule: torch.optim.lr_scheduler.ConstantLR(rule, 1.0)),
        ({"floor": 0.1}, lambda rule: torch.optim.lr_scheduler.CosineAnnealingLR(rule, 40, 0.1)),
        ({"decay": "polynomial"}, lambda rule: torch.optim.lr_scheduler.PolynomialLR(rule, 40, 0.9)),
        ({"decay": "step", "at": [0.4, 45]}, lambda rule: torch.optim.lr_scheduler.MultiStepLR(rule, [10, 35])),
        (
            {"decay": "exponential", "factor": 0.5, "period": 8},
            lambda rule: torch.optim.lr_scheduler.ExponentialLR(rule, 0.5 ** (1 / 8)),
        ),
    ],
)
def test_rates_match_torchs_schedulers_after_a_linear_warmup(keys, reference):
    spec, rule = RateSpec(warmup=10, **keys), torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = reference(rule)
    assert [rate_factor(spec, step, 50) for step in (0, 4, 9)] == [0.1, 0.5, 1]
    for step in range(10, 50):
        assert rate_factor(spec, step, 50) == pytest.approx(scheduler.get_last_lr()[0])
        rule.step()
        scheduler.step()


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_workers_own_each_position_once(workers):
    assert sorted(each for rank in range(workers) for each in positions_of_rank(5, 26, rank, workers)) == list(
        range(5, 26)
    )


def test_a_batch_that_cannot_be_shared_names_the_counts_that_can():
    loaded = load_recipe(recipe({"a": task("classification", batch=12, micro_batch=2)}))
    refuse_unshared(loaded, 3)
    with pytest.raises(InputError, match=r"tasks\.a\.batch: 4 workers .* multiple of 8.*: 1, 2, 3, 6$"):
        refuse_unshared(loaded, 4)
