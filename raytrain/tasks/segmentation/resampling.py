"""From the model's maps of probabilities to an image's own pixels, for validation and prediction alike."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from raytrain.data.canvas import Canvas

_VALUES_PER_STRIP = 1 << 23


def strips(probabilities: Tensor, canvas: Canvas, frame: tuple[int, int]) -> Iterator[tuple[slice, Tensor]]:
    """Rows of the image, with their C x rows x width probabilities. A large photo would fill the memory."""
    rows, columns = canvas.window(frame)
    tall = _resized(probabilities[:, rows, columns], frame[0], columns.stop - columns.start)
    step = max(1, _VALUES_PER_STRIP // (len(probabilities) * frame[1]))
    for top in range(0, frame[0], step):
        strip = tall[:, top : top + step]
        yield slice(top, top + step), _resized(strip, strip.shape[1], frame[1])


def _resized(maps: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(maps[None], (height, width), mode="bilinear")[0]
