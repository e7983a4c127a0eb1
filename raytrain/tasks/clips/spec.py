from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raytrain.recipe.fields import Count
from raytrain.recipe.task_spec import TaskSpec


class ClipSpec(TaskSpec):
    kind: Literal["rgb", "flow", "spectrogram", "vectors"] = "rgb"
    """What the data holds. Colours are changed only in `rgb`, and a spectrogram is not moved either."""
    clip: Annotated[Count, Field(le=4096)] = 8
    """The frames in a clip."""
    stride: Count = 4
    """Only one frame in this many is used."""
    sampler: Literal["rand_clips", "iterative", "rand_frames"] = "rand_clips"
    """Clips at random places without overlap, one after another, or of random frames in their order."""
    clips: Annotated[Count, Field(le=4096)] = 1
    """For the two random samplers: how many a video gives in each pass."""
    gap: int = 0
    """For `iterative`: frames between clips. Below 0 they overlap."""
    short: Literal["compromise", "abort", "report"] = "compromise"
    """A video with too few frames repeats some, or is refused: at once, or with a list of all such videos."""

    @property
    def uses_encoder(self) -> bool:
        return self.kind != "vectors"

    @model_validator(mode="after")
    def _clips_advance(self) -> Self:
        if self.clip + self.gap < 1:
            raise ValueError(f"gap {self.gap} must be above -{self.clip}, or the clips would not advance")
        return self
