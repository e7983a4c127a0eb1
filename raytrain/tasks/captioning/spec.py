from typing import Annotated, Literal

from pydantic import Field

from raytrain.recipe.fields import BelowOne, Count, Fraction, Location
from raytrain.recipe.task_spec import Augment
from raytrain.tasks.clips.spec import ClipSpec


class CaptioningSpec(ClipSpec):
    default_augment = Augment(scale=(1.0, 1.2), shift=0.05)  # no mirror, since captions say left and right

    clip: Annotated[Count, Field(le=4096)] = 1
    sampler: Literal["rand_clips", "iterative", "rand_frames"] = "rand_frames"
    frames: Literal["avg", "lstm"] = "avg"
    """How a clip's frames become one vector: their mean, or an LSTM's last output."""
    conditioning: Literal["input_concat", "state_bias", "input_bias"] = "input_concat"
    """That vector is joined to every word, is the first state, or is an extra first step."""
    hidden: Count = 256
    """The LSTM's width."""
    layers: Count = 1
    """How many are stacked."""
    word_width: Count = 256
    """Of the learned word vectors."""
    word_vectors: Location | None = None
    """A file of `word v1 v2 ...` lines, such as GloVe's, to use unchanged in their place."""
    missing_vectors: Literal["random", "refuse"] = "random"
    """For a word that the file lacks: uniform values within its range, or an error."""
    rare: Annotated[int, Field(ge=0)] = 5
    """Words seen this often or less are unknown."""
    replace: dict[str, str] = Field(default_factory=dict)
    """Words to replace, such as `{colour: color}`."""
    longest: Annotated[Count, Field(le=1000)] = 50
    """Training captions are cut to this many words. None is written longer than 99% of them are."""
    beam: Annotated[Count, Field(le=100)] = 3
    """How many beginnings decoding keeps; 1 is greedy."""
    dropout: BelowOne = 0.4
    """On what enters and leaves the LSTM."""
    label_smoothing: Fraction = 0.0
    """The share of the target spread over all words."""
