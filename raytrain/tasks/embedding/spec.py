from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raytrain.recipe.fields import Amount, Count, Fraction, Positive, Size
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Defaults, TaskSpec


class EmbeddingSpec(TaskSpec):
    leads_input = True
    why_one_dataset = "the identities, cameras and galleries of different datasets must not be mixed"
    defaults = Defaults(128 * 64, batch=64, epochs=3, lr=1.2e-2)
    default_augment = Augment(flip=AUTO_FLIP, shift=0.05)

    size: Size = (128, 64)
    batch: Count = 64
    per_identity: Count = 2
    """K in P x K sampling: images per identity in a batch, which then holds `batch / K` identities."""
    false_alarms: Annotated[int, Field(ge=0)] = 0
    """Images of no identity per batch. They have a negative label, and are used only as negatives."""
    pooling: Literal["average", "max", "both"] = "both"
    """The global pooling of the encoder's last feature map; `both` adds the two."""
    dim: Count | None = None
    """The embedding size; by default the encoder's number of channels."""
    neck: bool = True
    """Batch norm before the L2 normalisation (BNNeck)."""
    softmax: Amount = 1.0
    """The weight of the cosine softmax loss."""
    triplet: Amount = 1.0
    """The weight of the batch-hard, soft-margin triplet loss."""
    magnet: Amount = 0.0
    """The weight of the magnet loss."""
    scale: Positive | Literal["learned"] = 16.0
    """Multiplies the cosines in the softmax. `learned` is the softplus of a parameter `scale` that starts at 0."""
    label_smoothing: Fraction = 0.0
    """The fraction of the softmax target that is spread over all identities."""
    galleries: Annotated[Count, Field(le=1000)] = 10
    """How many random galleries of one image per identity the `cmc` metrics are averaged over."""
    rerank: bool = False
    """Also score with k-reciprocal re-ranking, as `rerank_rank1` and `rerank_map`."""

    def defaults_for(self, dataset: Any, is_frozen: bool) -> Defaults:
        if self.false_alarms or "label" not in dataset.train.column_names:
            return replace(self.defaults, max_batch=self.batch)
        trained_on = int(0.8 * len(dataset.train["label"].unique()))  # some identities are held out
        return replace(self.defaults, max_batch=self.per_identity * max(2, trained_on))

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        places = self.batch - self.false_alarms
        if places < self.per_identity or places % self.per_identity:
            less = f" less false_alarms {self.false_alarms}" if self.false_alarms else ""
            raise ValueError(f"per_identity {self.per_identity} does not divide batch {self.batch}{less}")
        if not (self.softmax or self.triplet or self.magnet):
            raise ValueError("softmax, triplet and magnet are all 0, which leaves no loss")
        if self.false_alarms and self.mining.is_on:
            raise ValueError("mining chooses whole identities, so it leaves no places for false_alarms")
        return self
