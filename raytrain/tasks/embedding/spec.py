from typing import Self

from pydantic import model_validator

from raytrain.recipe.fields import Amount, Count, Fraction, Positive, Size
from raytrain.recipe.task_spec import Augment, TaskSpec


class EmbeddingSpec(TaskSpec):
    default_augment = Augment(flip=0.5, shift=0.05)

    size: Size = (128, 64)
    batch: Count = 64
    per_identity: Count = 4
    """K: the images of each identity in a batch, which so holds `batch / K` identities."""
    dim: Count | None = None
    """The embedding's length; by default the encoder's width."""
    softmax: Amount = 1.0
    """The weight of the cosine softmax loss."""
    triplet: Amount = 1.0
    """The weight of the batch-hard, soft-margin triplet loss."""
    scale: Positive = 16.0
    """Multiplies the cosines in the softmax."""
    label_smoothing: Fraction = 0.0
    """The share of the softmax target spread over all identities."""

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.batch % self.per_identity:
            raise ValueError(f"per_identity {self.per_identity} does not divide batch {self.batch}")
        if not (self.softmax or self.triplet):
            raise ValueError("softmax and triplet are both 0, which leaves no loss")
        return self
