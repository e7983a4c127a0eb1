from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raytrain.recipe.fields import BelowOne, Count, Fraction, Section, Size
from raytrain.recipe.task_spec import AUTO_FLIP, Augment, Data
from raytrain.tasks.clips.spec import ClipSpec

Fusion = Literal["avg", "last"]


class Stream(Section):
    data: Data
    """Its videos are joined with the task's own by name."""
    kind: Literal["rgb", "flow", "spectrogram", "vectors"] = "rgb"
    """What it holds."""
    project: Count | None = None
    """As the task's own."""
    early_fusion: Fusion | None = None
    """As the task's own."""


class LstmSpec(Section):
    hidden: Count = 256
    """Its width."""
    layers: Count = 1
    """How many are stacked."""
    pooling: Literal["avg", "last", "state", "reshape"] = "avg"
    """Of its outputs. `state` is the last one without dropout, and `reshape` puts a loss on every frame."""


class VideoSpec(ClipSpec):
    default_augment = Augment(flip=AUTO_FLIP, scale=(1.0, 1.4), shift=0.08, brightness=0.1, contrast=0.2)

    size: Size = (120, 160)
    batch: Count = 8
    streams: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Stream] = Field(default_factory=dict)
    """Further streams by name, each with `data`, `kind`, `project` and `early_fusion`."""
    normalize: bool = True
    """Apply a layer norm to each frame's features. LRCN has none."""
    project: Count | None = None
    """A linear layer to this width on each frame's features."""
    early_fusion: Fusion | None = None
    """Make one vector of a clip's frames before the classifier."""
    input_fusion: Literal["concat", "avg", "maximum", "ibias", "state"] = "concat"
    """How streams are joined. With `ibias` the others become first steps, and with `state` the LSTM's first state."""
    classifier: Literal["attention", "fc", "lstm"] = "attention"
    """`attention` is a transformer layer over the frames, and `fc` a linear layer on each."""
    late_fusion: Fusion = "avg"
    """For `fc`: how the frames' logits become the clip's."""
    lstm: LstmSpec = Field(default_factory=LstmSpec)
    dropout: BelowOne = 0.3
    """Before the last layer."""
    label_smoothing: Fraction = 0.1
    """The share of the target spread over all classes."""
    eval_clips: Count | Literal["all"] = 3
    """How many evenly spread clips score a video; `all` takes one after another, `gap` apart."""
    eval_crops: Literal[1, 2, 5, 10] = 1
    """The centre; with its mirror; with the four corners of `crop`; or those five and their mirrors."""
    clip_fusion: Literal["avg", "last", "probabilities"] = "avg"
    """How the clips' logits become the video's."""

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.classifier == "lstm" and (self.clip == 1 or self.early_fusion):
            raise ValueError("the classifier lstm needs a clip of several frames, without early_fusion")
        if self.streams and self.input_fusion == "state" and (self.classifier != "lstm" or len(self.streams) > 1):
            raise ValueError("input_fusion: state needs the classifier lstm and one further stream")
        if self.kind == "vectors" and any(each.kind != "vectors" for each in self.streams.values()):
            raise ValueError("make a stream of pictures the task's own data, and the vectors one of its streams")
        if self.eval_crops > 2 and not self.crop:
            raise ValueError(f"eval_crops: {self.eval_crops} needs a crop that is smaller than size")
        return self
