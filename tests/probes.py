"""Task types as a user would write them in a module of their own, which let tests watch and disturb a run."""

import json
import os
import signal
import time
import zlib
from pathlib import Path

import torch

from raytrain.tasks.classification.spec import ClassificationSpec
from raytrain.tasks.classification.task import Classification


class ProbeSpec(ClassificationSpec):
    notes: str | None = None
    """A folder where each worker lists the samples that it trained on."""
    orders: str | None = None
    """A folder. A file `kill-N`, `raise-N` or `interrupt-N` there is obeyed once, at a worker's N-th loss."""
    nan_at: list[int] = []  # noqa: RUF012
    pause: float = 0.0


class Probe(Classification):
    Spec = ProbeSpec
    calls = 0

    def losses(self, outputs, batch):
        losses = super().losses(outputs, batch)
        if not outputs["logits"].requires_grad:
            return losses
        self.calls += 1
        time.sleep(self.spec.pause)
        if self.spec.notes:
            self._note(batch)
        if self.spec.orders:
            self._obey()
        if self.calls in self.spec.nan_at and _is_last_worker():
            return losses | {"cross_entropy": losses["cross_entropy"] * torch.nan}
        return losses

    def _note(self, batch):
        images = [zlib.crc32(image.contiguous().numpy().tobytes()) for image in batch["image"]]
        with Path(self.spec.notes, f"{os.getpid()}.jsonl").open("a") as file:
            print(json.dumps(list(zip(batch["row"].tolist(), images, strict=True))), file=file)

    def _obey(self):
        for order in Path(self.spec.orders).glob(f"*-{self.calls}") if _is_last_worker() else ():
            order.unlink()
            if order.name.startswith("raise"):
                raise ZeroDivisionError("a bug in the user's task")
            os.kill(os.getpid(), signal.SIGKILL if order.name.startswith("kill") else signal.SIGINT)
            time.sleep(0.4)


class ScaledSpec(ClassificationSpec):
    factor: float = 1.0


class Scaled(Classification):
    Spec = ScaledSpec

    def losses(self, outputs, batch):
        return {"cross_entropy": self.spec.factor * super().losses(outputs, batch)["cross_entropy"]}


def _is_last_worker():
    return (
        not torch.distributed.is_initialized() or torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    )


class Moody(Classification):
    """Its terms, their order and their counts depend on the samples that a forward pass happens to hold."""

    readings = ("share",)

    def counts(self, batch):
        return {f"of_{label}": (batch["label"] == label).float() for label in dict.fromkeys(batch["label"].tolist())}

    def losses(self, outputs, batch):
        losses = torch.nn.functional.cross_entropy(outputs["logits"], batch["label"], reduction="none")
        terms = {name: losses * is_of for name, is_of in self.counts(batch).items()}
        if not losses.requires_grad:
            return super().losses(outputs, batch)
        return terms | ({"share": terms["of_0"] * 0 + 1} if "of_0" in terms else {})


class Fading(Classification):
    """Its first validation is by far its best."""

    accuracy = 0.9

    def metrics(self, tally):
        found, self.accuracy = super().metrics(tally) | {"accuracy": self.accuracy}, 0.1
        return found


class Undirected(Classification):
    metric_names = ("rmse",)

    def metrics(self, tally):
        return {"rmse": tally.rows["loss"].square().mean().sqrt().item()}


class Directed(Undirected):
    directions = {"rmse": "min"}  # noqa: RUF012
