import math

from torch import Tensor, nn

from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError
from raytrain.tasks.classification.spec import ClassificationSpec
from raytrain.tasks.layers import trunc_normal_init


class Pooled(nn.Module):
    def __init__(self, spec: ClassificationSpec, features: Features, classes: int) -> None:
        super().__init__()
        channels, is_ours = features.channels[-1], spec.head == "pooled"
        # The scale of the last map differs widely among encoders.
        self.norm = nn.LayerNorm(channels) if is_ours else nn.Identity()
        self.dropout = nn.Dropout(spec.dropout or 0)
        self.linear = nn.Linear(channels, classes) if is_ours else _last_layer(channels, classes)

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        return {"logits": self.linear(self.dropout(self.norm(maps.pooled)))}


class Flattened(nn.Module):
    """Narrows the last map and keeps every cell of it, so it knows where things are, and takes one input size."""

    def __init__(self, spec: ClassificationSpec, features: Features, classes: int) -> None:
        super().__init__()
        rows, columns = (math.ceil(side / features.strides[-1]) for side in spec.crop or spec.size)
        channels, is_high_res = features.channels[-1], spec.head == "high_res"
        self.drops_border, self.scale = is_high_res and spec.drop_border, 1.0 if is_high_res else spec.input_scale
        width = spec.width or (30 if is_high_res else 100)
        if is_high_res:
            convs = [nn.Conv2d(channels, width, spec.kernel)]
            rows, columns = (
                rows - spec.kernel + 1 - 2 * spec.drop_border,
                columns - spec.kernel + 1 - 3 * spec.drop_border,
            )
        else:
            convs = [nn.Conv2d(width if layer else channels, width, 1) for layer in range(spec.depth)]
        if min(rows, columns) < 1:
            raise InputError(f"size {list(spec.size)} leaves the head {spec.head} no cells; raise it")
        for conv in convs:
            trunc_normal_init(conv, math.sqrt(2 / conv.weight[0].numel()) if is_high_res else 0.05)
        self.convs = nn.ModuleList(convs)
        self.dropout = nn.Dropout(0.5 if spec.dropout is None else spec.dropout)
        self.linear = _last_layer(rows * columns * width, classes)

    def forward(self, maps: list[Tensor]) -> dict[str, Tensor]:
        values = self.scale * (maps[-1][:, :, 1:-1, 1:-2] if self.drops_border else maps[-1])
        for conv in self.convs:
            values = conv(values).relu()
        return {"logits": self.linear(self.dropout(values.permute(0, 2, 3, 1).flatten(1)))}


def _last_layer(inputs: int, classes: int) -> nn.Module:
    return trunc_normal_init(nn.Linear(inputs, classes), math.sqrt(1 / inputs))
