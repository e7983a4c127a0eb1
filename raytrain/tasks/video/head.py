"""In order: each stream's representation and early fusion, their fusion, the classifier, and late fusion."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.errors import InputError
from raytrain.tasks.clips.lstm import Lstm, projection
from raytrain.tasks.video.spec import VideoSpec

_ATTENTION_WIDTH, _ATTENTION_HEADS = 256, 4


def fused_frames(steps: Tensor, how: str | None) -> Tensor:
    """N x T x D, with T = 1 afterwards unless `how` is None."""
    return steps if how is None else steps.mean(1, keepdim=True) if how == "avg" else steps[:, -1:]


def fused_streams(streams: Sequence[Tensor], how: str) -> Tensor:
    """A stream of one vector per clip is repeated over the frames, and in `concat` it comes first."""
    if how == "ibias":
        return torch.cat([*(fused_frames(stream, "avg") for stream in streams[1:]), streams[0]], 1)
    frames = max(stream.shape[1] for stream in streams)
    repeated = [stream.expand(-1, frames, -1) for stream in sorted(streams, key=lambda stream: stream.shape[1])]
    if how == "concat":
        return torch.cat(repeated, 2)
    return torch.stack(repeated).mean(0) if how == "avg" else torch.stack(repeated).amax(0)


class Attention(nn.Module):
    """Residual self-attention over the frames, with position embeddings. Its last weights start at zero."""

    def __init__(self, width: int, frames: int) -> None:
        super().__init__()
        inner = _ATTENTION_WIDTH
        self.enter, self.places = nn.Linear(width, inner), nn.Parameter(0.5 * torch.randn(frames, inner))
        self.asking = nn.Sequential(nn.LayerNorm(inner), nn.Linear(inner, 3 * inner))
        self.leave = nn.Sequential(nn.LayerNorm(inner), nn.Linear(inner, inner), nn.GELU(), nn.Linear(inner, width))
        nn.init.zeros_(self.leave[-1].get_parameter("weight"))

    def forward(self, steps: Tensor) -> Tensor:
        tokens = self.enter(steps) + self.places[: steps.shape[1]]
        qkv = self.asking(tokens).unflatten(2, (3, _ATTENTION_HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*qkv.unbind()).transpose(1, 2).flatten(2)
        return steps + self.leave(tokens + attended)


class Head(nn.Module):
    def __init__(self, spec: VideoSpec, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.spec = spec
        stream_specs: list[Any] = [spec, *spec.streams.values()]
        self.early_fusions = [stream.early_fusion for stream in stream_specs]
        projected = [stream.project or width for stream, width in zip(stream_specs, widths, strict=True)]
        self.streams = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width) if spec.normalize else nn.Identity(), projection(width, after))
            for width, after in zip(widths, projected, strict=True)
        )
        self.fusion = spec.input_fusion if spec.streams else "concat"
        if self.fusion in ("avg", "maximum", "ibias") and len(set(projected)) > 1:
            raise InputError(f"input_fusion: {self.fusion} needs streams of one width, not {projected}; set project")
        width = sum(projected) if self.fusion == "concat" else projected[0]
        if spec.classifier == "lstm":
            self.lstm = Lstm(width, spec.lstm.hidden, spec.lstm.layers)
            width = spec.lstm.hidden
            self.to_state = projection(projected[-1], width) if self.fusion == "state" else None
        self.attention = (
            Attention(width, spec.clip + len(spec.streams)) if spec.classifier == "attention" else nn.Identity()
        )
        is_plain_state = spec.classifier == "lstm" and spec.lstm.pooling == "state"
        self.dropout = nn.Dropout(0 if is_plain_state else spec.dropout)
        self.linear = nn.Linear(width, classes) if spec.normalize else projection(width, classes, always=True)

    def forward(self, streams: Sequence[Tensor]) -> Tensor:
        """N x steps x classes, where there is one step unless every frame has its own loss."""
        layers = zip(self.streams, streams, self.early_fusions, strict=True)
        streams = [fused_frames(layer(stream).float(), how) for layer, stream, how in layers]
        steps = streams[0] if self.fusion == "state" else fused_streams(streams, self.fusion)
        if self.spec.classifier != "lstm":
            return fused_frames(self.linear(self.dropout(self.attention(steps))).float(), self.spec.late_fusion)
        state = self.to_state and self.lstm.starting_with(self.to_state(streams[1].mean(1)))
        how = {"avg": "avg", "reshape": None}.get(self.spec.lstm.pooling, "last")
        return self.linear(self.dropout(fused_frames(self.lstm(steps, state)[0], how))).float()
