"""Patches as an input: from stored ones to the networks' input, with each one's true position and angle."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from raytrain.data.batch import Batch
from raytrain.data.fields import Field
from raytrain.data.labels.keypoints import BACKGROUND
from raytrain.encoders.base import Encoder
from raytrain.inputs.base import Augment, Input
from raytrain.plan.samplers import TABLE_ROWS, Sampler
from raytrain.plan.seeds import Indices, key_of
from raytrain.tasks.local_features.networks import crop
from raytrain.tasks.local_features.quadruples import Quadruples
from raytrain.tasks.local_features.spec import LocalFeaturesSpec

_DRAWS_PER_PATCH = 5
_WARPED_PHOTOS = ("photos", "textures")
_SCORED_QUADRUPLES, _MAX_VISITS_SCORED = 12_800, 3


class PatchInput(Input):
    """A sample is a quadruple of grey patches, or as many of them as the subtask looks at."""

    kind = "patches"
    spec: LocalFeaturesSpec

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.spec.size, 1)

    def sampler(self, table: pa.Table, key: int) -> Sampler:
        is_pair = self.spec.compares_batch or self.spec.subtask in ("ori", "kp")
        return Quadruples(table, 4 if self.spec.uses_background else 2 if is_pair else 3, key)

    def epoch_length(self, table: pa.Table) -> int:
        return self.sampler(table, 0).item_count

    def eval_rows(self, table: pa.Table) -> Indices:
        if "slot" in table.column_names:
            return np.asarray(np.argsort(table["slot"].to_numpy()).reshape(-1, 4))
        scores_detector = self.spec.uses_background and BACKGROUND in table["point"].to_numpy()
        fixed = Quadruples(table, 4 if scores_detector else 3, key_of(self.spec.data.split_seed, "scored"))
        return fixed.rows(np.arange(min(_SCORED_QUADRUPLES, _MAX_VISITS_SCORED * fixed.item_count)))

    def normalizer(self, encoder: Encoder) -> nn.Module:
        return AsFloats()

    def eval_transform(self, encoder: Encoder, device: torch.device) -> Callable[[Batch], Batch]:
        normalize = super().eval_transform(encoder, device)
        return lambda batch: normalize(with_truth(self.spec, batch, training=False))

    def train_transform(self, encoder: Encoder, fields: Mapping[str, Field], device: torch.device) -> Augment:
        return lambda batch, _: jittered(self.spec, with_truth(self.spec, batch, training=True))


class AsFloats(nn.Module):
    def forward(self, patches: Tensor) -> Tensor:
        return patches.flatten(0, -4).movedim(-1, 1).float()


def with_truth(spec: LocalFeaturesSpec, batch: Batch, training: bool) -> Batch:
    """A wide patch is turned by a random angle or, in validation, by one that its row fixes."""
    angles = batch["angle"] * (spec.stored_angle == "detector")
    patches, offsets = batch["image"][..., None], batch["offset"]
    frames = _frames(spec, batch) if spec.is_keynet and "kp" in spec.used else None
    if spec.rotation:
        shares = _draws(batch)[..., 0] if training else (batch[TABLE_ROWS].double() * 0.6180339887 % 1).float()
        turns = 2 * math.pi * shares
        cos, sin = turns.cos(), turns.sin()
        turned = crop(AsFloats()(patches), spec.size[0], 0.5**0.5, None, torch.stack([cos, sin], -1).flatten(0, 1))
        patches, angles = turned.view(*angles.shape, *spec.size, 1), angles - turns
        offsets = torch.stack(
            [cos * offsets[..., 0] + sin * offsets[..., 1], cos * offsets[..., 1] - sin * offsets[..., 0]], -1
        )
        frames = None if frames is None else frames @ _similarities(turns, 0.5**0.5, torch.zeros_like(offsets))
    warp = {} if frames is None else {"warp": _adjugate(frames[:, 1]) @ frames[:, 0]}
    return batch | {"image": patches, "offset": offsets, "angle": angles} | warp


def _frames(spec: LocalFeaturesSpec, batch: Batch) -> Tensor:
    """From each stored patch to coordinates that all views of its point share.

    Warped photos have the exact map. Otherwise the keypoints' positions and angles give one that holds near the centre.
    """
    if spec.data.format in _WARPED_PHOTOS:
        return batch["map"].unflatten(-1, (3, 3))
    shrink = 0.5 ** (0.5 * spec.rotation)
    return _adjugate(_similarities(batch["angle"], shrink, shrink * batch["offset"]))


def _similarities(angles: Tensor, scale: float, shifts: Tensor) -> Tensor:
    cos, sin, (x, y), zeros = scale * angles.cos(), scale * angles.sin(), shifts.unbind(-1), torch.zeros_like(angles)
    return torch.stack([cos, -sin, x, sin, cos, y, zeros, zeros, zeros + 1], -1).unflatten(-1, (3, 3))


def _adjugate(matrices: Tensor) -> Tensor:
    """The inverse of a homography, up to its scale. `torch.inverse` would need a host sync."""
    return torch.linalg.cross(matrices.roll(-1, -2), matrices.roll(-2, -2)).mT


def jittered(spec: LocalFeaturesSpec, batch: Batch) -> Batch:
    """Errs in the position, angle and size that the descriptor is told, as a detector would."""
    _, across, down, turn, zoom = (2 * _draws(batch) - 1).unbind(-1)
    (least, most), shift = spec.augment.scale, spec.augment.shift
    return batch | {
        "image": AsFloats()(batch["image"]),
        "error": torch.stack([shift[1] * across, shift[0] * down], -1),
        "angle": batch["angle"] + math.radians(spec.augment.rotate) * turn,
        "zoom": least * (math.log(most / least) * (zoom + 1) / 2).exp(),
    }


def _draws(batch: Batch) -> Tensor:
    count, per_sample = batch["angle"].shape
    return batch["draws"][:, : per_sample * _DRAWS_PER_PATCH].reshape(count, per_sample, _DRAWS_PER_PATCH)
