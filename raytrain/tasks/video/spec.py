from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raytrain.inputs.clips.spec import ClipSpec
from raytrain.recipe.fields import BelowOne, Count, Fraction, Section, Size
from raytrain.recipe.input_spec import AUTO_FLIP, Augment
from raytrain.recipe.task_spec import Data, Defaults

Fusion = Literal["avg", "last"]


class Stream(Section):
    data: Data
    """The stream's dataset. Its videos are matched to the task's by name."""
    kind: Literal["rgb", "flow", "spectrogram", "vectors"] = "rgb"
    """What the stream holds."""
    project: Count | None = None
    """As the task's `project`, for this stream."""
    early_fusion: Fusion | None = None
    """As the task's `early_fusion`, for this stream."""


class LstmSpec(Section):
    hidden: Count = 256
    """The LSTM's hidden size."""
    layers: Count = 1
    """The number of LSTM layers."""
    pooling: Literal["avg", "last", "state", "reshape"] = "avg"
    """How its outputs are pooled. `state` is the last one without dropout; `reshape` puts a loss on every frame."""


class VideoSpec(ClipSpec):
    defaults = Defaults(120 * 160, batch=16, epochs=4, lr=1e-3, frozen_below=2000)
    default_augment = Augment(flip=AUTO_FLIP, scale=(1.0, 1.4), shift=0.08, brightness=0.1, contrast=0.2)

    size: Size = (120, 160)
    batch: Count = 8
    clip: Annotated[Count, Field(le=4096)] = 4
    stride: Count = 8
    streams: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Stream] = Field(default_factory=dict)
    """Further streams by name, each with `data`, `kind`, `project` and `early_fusion`."""
    normalize: bool = True
    """Apply a layer norm to each frame's features. LRCN has none."""
    project: Count | None = None
    """Project each frame's features to this size with a linear layer."""
    early_fusion: Fusion | None = None
    """Pool a clip's frames into one vector before the classifier."""
    input_fusion: Literal["concat", "avg", "maximum", "ibias", "state"] = "concat"
    """How streams are fused. With `ibias` the others become first steps, and with `state` the LSTM's initial state."""
    classifier: Literal["attention", "fc", "lstm"] = "attention"
    """`attention` is a transformer layer over the frames, and `fc` a linear layer on each."""
    late_fusion: Fusion = "avg"
    """For `fc`: how the frames' logits become the clip's."""
    lstm: LstmSpec = Field(default_factory=LstmSpec)
    dropout: BelowOne = 0.3
    """Dropout before the last layer."""
    label_smoothing: Fraction = 0.1
    """The fraction of the target that is spread over all classes."""
    eval_clips: Count | Literal["all"] = 3
    """How many evenly spaced clips a video is evaluated on; `all` takes consecutive clips, `gap` apart."""
    eval_crops: Literal[1, 2, 5, 10] = 1
    """Test-time crops: the centre; plus its flip; plus the four corners of `crop`; or those five and their flips."""
    clip_fusion: Literal["avg", "last", "probabilities"] = "avg"
    """How the clips' logits become the video's."""

    def defaults_for(self, dataset: Any, is_frozen: bool) -> Defaults:
        return replace(self.defaults, epochs=20) if is_frozen else self.defaults

    @property
    def other_streams(self) -> dict[str, Stream]:
        return {f"streams.{name}": stream for name, stream in self.streams.items()}

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.classifier == "lstm" and (self.clip == 1 or self.early_fusion):
            raise ValueError("the classifier lstm needs a clip of several frames, without early_fusion")
        if self.streams and self.input_fusion == "state" and (self.classifier != "lstm" or len(self.streams) > 1):
            raise ValueError("input_fusion: state needs the classifier lstm and one further stream")
        if self.kind == "vectors" and any(stream.kind != "vectors" for stream in self.streams.values()):
            raise ValueError("make a stream of pictures the task's own data, and the vectors one of its streams")
        if self.eval_crops > 2 and not self.crop:
            raise ValueError(f"eval_crops: {self.eval_crops} needs a crop that is smaller than size")
        return self
