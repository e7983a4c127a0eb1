"""From a batch of clips to the encoder's batch of frames."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raytrain.data.augment import Augmenter, Normalizer
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.task_spec import TaskSpec

_NO_COLOUR = {"brightness": 0, "contrast": 0, "saturation": (0, 0), "hue": 0, "erase": 0}


def as_flow(across: Tensor, down: Tensor) -> Tensor:
    """LRCN's picture of flow: x and y about 128, and their length."""
    x, y = across[..., 0], down[..., 1]
    length = torch.hypot(x - 128.0, y - 128.0).clamp(max=127) + 128
    return torch.stack([x, y, length.to(x.dtype)], -1)


class Crops(nn.Module):
    """N clips become N x crops x frames images: the centre, then its mirror or the corners, then all their mirrors."""

    def __init__(self, normalizer: Normalizer, count: int, is_flow: Sequence[bool]) -> None:
        """`is_flow` is of each frame of a clip."""
        super().__init__()
        self.normalizer, self.count, self.frames = normalizer, count, len(is_flow)
        self.register_buffer(
            "is_flow_x", torch.tensor(is_flow)[:, None, None, None] & torch.tensor([True, False, False]), False
        )

    def forward(self, clips: Tensor) -> Tensor:
        clips = clips.reshape(-1, self.frames, *clips.shape[-3:])
        if self.count > 1:
            height, width = self.normalizer.centre or clips.shape[2:4]
            below, beside = clips.shape[2] - height, clips.shape[3] - width
            corners = [(0, 0), (0, beside), (below, 0), (below, beside)] if self.count > 2 else []
            places = [(below // 2, beside // 2), *corners]
            views = [clips[:, :, top : top + height, left : left + width] for top, left in places]
            mirrors = [torch.where(self.is_flow_x, 255 - view, view).flip(3) for view in views if self.count % 2 == 0]  # type: ignore[arg-type]
            clips = torch.stack(views + mirrors, 1)
        return self.normalizer(clips.flatten(0, -4))


class ClipAugmenter:
    """All of a clip's frames, in every stream, get the one crop, mirror and colour of its draws."""

    def __init__(self, spec: TaskSpec, kinds: Sequence[str], normalizer: Normalizer, device: torch.device) -> None:
        changes = {"rgb": spec.augment, "flow": spec.augment.model_copy(update=_NO_COLOUR), "spectrogram": Augment()}
        self.kinds, self.normalizer = kinds, normalizer
        self.augmenters = [
            Augmenter(spec.model_copy(update={"augment": changes[kind]}), {}, normalizer, device) for kind in kinds
        ]

    def __call__(self, images: Tensor, clip_draws: Tensor, resolution: float) -> Tensor:
        streams = []
        for kind, augment, clips in zip(self.kinds, self.augmenters, images.chunk(len(self.kinds), 1), strict=True):
            draws = clip_draws.repeat_interleave(clips.shape[1], 0)
            draws = torch.full_like(draws, 0.5) if kind == "spectrogram" else draws
            changed = augment({"image": clips.flatten(0, 1), "draws": draws}, resolution)
            frames = changed["image"]
            if kind == "flow":  # in a mirror, what moved left moves right
                turned = (255 - 2 * self.normalizer.mean[0]) * self.normalizer.gain[0] - frames[:, 0]
                frames[:, 0] = torch.where(changed["mirrored"][:, None, None], turned, frames[:, 0])
            streams.append(frames.unflatten(0, clips.shape[:2]))
        frames = (streams[0] if len(streams) == 1 else torch.cat(streams, 1)).flatten(0, 1)
        return frames.contiguous(memory_format=torch.channels_last)
