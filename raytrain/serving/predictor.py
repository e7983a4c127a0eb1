"""What `raytrain.load` returns."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from raytrain.data.media.video import VIDEO_SUFFIXES
from raytrain.devices import chosen_precision, inference_batch
from raytrain.encoders.folding import cast_convolutions, fold_batch_norms
from raytrain.errors import InputError
from raytrain.models.multitask import speed_up
from raytrain.serving.network import Pass, passes_of
from raytrain.serving.pictures import Frames, Given, Picture
from raytrain.serving.trained import Trained
from raytrain.tasks.reporting import Prediction

T = TypeVar("T")
Predictions = dict[str, Prediction]
"""Of one image or video, by task."""
Served = dict[str, dict[str, np.ndarray]]


class Predictor:
    """Call it with a path, a PIL image or a uint8 RGB array, or with a list of them. Tasks on clips have `video`."""

    def __init__(self, trained: Trained, device: torch.device) -> None:
        self.device, self.step, self.metrics = device, trained.step, trained.metrics
        self.classes = {name: list(task.classes) for name, task in trained.tasks.items()}
        self.rendering = next(iter(trained.tasks.values())).rendering
        self.reporters = {name: task.Reporter(task) for name, task in trained.tasks.items()}
        for name in (name for name, task in trained.tasks.items() if len(task.image_columns) > 1):
            raise InputError(
                f"{name} has several streams, and a file is only one. Use eval --out for its logits, or export"
            )
        self._dtype = getattr(torch, chosen_precision(trained.recipe.precision, device))
        self._whole: dict[str, nn.Module] = {}
        self._of_images: list[Pass] = []
        self._of_clips: list[Pass] = []
        for each in passes_of(trained):
            if all(self.reporters[name].sees_whole_images for name in each.tasks):
                self._whole |= dict(zip(each.tasks, each.to(device).heads, strict=True))
            else:
                (self._of_clips if len(each.shape) > 3 else self._of_images).append(self._tuned(each))
        self.clip_tasks = [name for each in self._of_clips for name in each.tasks]
        self.image_tasks = [name for name in trained.tasks if name not in self.clip_tasks]
        self.sizes = list(dict.fromkeys((each.shape[0], each.shape[1]) for each in self._of_images))
        self.batch = inference_batch(max(map(math.prod, self.sizes)), device) if self.sizes else 1

    def _tuned(self, network: Pass) -> Pass:
        fold_batch_norms(network, torch.zeros(1, *network.shape, dtype=torch.uint8))
        speed_up(network.to(self.device), self.device)
        cast_convolutions(network.network, self._dtype)
        return network

    def __call__(self, images: Given | Iterable[Given]) -> Any:
        """`Predictions` for one image, and a list of them for several."""
        is_path = isinstance(images, str | os.PathLike)
        if is_path and self.clip_tasks and (not self.image_tasks or str(images).lower().endswith(VIDEO_SUFFIXES)):
            return self.video(images)  # type: ignore[arg-type]
        if is_path or isinstance(images, Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            return self([images])[0]  # type: ignore[list-item]
        if not self.image_tasks:
            raise InputError("this model takes clips: call its method video with a video's path or its frames")
        pictures = (Picture.of(each, self.sizes, self.rendering) for each in images)  # type: ignore[union-attr]
        return [each for batch in batched(pictures, self.batch) for each in self.predictions(batch)]

    def video(self, video: str | os.PathLike[str] | Sequence[Given] | np.ndarray) -> Predictions:
        """Of the tasks on clips, for a video file, a folder of frames, or the frames themselves."""
        frames, found = Frames(video), {}
        for each in self._of_clips:
            ((name, task),) = each.tasks.items()
            clips = frames.clips(task.frames_to_predict(frames.count), task.spec.size, self.rendering)
            parts = [
                self._served(each, np.stack(own))[name]
                for own in batched(clips, inference_batch(math.prod(each.shape[:3]), self.device))
            ]
            found[name] = self.reporters[name].of_clips(
                {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            )
        return found

    def draw(self, image: Given, predictions: Predictions) -> Image.Image:
        """The image with every task's prediction on it."""
        return self.drawn(Picture.of(image, [], self.rendering), predictions)

    def drawn(self, picture: Picture, predictions: Predictions) -> Image.Image:
        image = picture.whole()
        for name, prediction in predictions.items():
            image = self.reporters[name].draw(image, prediction) or image
        return image

    def predictions(self, pictures: Sequence[Picture]) -> Iterator[Predictions]:
        served = self.outputs({size: np.stack([each.pixels[size] for each in pictures]) for size in self.sizes})
        for index, picture in enumerate(pictures):
            yield {
                name: self.reporters[name].of_whole(self._whole[name], picture.whole())
                if name in self._whole
                else self.reporters[name].prediction(
                    {key: each[index] for key, each in served[name].items()}, picture.frame
                )
                for name in self.image_tasks
            }

    def outputs(self, images: dict[tuple[int, int], np.ndarray]) -> Served:
        """Each image task's outputs, as an exported model gives them, for a uint8 batch at each of `sizes`."""
        return {
            name: own
            for each in self._of_images
            for name, own in self._served(each, images[each.shape[0], each.shape[1]]).items()
        }

    def example(self) -> Served:
        """Each task's outputs for one black input."""
        served = (
            self._served(each, np.zeros((1, *each.shape), np.uint8)) for each in (*self._of_images, *self._of_clips)
        )
        return {name: {key: each[0] for key, each in own.items()} for part in served for name, own in part.items()}

    @torch.inference_mode()
    def _served(self, network: Pass, images: np.ndarray) -> Served:
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            served = network(torch.from_numpy(images).to(self.device))
        return {name: {key: each.cpu().numpy() for key, each in outputs.items()} for name, outputs in served.items()}


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])
