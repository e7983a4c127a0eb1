"""Chooses the keys that a recipe leaves open, from its task types' `Defaults`, its data and its encoder.

`init` writes the same choices out. They depend on neither the seed nor the number of workers.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytrain import registry
from raytrain.data.copies import content_ids
from raytrain.data.samples import Dataset
from raytrain.formats.frames import sample_frames
from raytrain.recipe import yaml_text
from raytrain.recipe.loading import load_recipe
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import Defaults, TaskSpec

_SIDE_UNIT = 16
_SAME_SHAPE = 1.1  # a ratio of aspect ratios
_LONG_RUN, _MAX_STEPS, _MAX_BATCH_GROWTH = 10_000, 30_000, 4
_CLIP = 5.0
_FRAMES_MEASURED = 100
_WITHOUT_EFFECT: tuple[object, ...] = (0, 1, {}, "stretch")


@dataclass(frozen=True)
class _Member:
    spec: TaskSpec
    dataset: Dataset
    defaults: Defaults

    @property
    def has_images(self) -> bool:
        """A format that lacks them is refused later, with the reason."""
        return "image" in self.dataset.train.column_names

    def steps_at(self, batch: float) -> int:
        return max(self.defaults.fewest_steps, int(round(self.defaults.epochs * len(self.dataset.train) / batch, -2)))


def with_defaults(recipe: Recipe, datasets: Mapping[str, Dataset], say: Callable[[str], None] | None = None) -> Recipe:
    """With no key left open."""
    if not recipe.open_keys:
        return recipe
    chosen = chosen_keys(recipe, datasets)
    news = {key: value for key, value in chosen.items() if value is False or value not in _WITHOUT_EFFECT}
    if say and news:
        say(f"Chosen from the data: {yaml_text.dump(news, on_one_line=True).strip()[1:-1]}")
    return load_recipe(recipe.provisional_keys(), chosen)


def chosen_keys(recipe: Recipe, datasets: Mapping[str, Dataset]) -> dict[str, Any]:
    """Dotted keys. An open one that is left out keeps its field's default."""
    freezes = _freezes_encoder(recipe, datasets)
    members = {
        name: _Member(spec, datasets[name], spec.defaults_for(datasets[name], freezes))
        for name, spec in recipe.tasks.items()
    }
    chosen, steps = _balance(recipe) | _optimizer(recipe, list(members.values())), 0
    for names in recipe.tasks_by_input().values():
        prefix, sharing = recipe.input_key(names[0]), [members[name] for name in names]
        is_open = {key.removeprefix(f"{prefix}.") for key in recipe.open_keys if key.startswith(f"{prefix}.")}
        image_sets = _image_sets(sharing) if "batch" in is_open or "steps" in recipe.open_keys else 1
        are_built_in = all(member.spec.type in registry.TASK_TYPES for member in sharing)
        keys = _input(sharing, is_open, image_sets) if are_built_in else {}
        keys |= {"augment": False} if freezes else {}
        chosen |= {f"{prefix}.{key}": value for key, value in keys.items()}
        batch_per_task = keys.get("batch", sharing[0].spec.batch) / image_sets
        steps = max(steps, *(member.steps_at(batch_per_task) for member in sharing))
    chosen |= {"steps": min(steps, _MAX_STEPS)} | ({"freeze": ["encoder"]} if freezes else {})
    return {key: value for key, value in chosen.items() if key in recipe.open_keys}


def _freezes_encoder(recipe: Recipe, datasets: Mapping[str, Dataset]) -> bool:
    """Only if the recipe says nothing that presumes a training encoder, or changing pixels."""
    untouched = {"freeze", "optimizer.multipliers", *(f"{recipe.input_key(name)}.augment" for name in recipe.tasks)}
    if not (recipe.encoder.pretrained and untouched <= recipe.open_keys and recipe.optimizer.lr is None):
        return False
    return not recipe.warm_start and all(
        len(datasets[name].train) < spec.defaults.frozen_below and not spec.crop and spec.resolution == 1
        for name, spec in recipe.tasks.items()
    )


