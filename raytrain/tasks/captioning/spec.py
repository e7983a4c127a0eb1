from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from raytrain.inputs.clips.spec import ClipSpec
from raytrain.recipe.fields import BelowOne, Count, Fraction, Location
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.task_spec import Defaults


class CaptioningSpec(ClipSpec):
    defaults = Defaults(224 * 224, epochs=4, encoder_rate=0.3, frozen_below=10_000)
    default_augment = Augment(scale=(1.0, 1.2), shift=0.05)  # no mirror, since captions say left and right

    clip: Annotated[Count, Field(le=4096)] = 1
    sampler: Literal["rand_clips", "iterative", "rand_frames"] = "rand_frames"
    frames: Literal["avg", "lstm"] = "avg"
    """How a clip's frames become one vector: their mean, or an LSTM's last output."""
    conditioning: Literal["input_concat", "state_bias", "input_bias"] = "input_concat"
    """That vector is concatenated to every word embedding, is the LSTM's initial state, or is an extra first step."""
    hidden: Count = 256
    """The LSTM's hidden size."""
    layers: Count = 1
    """The number of LSTM layers."""
    word_width: Count = 256
    """The size of the learned word embeddings."""
    word_vectors: Location | None = None
    """Pretrained, frozen word embeddings to use instead: a file of `word v1 v2 ...` lines, such as GloVe's."""
    missing_vectors: Literal["random", "refuse"] = "random"
    """For a word that this file lacks: random values, uniform within the file's range, or an error."""
    rare: Annotated[int, Field(ge=0)] = 5
    """Words seen this often or less become UNK."""
    replace: dict[str, str] = Field(default_factory=dict)
    """Words to replace, such as `{colour: color}`."""
    longest: Annotated[Count, Field(le=1000)] = 50
    """Training captions are truncated to this many words. Decoding stops at the 99th percentile of their lengths."""
    beam: Annotated[Count, Field(le=100)] = 3
    """The beam width; 1 is greedy decoding."""
    dropout: BelowOne = 0.4
    """Dropout on the LSTM's inputs and outputs."""
    label_smoothing: Fraction = 0.0
    """The fraction of the target that is spread over all words."""

    def defaults_for(self, dataset: Any, is_frozen: bool) -> Defaults:
        defaults = replace(self.defaults, epochs=10, batch=64) if is_frozen else self.defaults
        if "captions" not in dataset.train.column_names:
            return defaults
        per_sample = dataset.train["captions"].combine_chunks().value_lengths().to_numpy().mean()
        return replace(defaults, epochs=defaults.epochs * float(per_sample))  # an epoch takes every caption

    @property
    def frozen_modules(self) -> dict[str, bool]:
        return {"embedding": False} if self.word_vectors else {}
