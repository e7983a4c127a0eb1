"""Draws an augmented batch with its targets, for any task type."""

import numpy as np
import torch
from PIL import Image

from raytrain.data.batch import Batch
from raytrain.data.decoders import IGNORE
from raytrain.encoders.base import Encoder
from raytrain.tasks import drawing
from raytrain.tasks.base import Task

_MAX_FRAMES, _SHEET_WIDTH, _LETTER_WIDTH = 4, 1500, 5


def sketch(task: Task, batch: Batch, encoder: Encoder) -> Image.Image | None:
    """None where the samples are not pictures."""
    images = batch["image"]
    if images.ndim != 4 or not images.is_floating_point():
        return None
    if task.input.uses_encoder:
        images = 255 * (images * torch.tensor(encoder.std).view(3, 1, 1) + torch.tensor(encoder.mean).view(3, 1, 1))
    pixels = images.clamp(0, 255).byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    drawn = []
    for index, frames in enumerate(pixels.unflatten(0, (len(batch["row"]), -1)).numpy()):
        sample = {name: values[index] for name, values in batch.items() if name != "image"}
        strip = np.concatenate(frames[drawing.spread(len(frames), _MAX_FRAMES)], 1)
        drawn.append((_with_targets(task, strip, sample), task.Diagnostics(task).caption(sample)))
    spare = max(0, *(_LETTER_WIDTH * len(caption) - picture.shape[1] for picture, caption in drawn))
    margin = ((0, 0), (0, spare if spare > drawn[0][0].shape[1] / 4 else 0), (0, 0))  # for a sentence
    tiles = [drawing.tile(np.pad(picture, margin, constant_values=255), caption) for picture, caption in drawn]
    return drawing.sheet(tiles, max(1, min(6, _SHEET_WIDTH // tiles[0].width)))


def _shades(amounts: np.ndarray) -> np.ndarray:
    """From black for 0 to white for the largest. Unknown ones are black too."""
    if amounts.dtype == np.uint8:
        return amounts
    known = np.nan_to_num(amounts, posinf=0).clip(min=0)
    return np.asarray(255.0 * known / (known.max() or 1), np.uint8)


def _with_targets(task: Task, pixels: np.ndarray, sample: Batch) -> np.ndarray:
    for name, kind in task.geometry.items():
        values = sample[name].numpy()
        if kind == "mask" and task.classes:
            pixels = drawing.tinted(pixels, values, IGNORE)
        elif kind == "mask":  # of amounts
            pixels = np.concatenate([pixels, np.repeat(_shades(values)[..., None], 3, 2)], 1)
        else:
            boxes = (
                values.reshape(-1, 4)
                if kind == "boxes"
                else np.tile(values.reshape(-1, 2), 2) + np.array([-1, -1, 1, 1])
            )
            numbers = sample["classes"].tolist() if "classes" in sample else [0] * len(boxes)
            objects = [
                (number - 1, box, task.classes[number - 1] if number else "")
                for number, box in zip(numbers, boxes.tolist(), strict=True)
                if box[0] < box[2] and box[1] < box[3]
            ]
            pixels = np.asarray(drawing.outlined(Image.fromarray(pixels), objects))
    return pixels
