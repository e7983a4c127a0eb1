"""From stored patches to the networks' input, with each patch's true position and angle."""

import math

import torch
from torch import Tensor, nn

from raytrain.data.batch import Batch
from raytrain.tasks.local_features.networks import crop
from raytrain.tasks.local_features.spec import LocalFeaturesSpec

_DRAWS_PER_PATCH = 5


class AsFloats(nn.Module):
    def forward(self, patches: Tensor) -> Tensor:
        return patches.flatten(0, -4).movedim(-1, 1).float()


def with_truth(spec: LocalFeaturesSpec, batch: Batch) -> Batch:
    """A wide patch is turned by a random angle or, in validation, by one that its row fixes."""
    angles = batch["angle"] * (spec.stored_angle == "detector")
    patches, offsets = batch["image"][..., None], batch["offset"]
    if spec.rotation:
        turns = (
            2
            * math.pi
            * (_draws(batch)[..., 0] if "draws" in batch else (batch["members"].double() * 0.6180339887 % 1).float())
        )
        cos, sin = turns.cos(), turns.sin()
        turned = crop(AsFloats()(patches), spec.size[0], 0.5**0.5, None, torch.stack([cos, sin], -1).flatten(0, 1))
        patches, angles = turned.view(*angles.shape, *spec.size, 1), angles - turns
        offsets = torch.stack(
            [cos * offsets[..., 0] + sin * offsets[..., 1], cos * offsets[..., 1] - sin * offsets[..., 0]], -1
        )
    return batch | {"image": patches, "offset": offsets, "angle": angles}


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
    count, members = batch["angle"].shape
    return batch["draws"][:, : members * _DRAWS_PER_PATCH].reshape(count, members, _DRAWS_PER_PATCH)
