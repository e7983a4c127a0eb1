"""The interface between the engine and a task type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa
from PIL import Image
from torch import Tensor, nn

from raytrain.data.augment import Geometry
from raytrain.data.decoders import Decoder, ImageDecoder
from raytrain.data.device import Batch
from raytrain.data.samples import Dataset
from raytrain.encoders.base import Features
from raytrain.plan.order import Order, Shuffled
from raytrain.recipe.task_spec import TaskSpec
from raytrain.tasks.tables import hold_out

Outputs = dict[str, Tensor]
Look = Callable[[Sequence[int]], tuple[Batch, Outputs]]
"""Given validation rows, returns their batch, with uint8 images, and the model's outputs, both on the CPU."""


@dataclass
class Tally:
    """What validation keeps of a batch. The engine adds up `sums`, and joins `rows` in the validation table's order."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)


class Task:
    """A task type: its data, head, loss, metrics and preview. It is built once, and a copy goes to each worker.

    A batch holds the decoded file columns of the task's table and its numeric columns, with one entry per sample.
    """

    Spec: ClassVar[type[TaskSpec]] = TaskSpec
    columns: ClassVar[tuple[str, ...]] = ("image",)
    """The columns that the format must supply."""
    geometry: ClassVar[Mapping[str, Geometry]] = {}
    """The targets that move with the image under augmentation."""
    gathered: ClassVar[tuple[str, ...]] = ()
    """The outputs and targets that `batch_losses` needs of the whole global batch."""
    metric_names: tuple[str, ...] = ()
    """The keys that `metrics` returns. The first is the headline: higher is better, unless it is called `loss`."""
    classes: Sequence[str] = ()

    def __init__(self, spec: Any, dataset: Dataset) -> None:
        self.spec = spec
        self.train, self.val = self.prepare(dataset)

    def prepare(self, dataset: Dataset) -> tuple[pa.Table, pa.Table]:
        """The training and validation tables, with targets as numbers."""
        return (dataset.train, dataset.val) if dataset.val else hold_out(dataset.train, self.spec.data)

    def decoders(self) -> Mapping[str, Decoder]:
        """How each file column is decoded."""
        return {"image": ImageDecoder(self.spec.size)}

    def order(self, key: int) -> Order:
        return Shuffled(len(self.train), key)

    def head(self, features: Features) -> nn.Module:
        """A module that takes the encoder's list of maps and returns named tensors, one entry per sample."""
        raise NotImplementedError

    def losses(self, outputs: Outputs, batch: Batch) -> Mapping[str, Tensor]:
        """Named loss terms, one value per sample. Each is summed over the global batch and divided by its count."""
        raise NotImplementedError

    def counts(self, batch: Batch) -> Mapping[str, Tensor]:
        """What each sample adds to a term's count, such as its labelled pixels. For a term left out, 1."""
        return {}

    def batch_losses(self, gathered: Batch) -> Mapping[str, Tensor]:
        """Terms that compare samples, one value per sample of the global batch. They may use no parameters."""
        return {}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        raise NotImplementedError

    def metrics(self, tally: Tally) -> Mapping[str, float]:
        raise NotImplementedError

    def preview(self, tally: Tally, look: Look) -> Image.Image | None:
        return None
