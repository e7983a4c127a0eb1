"""The further images that mosaic, mixup and CutMix put into a sample. They too follow from the position alone."""

import enum

import numpy as np

from raytrain.plan.samplers import Groups, Sampler
from raytrain.plan.seeds import Indices, mix, uniform
from raytrain.recipe.input_spec import Augment

MIX_KIND, MIX_DRAWS = "mix kind", "mix draws"
"""In a batch: each sample's `MixKind`, and the uniform draws that lay its images out."""
_LAYOUT_DRAWS = 10


class MixKind(enum.IntEnum):
    MOSAIC = 0
    MIXUP = 1
    CUTMIX = 2
    NONE = 3


_PARTNERS_OF_KIND = np.array([3, 1, 1, 0])


class PartnerSampler:
    """Each sample's own row, and then its partners'. An unused place repeats the own row, which is decoded once."""

    def __init__(self, sampler: Sampler, spec: Augment, groups: Indices, key: int) -> None:
        """Partners are from the sample's own group."""
        self.sampler, self.key, self.groups, self.rows_of = sampler, key, groups, Groups(groups)
        self.unit, self.item_count, self.items = sampler.unit, sampler.item_count, sampler.items
        self._chances = np.cumsum([spec.mosaic, spec.mixup, spec.cutmix])
        self._places = np.arange(3 if spec.mosaic else 1)

    def rows(self, positions: Indices) -> Indices:
        own = self.sampler.rows(positions)[:, None]
        groups = self.groups[own]
        places = uniform(mix(self.key + 1, positions)[:, None], self._places) * self.rows_of.counts[groups]
        partners = self.rows_of.sorted_rows[self.rows_of.starts[groups] + places.astype(np.int64)]
        is_used = self._places < _PARTNERS_OF_KIND[self._kinds(positions), None]
        return np.hstack([own, np.where(is_used, partners, own)])

    def targets(self, positions: Indices) -> dict[str, np.ndarray]:
        draws = uniform(mix(self.key + 2, positions)[:, None], np.arange(_LAYOUT_DRAWS))
        return {MIX_KIND: self._kinds(positions), MIX_DRAWS: draws.astype(np.float32)}

    def _kinds(self, positions: Indices) -> Indices:
        return np.searchsorted(self._chances, uniform(self.key, positions), "right")
