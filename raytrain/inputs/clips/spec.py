from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raytrain.recipe.fields import Count
from raytrain.recipe.task_spec import TaskSpec


class ClipSpec(TaskSpec):
    kind: Literal["rgb", "flow", "spectrogram", "vectors"] = "rgb"
    """What the data holds. Only `rgb` gets colour jitter, and a spectrogram gets no augmentation."""
    clip: Annotated[Count, Field(le=4096)] = 8
    """The number of frames in a clip."""
    stride: Count = 4
    """The temporal stride: one frame in this many is used."""
    sampler: Literal["rand_clips", "iterative", "rand_frames"] = "rand_clips"
    """Clips at random positions without overlap, consecutive clips, or clips of random frames in time order."""
    clips: Annotated[Count, Field(le=4096)] = 1
    """For the two random samplers: clips per video per epoch."""
    gap: int = 0
    """For `iterative`: frames between clips. Below 0 they overlap."""
    short: Literal["compromise", "abort", "report"] = "compromise"
    """For a video with too few frames: repeat some, fail at once, or fail with a list of all such videos."""

    @property
    def uses_encoder(self) -> bool:
        return self.kind != "vectors"

    @property
    def other_streams(self) -> dict[str, Any]:
        """By their columns in the table, each with `data` and `kind`."""
        return {}

    @model_validator(mode="after")
    def _clips_advance(self) -> Self:
        if self.clip + self.gap < 1:
            raise ValueError(f"gap {self.gap} must be above -{self.clip}, or the clips would not advance")
        return self
