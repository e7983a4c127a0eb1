"""A task type: its targets, head, loss and metrics. Parts with one job each do the rest, and all have defaults."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import pyarrow as pa
from PIL import Image
from torch import Tensor, nn

from raytrain.data.batch import Batch
from raytrain.data.decoders import Decoder, ImageDecoder
from raytrain.data.fields import Geometry
from raytrain.data.media.rendering import Rendering
from raytrain.data.mixing import Mix
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError, some
from raytrain.inputs.base import Input
from raytrain.recipe.task_spec import TaskSpec
from raytrain.tasks import drawing
from raytrain.tasks.reporting import Reporter
from raytrain.tasks.splitters import Splitter

T = TypeVar("T")
Outputs = dict[str, Tensor]
Look = Callable[[Sequence[int]], tuple[Batch, Outputs]]
"""Given validation samples, returns their batch, with uint8 images, and the model's outputs, both on the CPU."""
Direction = Literal["max", "min"]
LABELLED = "is labelled"
"""In a task's batch, if some images of its input lack its label: which samples have it."""
_METHODS_OF_PARTS = {
    "Input": ("order", "members", "pass_length", "input_shape", "centre", "normalizer", "gathered_input", "augmenter"),
    "splitter": ("split", "split_by", "kept_apart"),
    "Diagnostics": ("census", "caption", "errors", "confusion", "files"),
    "Spec": ("frozen",),
}


def declared(
    names: Sequence[str], falling: Collection[str] = (), neither: Collection[str] = ()
) -> dict[str, Direction | None]:
    """The directions of metrics, of which all others are better when higher."""
    return {name: None if name in neither else "min" if name in falling else "max" for name in names}


@dataclass
class Tally:
    """What validation keeps of a batch. Over batches and ranks, `sums` are added and `rows` are joined in order."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)
    split: Split = field(init=False, repr=False)
    head: Any = field(init=False, repr=False)
    """The evaluator sets these two on the whole tally, for metrics that need more than batches."""
    worst_first: list[int] | None = None
    _derived: dict[object, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.rows["row"]) if self.rows else 0

    def shown(self, most: int) -> list[int]:
        """The samples for a preview: evenly spread ones or, when the evaluator asks for those, the worst."""
        return self.worst_first[:most] if self.worst_first else drawing.spread(len(self), most)

    def derived(self, compute: Callable[["Tally"], T]) -> T:
        """Computed once, for metrics and diagnostics alike."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]


@dataclass(frozen=True)
class Chart:
    """Named lines over the same `x`."""

    title: str
    x_label: str
    x: np.ndarray
    lines: Mapping[str, np.ndarray]


class Diagnostics:
    """What `check`, the report and `eval --out` show of a task beside its metrics."""

    def __init__(self, task: Any) -> None:
        self.task, self.spec, self.classes = task, task.spec, task.classes

    def unfit_keys(self, dataset: Dataset) -> Sequence[str]:
        """Errors about recipe keys that name what the data lacks. They stop a new run."""
        return ()

    def inferred(self, dataset: Dataset) -> Sequence[str]:
        """Lines about what `learn` took the data to mean, for the user to confirm."""
        return ()

    def class_counts(self, split: Split) -> dict[str, int]:
        return {}

    def empty_rows(self, split: Split) -> np.ndarray:
        """Which rows are labelled as showing nothing, such as an image without objects."""
        return np.zeros(len(split), bool)

    def caption(self, sample: Batch) -> str:
        """A training sample's target in words."""
        label = int(sample["label"].flatten()[0]) if self.classes and "label" in sample else -1
        return str(self.classes[label]) if label >= 0 else ""

    def errors(self, tally: Tally) -> Tensor | None:
        """How badly each sample went, which picks the worst; -inf for one that is not judged."""
        return tally.rows.get("loss")

    def confusion(self, tally: Tally) -> tuple[Sequence[str], Tensor] | None:
        """Names, and a dense or sparse matrix of how often each (rows) was taken for each (columns)."""
        return None

    def charts(self, tally: Tally) -> Iterator[Chart]:
        """Curves for the report, such as precision against recall."""
        return iter(())

    def files(self, tally: Tally, look: Look) -> Iterator[tuple[str, bytes]]:
        """What `eval --out` writes beside the preview, by name."""
        return iter(())


