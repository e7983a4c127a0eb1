"""Loss weights that lift the classes with few pixels."""

import contextlib

import numpy as np

from raytrain.data import samples
from raytrain.data.decoders import IGNORE, UNREADABLE, Decoder, context_of
from raytrain.data.samples import Dataset
from raytrain.host import on_all_cores

BIAS_TAKEN_BACK = 0.5
"""A weight w multiplies the odds that its class is predicted by w. The loss sees logits that have this share of log w
added already, so the model's own lean only by the rest (Menon et al., 2021)."""
_MASKS_READ = 64
_POWER, _RAREST_SHARE = -0.5, 0.01  # full inverse frequency would buy recall with far more false positives


def balanced_weights(dataset: Dataset, decoder: Decoder, classes: int) -> list[float]:
    """From evenly spread training masks. Their pixels weigh 1 on average."""
    rows = np.unique(np.linspace(0, len(dataset.train) - 1, _MASKS_READ).astype(int))
    columns = (dataset.train[name].take(rows).to_pylist() for name in ("mask", *context_of(decoder, "mask")))

    def pixels_by_class(reference: samples.Reference, *context: object) -> np.ndarray:
        with contextlib.suppress(*UNREADABLE):  # it is reported with all other unreadable files
            mask = decoder(samples.load(dataset.root, reference), *context)
            return np.bincount(mask.ravel(), minlength=IGNORE + 1)[:classes]
        return np.zeros(classes, np.int64)

    pixels = 1 + np.sum(on_all_cores(pixels_by_class, *columns), 0)
    shares = pixels / pixels.sum()
    weights = (shares + _RAREST_SHARE) ** _POWER
    return list((weights / (weights @ shares)).round(4).tolist())
