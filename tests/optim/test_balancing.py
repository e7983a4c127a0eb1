"""Each balancer against a plain version on whole gradient vectors, and against itself on two workers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    batches,
    differing,
    job_of,
    largest_difference,
    plain_copy,
    recipe,
    task,
    train,
    trainable,
    trainer_of,
    untimed_rows,
    weights,
)
from scipy.optimize import minimize
from torch.nn import functional

import raytrain
from raytrain.data.prefetcher import read_here
from raytrain.devices import CPU, tuned
from raytrain.distributed.context import DistributedContext
from raytrain.engine.trainer import Trainer
from raytrain.optim.balance_methods import METHODS, CaGrad, Evidence
from raytrain.plan.seeds import key_of, mix, permute
from raytrain.recipe.updating import Balance

BALANCERS = [name for name in METHODS if name != "equal"]
EVERY_METHOD = pytest.mark.parametrize("method", BALANCERS)
LOSS_WEIGHTS = {"a": 1, "b": 3, "c": 0.5}
LR = 0.2


def keys(method, micro_batch=None, **more):
    tasks = {name: task("classification", weight=each, micro_batch=micro_batch) for name, each in LOSS_WEIGHTS.items()}
    optimizer = {"type": "sgd", "lr": 0.02, "momentum": 0, "weight_decay": 0, "clip": 1}
    schedule = {"decay": "constant", "warmup": 0}
    return (
        recipe(tasks, balance={"method": method, "period": 1, "lr": LR}, optimizer=optimizer, schedule=schedule) | more
    )


def plain_cagrad(gradients, c):
    products, mean = (gradients @ gradients.T).double().numpy(), np.ones(len(gradients)) / len(gradients)
    radius = c * np.sqrt(mean @ products @ mean)
    scale = products.max()
    mixture = minimize(
        lambda w: (w @ products @ mean + radius * np.sqrt(w @ products @ w)) / scale,
        mean,
        bounds=[(0, 1)] * len(mean),
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-14,
    ).x
    worst = torch.tensor(mixture).to(gradients) @ gradients
    return len(mean) * (gradients.mean(0) + radius / worst.norm() * worst) / (1 + c**2)


class Plain:
    """Returns the encoder's gradient and the heads' weights."""

    def __init__(self, method):
        self.method, self.history = method, []
        self.logits = torch.zeros(3, requires_grad=True)
        self.adam = torch.optim.Adam([self.logits], LR, weight_decay=1e-3 * (method == "famo"))

    def __call__(self, step, gradients, losses):
        self.history.append(losses)
        if self.method == "cagrad":
            return plain_cagrad(gradients, 0.4), torch.ones(3)
        if self.method == "pcgrad":
            projected = gradients.clone()
            for own in range(3):
                for other in permute(np.arange(3), 3, mix(key_of(0, "balance"), step)):
                    if other != own and (dot := projected[own] @ gradients[other]) < 0:
                        projected[own] -= dot / gradients[other].square().sum() * gradients[other]
            return projected.sum(0), torch.ones(3)
        factors = getattr(self, self.method)(gradients, losses).detach()
        return factors @ gradients, factors

    def relative(self, gradients, losses):
        plain = torch.stack(self.history) / torch.tensor(list(LOSS_WEIGHTS.values()))
        return 1 / plain[:-1].mean(0) if len(plain) > 1 else torch.zeros(3)

    def uncertainty(self, gradients, losses):
        factors = (-self.logits).exp()
        self.descend((factors * losses + self.logits).sum())
        return factors

    def dwa(self, gradients, losses):
        return 3 * (self.history[-2] / self.history[-3] / 2).softmax(0) if len(self.history) > 2 else torch.ones(3)

    def gradnorm(self, gradients, losses):
        factors, rates = 3 * self.logits.softmax(0), losses / self.history[0]
        norms = (factors[:, None] * gradients).norm(dim=1)
        self.descend((norms - (norms.mean() * (rates / rates.mean()) ** 1.5).detach()).abs().sum())
        return factors

    def famo(self, gradients, losses):
        return 3 * functional.normalize(self.logits.softmax(0) / losses, 1, 0)

    def descend(self, loss):
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()


@EVERY_METHOD
def test_a_balancer_matches_a_plain_version(method):
    with trainer_of(keys(method), ["balance.log_conflicts=true"] * (method == "pcgrad")) as trainer:
        models = [plain_copy(trainer, name) for name in LOSS_WEIGHTS]
        encoder, streams, plain = models[0][0], [batches(trainer, name) for name in LOSS_WEIGHTS], Plain(method)
        shared, everything = list(encoder.parameters()), torch.nn.ModuleList([encoder, *(each[1] for each in models)])

        def losses_of(drawn):
            for (_, head), batch, weight in zip(models, drawn, LOSS_WEIGHTS.values(), strict=True):
                logits = head(encoder(batch["image"]))["logits"]
                yield weight * functional.cross_entropy(logits, batch["label"], label_smoothing=0.1)

        ours, conflicts = trainable(trainer.model), 0
        for step in range(4):
            trainer.step(step)
            everything.zero_grad()
            losses = list(losses_of(drawn := [next(each) for each in streams]))
            own = [torch.autograd.grad(loss, shared, retain_graph=True) for loss in losses]
            gradients = torch.stack([torch.cat([each.flatten() for each in parts]) for parts in own])
            combined, factors = plain(step, gradients, torch.stack(losses).detach())
            (factors @ torch.stack(losses)).backward()
            for parameter, piece in zip(shared, combined.split([each.numel() for each in shared]), strict=True):
                parameter.grad = piece.view(parameter.shape)
            norm = torch.nn.utils.clip_grad_norm_(everything.parameters(), 1)
            torch.optim.SGD(everything.parameters(), 0.02).step()
            if method == "famo":
                gains = plain.history[-1].log() - torch.stack(list(losses_of(drawn))).detach().log()
                plain.descend(plain.logits.softmax(0) @ gains)

            logged = trainer.step.meters.pop_means()
            assert logged["train/gradient_norm"] == pytest.approx(norm.item(), rel=2e-3)
            torch.testing.assert_close(ours, list(everything.parameters()), atol=2e-5, rtol=0)
            if method == "pcgrad":
                cosine = functional.cosine_similarity(gradients[0], gradients[2], 0).item()
                assert logged["train/a/cosine_with_c"] == pytest.approx(cosine, abs=1e-3)
                assert logged["train/b/gradient_norm"] == pytest.approx(gradients[1].norm().item(), rel=1e-3)
                conflicts += (gradients @ gradients.T < 0).any()
            with torch.no_grad():  # rounding must not grow from step to step
                torch._foreach_copy_(list(everything.parameters()), ours)
        assert conflicts if method == "pcgrad" else abs(logged["train/a/balance_weight"] - 1) > 1e-3


@pytest.mark.parametrize("count", [1, 2, 5])
def test_cagrad_is_exact_on_random_and_on_parallel_gradients(count):
    generator, ones = torch.Generator().manual_seed(0), torch.ones(count).double()
    for trial in range(10):
        gradients = torch.randn(count, 12, generator=generator).double() * torch.rand(count, 1, generator=generator)
        gradients[-1] = 2 * gradients[0] if trial == 0 else gradients[-1]
        evidence = Evidence(0, ones > 0, ones > 0, ones, gradients @ gradients.T)
        found = CaGrad(Balance(c=0.6), ones, 0).factors(evidence)[0] @ gradients
        torch.testing.assert_close(found, plain_cagrad(gradients, 0.6), atol=1e-3, rtol=0)


MIXED = {"selection": {"policy": "cycle", "weights": {"joint": 2}}, "precision": "bfloat16"}


def weights_after_steps(rank, workers, meeting):
    if workers > 1:
        torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=workers)
    found = {}
    for method in BALANCERS:
        with tuned(CPU, 1):
            trainer = Trainer(job_of(keys(method, 4, **MIXED)), DistributedContext(CPU, rank, workers), read_here, None)
            for step in range(6):
                trainer.step(step)
        found[method] = {name: each.numpy() for name, each in trainer.model.state_dict().items()}
        trainer.close()
    return found


def test_every_balancer_gives_the_same_bits_on_two_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        together = [pool.submit(weights_after_steps, rank, 2, tmp_path / "meeting") for rank in range(2)]
        alone = weights_after_steps(0, 1, None)
        for found in together:
            np.testing.assert_equal(found.result(), alone)
    assert len({each["encoder.bn1.bias"].tobytes() for each in alone.values()}) == len(BALANCERS)


# Without clipping, which would undo the weight of a step's only task.
RANDOM = {
    "selection": "random",
    "steps": 10,
    "every": {"checkpoint": 5, "log": 5},
    "optimizer": {"type": "sgd", "lr": 0.02, "clip": None},
}


@pytest.fixture(scope="module")
def unbalanced(tmp_path_factory):
    return weights(train(tmp_path_factory.mktemp("run"), keys("equal", **RANDOM)))


@EVERY_METHOD
def test_a_balancer_acts_and_resumes_exactly_under_random_selection(tmp_path, method, unbalanced):
    unbroken, history = weights(train(tmp_path, keys(method, **RANDOM))), untimed_rows(tmp_path)
    (tmp_path / "checkpoints/step-00000010/checkpoint.json").unlink()
    assert not differing(weights(raytrain.resume(tmp_path, quiet=True)), unbroken)
    assert untimed_rows(tmp_path) == history
    assert history[-1]["train/skipped"] == 0
    assert largest_difference(unbroken, unbalanced) > 1e-4


@pytest.mark.parametrize("factor", [2**10, 2**-10])
def test_by_default_the_scale_of_a_loss_does_not_matter(tmp_path, factor):
    def trained(name, factor, **more):
        tasks = {"a": task("segmentation"), "b": task("probes:Scaled", factor=factor)}
        return weights(train(tmp_path / name, recipe(tasks, **more)))

    assert not differing(trained("scaled", factor), trained("usual", 1))
    assert differing(trained("scaled sum", factor, balance="equal"), trained("usual sum", 1, balance="equal"))


@EVERY_METHOD
def test_a_skipped_step_leaves_a_balancer_as_it_was_in_float16(method):
    settings = keys(method, selection="round_robin", precision="float16")
    settings["tasks"]["a"] = task("probes:Probe", nan_at=[1])
    with trainer_of(settings) as trainer:
        trainer.step.optimizer.loss_scale.fill_(64)
        before = {name: each.clone() for name, each in trainer.step.balancer.state_dict().items()}
        trainer.step(0)
        assert not differing(before, trainer.step.balancer.state_dict())
        trainer.step(1)
        figures = trainer.step.meters.pop_means()
    with trainer_of(settings | {"precision": "float32"}) as trainer:
        trainer.step(0), trainer.step(1)
        assert figures == pytest.approx(trainer.step.meters.pop_means(), rel=0.1)
    assert figures["train/skipped"] == 1
