"""Task-aligned assignment (Feng et al., 2021): an object takes the cells that best both classify and locate it.

Only the cells near its centre compete, so the cost follows the number of objects and not the size of the image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raytrain.data.batch import Batch
from raytrain.data.labels.objects import Role
from raytrain.tasks.detection import geometry

_REACH = 2  # in cells of each level, from the one that holds the centre
_CELLS_PER_OBJECT = 10
_SCORE_POWER, _IOU_POWER = 0.5, 6.0


class Grid(NamedTuple):
    rows: int
    columns: int
    stride: int


def assigned(grids: Sequence[Grid], boxes: Tensor, scores: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Given what all cells predict. As N x objects x 10: each object's `chosen` cells, whether it won them from other
    objects, their `alignment` relative to its best, and the `quality` that their scores are to learn. As N x cells:
    whether a cell lies in an ignored region."""
    cells, is_candidate = _candidates(grids, batch["boxes"])
    is_candidate &= geometry.is_object(batch["roles"])[..., None]
    found = geometry.taken(boxes, cells.flatten(1)).view(*cells.shape, 4)
    ious = geometry.paired_ious(found, batch["boxes"][:, :, None])[0].clamp(min=1e-3)
    places = cells * scores.shape[2] + (batch["classes"].long()[..., None] - 1).clamp(min=0)
    of_class = scores.flatten(1).gather(1, places.flatten(1)).view_as(cells).clamp(min=1e-9)
    fitness = torch.where(is_candidate, _SCORE_POWER * of_class.log() + _IOU_POWER * ious.log(), -torch.inf)

    fitness, best = fitness.topk(_CELLS_PER_OBJECT, 2)
    chosen, ious = cells.gather(2, best), ious.gather(2, best)
    is_won = _wins(chosen, ious, fitness > -torch.inf, boxes.shape[1])
    fitness = torch.where(is_won, fitness, -torch.inf)
    alignment = torch.where(is_won, (fitness - fitness.amax(2, keepdim=True)).exp(), 0)
    quality = alignment * (ious * is_won).amax(2, keepdim=True)
    is_ignored = torch.cat([_in_regions(grid, batch) for grid in grids], 1)
    return {"chosen": chosen, "is_won": is_won, "alignment": alignment, "quality": quality, "is_ignored": is_ignored}


def _candidates(grids: Sequence[Grid], boxes: Tensor) -> tuple[Tensor, Tensor]:
    """N x objects x candidates: the cells around each centre, and whether they exist and lie in the box."""
    centres, sizes = geometry.centres_and_sizes(boxes)
    # A box narrower than the finest cells still has the one that holds its centre.
    radii = sizes.clamp(min=min(grid.stride for grid in grids))[..., None] / 2
    offsets = torch.arange(-_REACH, _REACH + 1, device=boxes.device)
    cells, are_inside, first = [], [], 0
    for rows, columns, stride in grids:
        places = (centres[..., None] / stride).floor().long() + offsets
        is_near = (((places + 0.5) * stride - centres[..., None]).abs() <= radii) & (places >= 0)
        (x, y), (near_x, near_y) = places.unbind(2), is_near.unbind(2)
        cells.append(first + y.clamp(0, rows - 1)[..., None] * columns + x.clamp(0, columns - 1)[..., None, :])
        are_inside.append((near_y & (y < rows))[..., None] & (near_x & (x < columns))[..., None, :])
        first += rows * columns
    return torch.cat(cells, 2).flatten(2), torch.cat(are_inside, 2).flatten(2)


def _wins(chosen: Tensor, ious: Tensor, is_wanted: Tensor, cell_count: int) -> Tensor:
    """A cell that several objects chose goes to the one that its box fits best, and then to the last."""
    claims = torch.arange(chosen[0].numel(), device=chosen.device).view_as(chosen[0]).expand_as(chosen)
    for strength in (ious, claims):
        strength = torch.where(is_wanted, strength, -1).flatten(1)
        strongest = strength.new_full((len(chosen), cell_count), -1)
        strongest.scatter_reduce_(1, chosen.flatten(1), strength, "amax")
        is_wanted = is_wanted & (strength == strongest.gather(1, chosen.flatten(1))).view_as(chosen)
    return is_wanted


def _in_regions(grid: Grid, batch: Batch) -> Tensor:
    left, top, right, bottom = batch["boxes"][..., None].unbind(2)
    y, x = ((torch.arange(side, device=left.device) + 0.5) * grid.stride for side in (grid.rows, grid.columns))
    in_rows = (top < y) & (y < bottom) & (batch["roles"] == Role.REGION)[..., None]
    return (in_rows.float().mT @ ((left < x) & (x < right)).float()).flatten(1) > 0
