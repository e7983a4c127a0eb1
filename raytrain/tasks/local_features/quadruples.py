"""Which patches are stored, and which of them go together."""

import numpy as np
import pyarrow as pa

from raytrain.data.labels import keypoints
from raytrain.data.labels.keypoints import BACKGROUND, REACH
from raytrain.data.samples import array_column, array_of
from raytrain.errors import InputError
from raytrain.plan.samplers import Groups
from raytrain.plan.seeds import Indices, key_of, mix, permute, uniform

_LARGEST_SHIFT = 0.2


def patch_table(samples: pa.Table, is_wide: bool, seed: int) -> pa.Table:
    """A patch lies off its point by a random `offset`, in patch units. Wide ones leave room to be turned."""
    places, points, is_cell = (
        array_of(samples, "keypoint"),
        samples["point"].to_numpy(),
        samples["cell"].to_numpy() >= 0,
    )
    offsets = _LARGEST_SHIFT * (2 * uniform(key_of(seed, "shift"), np.arange(2 * len(places))).reshape(-1, 2) - 1)
    offsets *= ((points != BACKGROUND) & ~is_cell)[:, None]
    centres, views = (
        np.column_stack([places[:, :2] - REACH * places[:, 2:3] * offsets, places[:, 2]]),
        array_of(samples, "view"),
    )
    plain, wide = (views.reshape(-1, 3, 3) @ keypoints.patch_maps(centres, REACH * zoom) for zoom in (1, 2**0.5))
    kept = is_cell | keypoints.are_inside(wide, array_of(samples, "frame"))
    _, which, sightings = np.unique(np.where(kept, points, BACKGROUND), return_inverse=True, return_counts=True)
    kept &= (sightings[which] > 1) | (points == BACKGROUND) | ("slot" in samples.column_names)
    table = samples.drop_columns(["frame", "keypoint", "view"]).append_column("angle", [places[:, 3]])
    for name, values in (("map", wide if is_wide else plain), ("offset", offsets)):
        table = table.append_column(name, array_column(values))
    return table.filter(kept)


class Quadruples:
    """Every point once per epoch, in two of its views, with another point and a place without one; all drawn afresh."""

    unit = 1

    def __init__(self, table: pa.Table, per_sample: int, key: int) -> None:
        points, self.per_sample, self.key = table["point"].to_numpy(), per_sample, key
        self.sighted, self.background = np.flatnonzero(points != BACKGROUND), np.flatnonzero(points == BACKGROUND)
        self.views = Groups(np.unique(points[self.sighted], return_inverse=True)[1])
        self.item_count = len(self.views.counts)
        if self.item_count < 2:
            raise InputError(
                f"{self.item_count} points have two views with room for a patch; add photos, or lower least_scale"
            )

    def items(self, positions: Indices) -> Indices:
        epochs, index = np.divmod(positions, self.item_count)
        return permute(index, self.item_count, mix(self.key, 2 * epochs))

    def rows(self, positions: Indices) -> Indices:
        point, keys, zeros = self.items(positions), mix(self.key, 2 * positions + 1), np.zeros_like(positions)
        other = (point + 1 + (uniform(keys, 0) * (self.item_count - 1)).astype(int)) % self.item_count
        views = [(point, zeros, keys), (point, zeros + 1, keys), (other, zeros, mix(keys, 1))][: self.per_sample]
        rows = [self.sighted[self.views.rows(*view)] for view in views]
        if self.per_sample == 4:
            rows.append(self.background[(uniform(keys, 2) * len(self.background)).astype(int)])
        return np.stack(rows, 1)
