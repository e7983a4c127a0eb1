import numpy as np
import torch
from torch import Tensor, nn

from raytrain.encoders.base import Maps
from raytrain.tasks.attributes.layout import Layout
from raytrain.tasks.attributes.spec import AttributesSpec

_PADDING_LOGIT = -1e4


class AttributeHead(nn.Module):
    """One linear layer for all columns. Categories are padded to the largest, so that one softmax serves them all."""

    scale: Tensor
    offset: Tensor
    padded_rows: Tensor
    is_padding: Tensor
    unpadded_rows: Tensor

    def __init__(self, spec: AttributesSpec, channels: int, outputs: int, layout: Layout) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.dropout = nn.Dropout(spec.dropout)
        self.linear = nn.Linear(channels, outputs)
        nn.init.normal_(self.linear.weight, std=0.01)
        nn.init.zeros_(self.linear.bias)
        self.widths = {group: layout.width(group) for group in layout.groups}
        sizes = np.array([len(column.values) for column in layout.groups.get("categories", ())], np.int64)
        is_value = np.arange(sizes.max(initial=0)) < sizes[:, None]
        scales, offsets = zip(*(column.calibration(spec.balance) for column in layout.columns), strict=True)
        buffers = {
            "scale": np.concatenate(scales).astype(np.float32),
            "offset": np.concatenate(offsets).astype(np.float32),
            "padded_rows": is_value.ravel().cumsum() - 1,
            "is_padding": ~is_value,
            "unpadded_rows": np.flatnonzero(is_value),
        }
        for name, values in buffers.items():  # they follow from the columns, so a warm start must not bring them
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        """The logits of the weighted loss, and standardised numbers: as `raw` in one row, and by group."""
        raw = self.linear(self.dropout(self.norm(maps.pooled))).float()
        return {"raw": raw, **self._grouped(raw)}

    def calibrated(self, raw: Tensor) -> dict[str, Tensor]:
        """`probabilities`, and `numbers` in their own units; each if there are any."""
        groups, probabilities = self._grouped(raw * self.scale + self.offset), []
        if "flags" in groups:
            probabilities.append(groups["flags"].sigmoid())
        if "categories" in groups:
            probabilities.append(groups["categories"].softmax(2).flatten(1).index_select(1, self.unpadded_rows))
        served = {"probabilities": torch.cat(probabilities, 1)} if probabilities else {}
        return served | ({"numbers": groups["numbers"]} if "numbers" in groups else {})

    def _grouped(self, values: Tensor) -> dict[str, Tensor]:
        groups = dict(zip(self.widths, values.split(list(self.widths.values()), 1), strict=True))
        if "categories" in groups:
            padded = groups["categories"].index_select(1, self.padded_rows).unflatten(1, self.is_padding.shape)
            groups["categories"] = padded.masked_fill(self.is_padding, _PADDING_LOGIT)
        return groups