class Task:
    """A batch holds the decoded file columns of the task's table and its numeric columns, with one entry per sample."""

    Spec: ClassVar[type[TaskSpec]] = TaskSpec
    Input: ClassVar[type[Input]] = Input
    Diagnostics: ClassVar[type[Diagnostics]] = Diagnostics
    Reporter: ClassVar[type[Reporter]] = Reporter
    splitter = Splitter()

    columns: ClassVar[tuple[str, ...]] = ("image",)
    """The columns that the format must supply."""
    geometry: ClassVar[Mapping[str, Geometry]] = {}
    """The targets that move with the image under augmentation."""
    classes: Sequence[str] = ()
    remembered: ClassVar[tuple[str, ...]] = ("classes",)
    """The attributes that `learn` sets. They are stored with the weights, as JSON."""
    readings: ClassVar[tuple[str, ...]] = ()
    """The terms of `losses` and `batch_losses` that are only logged, such as the batch's accuracy."""
    gathered: tuple[str, ...] = ()
    """The outputs and targets that are all-gathered for `batch_losses`."""
    metric_names: tuple[str, ...] = ()
    """The keys that `metrics` returns. The first is the headline, which chooses the checkpoint."""
    directions: Mapping[str, Direction | None] = {}
    """Whether each is better at its `max` or its `min`. It may be left out for the usual names, such as `accuracy` and
    `iou`, and for those that end in `loss` or `error`."""
    stored_metrics: Mapping[str, float] = {}
    """Of a trained model that was opened: what `metrics` returned at its last validation, if there was one."""
    compares_unlabelled = False
    """Whether `batch_losses` leaves out the samples of a shared input that `gathered[LABELLED]`, if present, marks as
    not labelled. `losses` need not: such samples get a stand-in target, and the engine drops their values."""
    reads_only_pooled = False
    """Whether the head needs only `maps.pooled`, which a frozen encoder then computes once for all epochs."""
    replayable: ClassVar[bool] = False
    """Whether a training step is tensor operations alone, so that a CUDA graph can stand for it. Not inherited."""

    def __init__(self, spec: Any) -> None:
        self.spec, self.input = spec, self.Input(spec, self.geometry)
        for part, names in _METHODS_OF_PARTS.items():
            if unused := [name for name in names if hasattr(type(self), name)]:
                raise InputError(
                    f"{type(self).__name__} has {some(unused)}, which nothing calls; that is for its {part}"
                )

    # The targets

    def learn(self, dataset: Dataset) -> None:
        """Take from the training data what the model depends on, such as its classes."""

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        """Some of a dataset's samples with their targets as numbers, to train on or to score."""
        return samples

    def decoders(self, dataset: Dataset) -> Mapping[str, Decoder]:
        """How each file column is decoded, and so its shape and dtype."""
        return {"image": ImageDecoder(self.spec.size, self.input.rendering, self.spec.fit)}

    def mixed(self, by_image: Batch, mix: Mix) -> Batch:
        """The targets of samples that are made of several images, given each image's. Masks are mixed already, and a
        column that is left out stays that of the first image."""
        return {}

    def augmented(self, batch: Batch) -> Batch:
        """Mend the targets after augmentation."""
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.remembered} | self.input.rendering.memory()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """In place of `learn`, for a trained model."""
        vars(self).update({name: saved[name] for name in self.remembered})
        self.input.rendering = Rendering.recalled(saved)

    # The head

    def head(self, features: Features) -> nn.Module:
        """A module that takes the encoder's maps and returns named tensors, one entry per sample."""
        raise NotImplementedError

    def outputs(self, head: nn.Module, maps: Maps, batch: Batch) -> Outputs:
        """The forward pass of training and validation, which may read targets."""
        return dict(head(maps))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        """The forward pass of predictions and exported models."""
        return dict(head(maps))

    # The loss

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

    def tally_with_files(self, outputs: Outputs, batch: Batch, split: Split) -> Tally:
        """What the evaluator calls, for scores that need more of the samples' files than a batch holds."""
        return self.tally(outputs, batch)

    def metrics(self, tally: Tally) -> Mapping[str, float]:
        raise NotImplementedError

    def preview(self, tally: Tally, look: Look) -> Image.Image | None:
        return None
