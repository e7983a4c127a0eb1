"""The interface between the engine and a task type."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, cast

import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain.data.augment import Augmenter, Geometry, Normalizer
from raytrain.data.batch import Batch
from raytrain.data.decoders import Decoder, ImageDecoder
from raytrain.data.media.rendering import DEFAULT, Rendering
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Encoder, Features, Maps
from raytrain.plan.samplers import RandomSampler, Sampler
from raytrain.plan.seeds import Indices
from raytrain.recipe.task_spec import TaskSpec
from raytrain.tasks import drawing
from raytrain.tasks.reporting import Reporter
from raytrain.tasks.tables import hold_out

Outputs = dict[str, Tensor]
Look = Callable[[Sequence[int]], tuple[Batch, Outputs]]
"""Given validation rows, returns their batch, with uint8 images, and the model's outputs, both on the CPU."""
Direction = Literal["max", "min"]
_USUALLY_RISING = ("accuracy", "auc", "dice", "f1", "iou", "map", "miou", "precision", "psnr", "r2", "recall", "ssim")


def declared(
    names: Sequence[str], falling: Collection[str] = (), neither: Collection[str] = ()
) -> dict[str, Direction | None]:
    """The directions of metrics, of which all others are better when higher."""
    return {name: None if name in neither else "min" if name in falling else "max" for name in names}


