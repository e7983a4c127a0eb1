"""An input: how samples are drawn, augmented and handed to the encoder, for the heads that share that pass."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from raytrain.data.augment import Augmenter, Normalizer
from raytrain.data.batch import Batch
from raytrain.data.canvas import Canvas
from raytrain.data.fields import Field, Geometry
from raytrain.data.media.rendering import DEFAULT
from raytrain.encoders.base import Encoder
from raytrain.inputs.mirroring import without_wrong_flip
from raytrain.plan.samplers import RandomSampler, Sampler
from raytrain.plan.seeds import Indices

Augment = Callable[[Batch, float], Batch]
"""From a batch as it was read, and the step's `resolution`, to the batch that the model sees."""


class Input:
    """As it is, a sample is one RGB image, and an epoch is every sample once. Subclasses draw clips or patches."""

    kind = "images"
    """What prediction is given, and the name of the export's input."""
    image_columns: tuple[str, ...] = ("image",)
    """Those that go through the encoder."""

    def __init__(self, spec: Any, geometry: Mapping[str, Geometry]) -> None:
        self.spec, self.geometry, self.uses_encoder = spec, geometry, spec.uses_encoder
        self.centre_crop: tuple[int, int] | None = None if geometry else spec.crop
        """The middle part that the model sees outside training, if it does not see all."""
        self.rendering = DEFAULT
        """How images become 8-bit RGB. It is set from the data, to the same for all inputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one uint8 sample."""
        return (*self.spec.size, 3)

    @property
    def canvas(self) -> Canvas:
        return Canvas(self.spec.size, self.spec.fit)

    def keep_class_names_true(self, classes: Collection[str]) -> None:
        """Leave out the default flip if it would turn one class into another."""
        self.spec = without_wrong_flip(self.spec, classes)

    def sampler(self, table: pa.Table, key: int) -> Sampler:
        return RandomSampler(len(table), key)

    def epoch_length(self, table: pa.Table) -> int:
        return len(table)

    def eval_rows(self, table: pa.Table) -> Indices | None:
        """If a sample is several rows of the table: those of each sample to score."""
        return None

    def images(self, batch: Batch) -> Tensor:
        """A uint8 batch of `shape`, from the file columns."""
        return batch["image"]

    def normalizer(self, encoder: Encoder) -> nn.Module:
        """From a uint8 batch of `shape` to the encoder's input. Exports hold it."""
        return Normalizer(encoder.mean, encoder.std, self.centre_crop)

    def eval_transform(self, encoder: Encoder, device: torch.device) -> Callable[[Batch], Batch]:
        normalize = self.normalizer(encoder).to(device)
        return lambda batch: batch | {"image": normalize(self.images(batch))}

    def train_transform(self, encoder: Encoder, fields: Mapping[str, Field], device: torch.device) -> Augment:
        return Augmenter(self.spec, fields, Normalizer(encoder.mean, encoder.std, None), device)
