"""What `raytrain.load` returns."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain.engine.machine import chosen_precision, inference_batch
from raytrain.engine.model import speed_up
from raytrain.serving.folding import fold_batch_norms
from raytrain.serving.network import passes_of
from raytrain.serving.pictures import Given, Picture
from raytrain.serving.trained import Trained
from raytrain.tasks.reporting import Prediction

T = TypeVar("T")
Predictions = dict[str, Prediction]
"""Of one image, by task."""


class Predictor:
    """Call it with a path, a PIL image or a uint8 RGB array, or with a list of them."""

    def __init__(self, trained: Trained, device: torch.device) -> None:
        self.device, self.step, self.metrics = device, trained.step, trained.metrics
        self.classes = {name: list(task.classes) for name, task in trained.tasks.items()}
        self.reporters = {name: task.Reporter(task) for name, task in trained.tasks.items()}
        passes, whole = passes_of(trained), [name for name, each in self.reporters.items() if each.sees_whole_images]
        self._whole = {
            name: head.to(device)
            for each in passes
            for name, head in zip(each.tasks, each.heads, strict=True)
            if name in whole
        }
        self._passes = [each for each in passes if not each.tasks.keys() <= self._whole.keys()]
        self.sizes = list(dict.fromkeys((each.shape[-3], each.shape[-2]) for each in self._passes))
        self.batch = inference_batch(max(math.prod(each.shape[:-1]) for each in passes), device) if not whole else 1
        self._dtype = getattr(torch, chosen_precision(trained.recipe.precision, device))
        for each in self._passes:
            fold_batch_norms(each, torch.zeros(1, *each.shape, dtype=torch.uint8))
            speed_up(each.to(device), device)
            for layer in each.network.modules():
                if isinstance(layer, nn.Conv2d):  # once, where autocast would do it for every batch
                    layer.to(self._dtype)

    def __call__(self, images: Given | Iterable[Given]) -> Any:
        """`Predictions` for one image, and a list of them for several."""
        if isinstance(images, str | os.PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            return self([images])[0]
        pictures = (Picture.of(each, self.sizes) for each in images)
        return [each for batch in batched(pictures, self.batch) for each in self.predictions(batch)]

    def draw(self, image: Given, predictions: Predictions) -> Image.Image:
        """The image with every task's prediction on it."""
        return self.drawn(Picture.of(image, []), predictions)

    def drawn(self, picture: Picture, predictions: Predictions) -> Image.Image:
        image = picture.whole()
        for name, prediction in predictions.items():
            image = self.reporters[name].draw(image, prediction) or image
        return image

    def predictions(self, pictures: Sequence[Picture]) -> Iterator[Predictions]:
        served = self.outputs({size: np.stack([each.pixels[size] for each in pictures]) for size in self.sizes})
        for index, picture in enumerate(pictures):
            yield {
                name: reporter.of_whole(self._whole[name], picture.whole())
                if name in self._whole
                else reporter.prediction({key: each[index] for key, each in served[name].items()}, picture.frame)
                for name, reporter in self.reporters.items()
            }

    @torch.inference_mode()
    def outputs(self, images: dict[tuple[int, int], np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
        """Each task's outputs, as an exported model gives them, for a uint8 batch at each of `sizes`."""
        served: dict[str, dict[str, Tensor]] = {}
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            for each in self._passes:
                served |= each(torch.from_numpy(images[each.shape[-3], each.shape[-2]]).to(self.device))
        return {name: {key: each.cpu().numpy() for key, each in outputs.items()} for name, outputs in served.items()}


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])
