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

from raytrain.data.canvas import Canvas
from raytrain.data.media.video import VIDEO_SUFFIXES
from raytrain.data.tiles import Tile, tiles_of
from raytrain.devices import chosen_precision, inference_batch
from raytrain.encoders.folding import cast_convolutions, fold_batch_norms
from raytrain.errors import InputError
from raytrain.inputs.clips.input import ClipInput
from raytrain.serving.network import EncoderPass, encoder_passes
from raytrain.serving.pictures import Frames, Given, Picture
from raytrain.serving.trained import Trained
from raytrain.tasks.reporting import Prediction

_SMALLEST_TILE = 32
T = TypeVar("T")
Predictions = dict[str, Prediction]
"""Of one image or video, by task."""
Served = dict[str, dict[str, np.ndarray]]


class Predictor:
    """Call it with a path, a PIL image or a uint8 RGB array, or with a list of them. Tasks on clips have `video`."""

    def __init__(self, trained: Trained, device: torch.device, tile: int | None = None) -> None:
        """With `tile`, boxes and masks are predicted in tiles whose longer side is that many pixels."""
        self.device, self.step, self.metrics, self.tile = device, trained.step, trained.metrics, tile
        self.classes = {name: list(task.classes) for name, task in trained.tasks.items()}
        self.rendering = next(iter(trained.tasks.values())).input.rendering
        self.reporters = {name: task.Reporter(task) for name, task in trained.tasks.items()}
        for name, task in trained.tasks.items():
            if len(task.input.image_columns) > 1:
                raise InputError(
                    f"{name} has several streams, and a file is only one. Use eval --out for its logits, or export"
                )
        if tile is not None and not any(reporter.tiling for reporter in self.reporters.values()):
            raise InputError("--tile is for detection and segmentation, and this model has neither; leave it out")
        if tile is not None and tile < _SMALLEST_TILE:
            raise InputError(f"--tile is the longer side of a tile in pixels: at least {_SMALLEST_TILE}, not {tile}")
        self._whole_image_heads: dict[str, nn.Module] = {}
        self._passes: dict[EncoderPass, tuple[int, ...]] = {}
        """With the shapes of their inputs."""
        for encoder_pass in encoder_passes(trained):
            fold_batch_norms(encoder_pass, torch.zeros(1, *encoder_pass.input.shape, dtype=torch.uint8))
            if all(self.reporters[name].sees_whole_images for name in encoder_pass.tasks):
                self._whole_image_heads |= {
                    name: encoder_pass.model.head(name).to(device) for name in encoder_pass.tasks
                }
            else:
                self._passes[encoder_pass] = encoder_pass.input.shape
                _speed_up(encoder_pass, device, chosen_precision(trained.recipe.precision, device))
        self.clip_tasks = [name for name, task in trained.tasks.items() if task.input.kind == "clips"]
        self.image_tasks = [name for name in trained.tasks if name not in self.clip_tasks]
        self._image_passes = [encoder_pass for encoder_pass in self._passes if encoder_pass.input.kind != "clips"]
        self.canvases = list(dict.fromkeys(encoder_pass.input.canvas for encoder_pass in self._image_passes))
        self.batch = min((inference_batch(math.prod(canvas.size), device) for canvas in self.canvases), default=1)

    def __call__(self, images: Given | Iterable[Given]) -> Any:
        """`Predictions` for one image, and a list of them for several."""
        is_path = isinstance(images, str | os.PathLike)
        if is_path and self.clip_tasks and (not self.image_tasks or str(images).lower().endswith(VIDEO_SUFFIXES)):
            return self.video(images)  # type: ignore[arg-type]
        if is_path or isinstance(images, Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            return self([images])[0]  # type: ignore[list-item]
        if not self.image_tasks:
            raise InputError("this model takes clips: call its method video with a video's path or its frames")
        pictures = (Picture.of(image, self.canvases, self.rendering) for image in images)  # type: ignore[union-attr]
        return [result for batch in batched(pictures, self.batch) for result in self.predictions(batch)]

    def video(self, video: str | os.PathLike[str] | Sequence[Given] | np.ndarray) -> Predictions:
        """Of the tasks on clips, for a video file, a folder of frames, or the frames themselves."""
        frames, predictions = Frames(video), {}
        for encoder_pass, shape in self._passes.items():
            input = encoder_pass.input
            if isinstance(input, ClipInput) and input.kind == "clips":
                (name,) = encoder_pass.tasks
                clips = frames.clips(input.frames_to_predict(frames.count), input.spec.size, self.rendering)
                batches = batched(clips, inference_batch(math.prod(shape[:3]), self.device))
                by_batch = [self._serve(encoder_pass, np.stack(batch))[name] for batch in batches]
                outputs = {key: np.concatenate([served[key] for served in by_batch]) for key in by_batch[0]}
                predictions[name] = self.reporters[name].of_clips(outputs)
        return predictions

    def draw(self, image: Given, predictions: Predictions) -> Image.Image:
        """The image with every task's prediction on it."""
        return self.drawn(Picture.of(image, [], self.rendering), predictions)

    def drawn(self, picture: Picture, predictions: Predictions) -> Image.Image:
        image = picture.whole()
        for name, prediction in predictions.items():
            image = self.reporters[name].draw(image, prediction) or image
        return image

    def predictions(self, pictures: Sequence[Picture]) -> Iterator[Predictions]:
        served = self.outputs({canvas: _stacked(pictures, canvas) for canvas in self.canvases})
        for index, picture in enumerate(pictures):
            predictions = {}
            for name in self.image_tasks:
                if name in self._whole_image_heads:
                    predictions[name] = self.reporters[name].of_whole(self._whole_image_heads[name], picture.whole())
                elif self.tile and self.reporters[name].tiling:
                    predictions[name] = self.reporters[name].of_tiles(
                        self._tiles(name, picture, self.tile), picture.frame
                    )
                else:
                    predictions[name] = self.reporters[name].prediction(_row(served[name], index), picture.frame)
            yield predictions

    def _tiles(self, task: str, picture: Picture, side: int) -> Iterator[tuple[Tile, dict[str, np.ndarray]]]:
        encoder_pass = next(encoder_pass for encoder_pass in self._image_passes if task in encoder_pass.tasks)
        canvas, pixels = encoder_pass.input.canvas, np.asarray(picture.whole())
        tiles = tiles_of(picture.frame, canvas.size, side, self.reporters[task].tiling == "pyramid")
        for batch in batched(tiles, self.batch):
            crops = [Picture.of(pixels[tile.window], [canvas], self.rendering) for tile in batch]
            outputs = self._serve(encoder_pass, _stacked(crops, canvas))[task]
            yield from ((tile, _row(outputs, index)) for index, tile in enumerate(batch))

    def outputs(self, images: dict[Canvas, np.ndarray]) -> Served:
        """Each image task's outputs, as an exported model gives them, for a uint8 batch on each of `canvases`."""
        served: Served = {}
        for encoder_pass in self._image_passes:
            served |= self._serve(encoder_pass, images[encoder_pass.input.canvas])
        return served

    def example(self) -> Served:
        """Each task's outputs for one black input."""
        served: Served = {}
        for encoder_pass, shape in self._passes.items():
            served |= self._serve(encoder_pass, np.zeros((1, *shape), np.uint8))
        return {name: _row(outputs, 0) for name, outputs in served.items()}

    @torch.inference_mode()
    def _serve(self, encoder_pass: EncoderPass, images: np.ndarray) -> Served:
        with encoder_pass.model.autocast():
            served = encoder_pass(torch.from_numpy(images).to(self.device))
        return {name: {key: outputs[key].cpu().numpy() for key in outputs} for name, outputs in served.items()}


def _speed_up(encoder_pass: EncoderPass, device: torch.device, precision: str) -> None:
    model = encoder_pass.to(device).model.place(device, precision)
    cast_convolutions(model.encoder, model.autocast_dtype)


def _stacked(pictures: Sequence[Picture], canvas: Canvas) -> np.ndarray:
    return np.stack([picture.pixels[canvas] for picture in pictures])


def _row(outputs: dict[str, np.ndarray], index: int) -> dict[str, np.ndarray]:
    return {key: values[index] for key, values in outputs.items()}


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])