def _balance(recipe: Recipe) -> dict[str, Any]:
    """A recipe with loss weights, penalties or SGD's rates was written for the losses' own scales."""
    optimizers = [recipe.optimizer.type, *(spec.optimizer.type for spec in recipe.tasks.values() if spec.optimizer)]
    untouched = {"balance.method", *(f"tasks.{name}.weight" for name in recipe.tasks)}
    minds_scale = "sgd" in optimizers or recipe.optimizer.penalties
    if len(recipe.tasks) == 1 or minds_scale or recipe.selection.joint_weights or not untouched <= recipe.open_keys:
        return {}
    most = max(spec.defaults.weight for spec in recipe.tasks.values())
    weights = {f"tasks.{name}.weight": spec.defaults.weight / most for name, spec in recipe.tasks.items()}
    return {"balance.method": "relative", **weights}


def _optimizer(recipe: Recipe, members: Sequence[_Member]) -> dict[str, Any]:
    """These go with the default learning rate, which is filled in once the encoder is built."""
    if recipe.optimizer.lr is not None or recipe.optimizer.type not in ("adamw", "adam"):
        return {}
    factors = [member.defaults.encoder_rate for member in members if member.spec.uses_encoder]
    factor = round(statistics.geometric_mean(factors), 2) if factors and recipe.encoder.pretrained else 1
    return {"optimizer.clip": _CLIP, "optimizer.multipliers": {"encoder": factor} if factor != 1 else {}}


def _input(members: Sequence[_Member], is_open: set[str], image_sets: int) -> dict[str, Any]:
    lead = max(members, key=lambda member: (member.spec.leads_input, member.defaults.pixels or 0))
    keys: dict[str, Any] = {"batch": _batch(lead, image_sets)} if "batch" in is_open else {}
    if all(member.defaults.mosaic is not None for member in members):
        spare = 1 - lead.spec.augment.mixup - lead.spec.augment.cutmix
        keys["augment.mosaic"] = max(0, min(spare, max(member.defaults.mosaic or 0 for member in members)))
    if lead.defaults.pixels and lead.spec.uses_encoder and is_open & {"size", "fit"} and (frames := _frames(members)):
        may_pad = all(member.spec.can_letterbox and not _stretches_masks(member.dataset) for member in members)
        wants_pad = any(member.defaults.keeps_shapes for member in members) and _differ_in_shape(frames)
        keys["fit"] = lead.spec.fit if "fit" not in is_open else "letterbox" if may_pad and wants_pad else "stretch"
        if not (lead.spec.crop or lead.spec.augment.trim):  # these count pixels of the field's default size
            keys["size"] = _size(frames, lead.defaults.pixels, is_padded=keys["fit"] == "letterbox")
    return keys


def _differ_in_shape(frames: Sequence[tuple[int, int]]) -> bool:
    aspects = [width / height for height, width in frames]
    return max(aspects) > _SAME_SHAPE * min(aspects)


def _size(frames: Sequence[tuple[int, int]], most_pixels: int, is_padded: bool) -> list[int]:
    """A padded canvas lies between the images' shapes. Otherwise it is the usual one."""
    aspects = [width / height for height, width in frames]
    aspect = statistics.geometric_mean(aspects) if is_padded else statistics.median_low(aspects)
    pixels = min(most_pixels, statistics.median_low(map(math.prod, frames)))
    sides = math.sqrt(pixels / aspect), math.sqrt(pixels * aspect)
    return [max(2, round(side / _SIDE_UNIT)) * _SIDE_UNIT for side in sides]


def _batch(lead: _Member, image_sets: int) -> int:
    batch = lead.defaults.batch
    while lead.steps_at(batch) > _LONG_RUN and batch < _MAX_BATCH_GROWTH * lead.defaults.batch:
        batch *= 2
    batch = min(batch, 2 ** int(math.log2(lead.defaults.max_batch or max(8, len(lead.dataset.train)))))
    unit = lead.spec.micro_batch or 1
    return math.ceil(batch * image_sets / unit) * unit


def _image_sets(members: Sequence[_Member]) -> int:
    """Tasks on different images share a batch between them, unless one sampler draws it all."""
    columns = [(member.dataset.root, member.dataset.train["image"]) for member in members if member.has_images]
    if len(columns) < 2 or any(member.spec.leads_input for member in members):
        return 1
    return len({frozenset(ids.tolist()) for ids in content_ids(columns)})


def _frames(members: Sequence[_Member]) -> list[tuple[int, int]]:
    datasets = [replace(member.dataset, val=None) for member in members if member.has_images]
    return [frame for dataset in datasets for frame in sample_frames(dataset, _FRAMES_MEASURED)[0]]


def _stretches_masks(dataset: Dataset) -> bool:
    return bool(dataset.masks and dataset.masks.stretches)