@dataclass
class Tally:
    """What validation keeps of a batch. The engine adds up `sums`, and joins `rows` in the validation table's order."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)
    split: Split = field(init=False, repr=False)
    head: Any = field(init=False, repr=False)
    """The engine sets these two on the whole tally, for figures that need more than batches."""
    worst_first: list[int] | None = None

    def __len__(self) -> int:
        return len(self.rows["row"]) if self.rows else 0

    def shown(self, most: int) -> list[int]:
        """The samples for a preview: evenly spread ones or, when the engine asks for those, the worst."""
        return self.worst_first[:most] if self.worst_first else drawing.spread(len(self), most)


class Task:
    """A task type: its data, head, loss, metrics, preview and predictions. A copy goes to each worker.

    A batch holds the decoded file columns of the task's table and its numeric columns, with one entry per sample.
    """

    Spec: ClassVar[type[TaskSpec]] = TaskSpec
    Reporter: ClassVar[type[Reporter]] = Reporter
    columns: ClassVar[tuple[str, ...]] = ("image",)
    """The columns that the format must supply."""
    geometry: ClassVar[Mapping[str, Geometry]] = {}
    """The targets that move with the image under augmentation."""
    remembered: ClassVar[tuple[str, ...]] = ("classes",)
    """The attributes that `learn` sets. They are stored with the weights, as JSON."""
    readings: ClassVar[tuple[str, ...]] = ()
    """The terms of `losses` and `batch_losses` that are only logged, such as the batch's accuracy."""
    gathered: tuple[str, ...] = ()
    """The outputs and targets that `batch_losses` needs of the whole global batch."""
    metric_names: tuple[str, ...] = ()
    """The keys that `metrics` returns. The first is the headline, which chooses the checkpoint."""
    directions: Mapping[str, Direction | None] = {}
    """Whether each is better at its `max` or its `min`. It may be left out for the usual names, such as `accuracy` and
    `iou`, and for those that end in `loss` or `error`."""
    classes: Sequence[str] = ()
    rendering: Rendering = DEFAULT
    """How images become 8-bit RGB. The engine sets it, to the same for all tasks."""
    pools = False
    """Whether the head needs only each image's mean over the last map, which a frozen encoder then computes once."""
    image_columns: tuple[str, ...] = ("image",)
    """Those that go through the encoder."""
    kept_apart: tuple[str, ...] = ("image",)
    """The format's columns in which training and validation should share no value."""
    split_by = "image"
    """The column whose values `split` keeps on one side."""
    replayable: ClassVar[bool] = False
    """Whether a training step is tensor operations alone, so that a CUDA graph can stand for it. Not inherited."""

    def __init__(self, spec: Any) -> None:
        self.spec, self.uses_encoder = spec, spec.uses_encoder

    @classmethod
    def recalled(cls, spec: Any, memory: Mapping[str, Any]) -> Self:
        """The task of a trained model, without its data."""
        task = cls(spec)
        vars(task).update({name: memory[name] for name in cls.remembered})
        task.rendering = Rendering.recalled(memory)
        return task

    def is_replayable(self) -> bool:
        return bool(vars(type(self)).get("replayable"))

    def direction(self, metric: str) -> Direction | None:
        usual = "max" if metric in _USUALLY_RISING else "min" if metric.endswith(("loss", "error", "fpr95")) else None
        return self.directions.get(metric, cast(Direction | None, usual))

    def memory(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.remembered} | self.rendering.memory()

    # The data

    def split(self, samples: pa.Table) -> tuple[pa.Table, pa.Table]:
        """Training and validation samples, for data that has no such split."""
        return hold_out(samples, self.spec.data)

    def unfit_keys(self, dataset: Dataset) -> Sequence[str]:
        """Errors about keys that name what the data lacks. They stop a new run."""
        return ()

    def learn(self, dataset: Dataset) -> None:
        """Take from the training data what the model depends on, such as its classes."""

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        """Some of a dataset's samples with their targets as numbers, to train on or to score."""
        return samples

    def decoders(self, dataset: Dataset) -> Mapping[str, Decoder]:
        """How each file column is decoded."""
        return {"image": ImageDecoder(self.spec.size, self.rendering)}

    def order(self, table: pa.Table, key: int) -> Sampler:
        return RandomSampler(len(table), key)

    def members(self, table: pa.Table) -> Indices | None:
        """If a sample is several rows: those of each sample to score. The order gives those to train on."""
        return None

    def epoch_length(self, table: pa.Table) -> int:
        """The samples in one pass over the training table."""
        return len(table)

    def census(self, split: Split) -> dict[str, int]:
        """How often each class occurs."""
        return {}

    def caption(self, sample: Batch) -> str:
        """A training sample's target in words."""
        label = int(sample["label"].flatten()[0]) if self.classes and "label" in sample else -1
        return self.classes[label] if label >= 0 else ""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (*self.spec.size, 3)

    def frames_to_predict(self, count: int) -> Indices:
        """If `input_shape` is a clip's: clips x frames, for a video of so many frames."""
        raise NotImplementedError

    @property
    def centre(self) -> tuple[int, int] | None:
        """The size of the middle part that the model sees outside training, if it does not see all."""
        return None if self.geometry else self.spec.crop

    def normalizer(self, encoder: Encoder) -> nn.Module:
        """From a uint8 batch of `input_shape` to the encoder's input."""
        return Normalizer(encoder.mean, encoder.std, self.centre)

    def gathered_input(self, batch: Batch) -> Batch:
        """Make `image` a batch of `input_shape`, if several columns go into it."""
        return batch

    def augmenter(self, normalizer: Any, device: torch.device) -> Callable[[Batch, float], Batch]:
        """What training uses in the normaliser's place. It is also given the `resolution`."""
        return Augmenter(self.spec, self.geometry, normalizer, device)

    def augmented(self, batch: Batch) -> Batch:
        """Mend the targets after augmentation."""
        return batch

    # The model

    def head(self, features: Features) -> nn.Module:
        """A module that takes the encoder's maps and returns named tensors, one entry per sample."""
        raise NotImplementedError

    def frozen(self) -> Mapping[str, bool]:
        """The head's modules that are not to change, and for each whether training needs it to be trained already."""
        return {}

    def outputs(self, head: nn.Module, maps: Maps, batch: Batch) -> Outputs:
        """The forward pass of training and validation, which may read targets."""
        return dict(head(maps))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        """The forward pass of predictions and exported models."""
        return dict(head(maps))

    # Training

    def losses(self, outputs: Outputs, batch: Batch) -> Mapping[str, Tensor]:
        """Named loss terms, one value per sample. Each is summed over the global batch and divided by its count.

        A term that is left out for some batches counts as 0 there.
        """
        raise NotImplementedError

    def counts(self, batch: Batch) -> Mapping[str, Tensor]:
        """What each sample adds to a term's count, such as its labelled pixels. For a term left out, 1."""
        return {}

    def batch_losses(self, gathered: Batch) -> Mapping[str, Tensor]:
        """Terms that compare samples, one value per sample of the global batch. They may use no parameters."""
        return {}

    # Validation

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        raise NotImplementedError

    def metrics(self, tally: Tally) -> Mapping[str, float]:
        raise NotImplementedError

    def errors(self, tally: Tally) -> Tensor | None:
        """How badly each sample went, which picks the worst; -inf for one that is not judged."""
        return tally.rows.get("loss")

    def confusion(self, tally: Tally) -> tuple[Sequence[str], Tensor] | None:
        """Names, and how often each (rows) was taken for each (columns)."""
        return None

    def preview(self, tally: Tally, look: Look) -> Image.Image | None:
        return None

    def files(self, tally: Tally, look: Look) -> Iterator[tuple[str, bytes]]:
        """What `eval --out` writes beside the preview, by name."""
        return iter(())
