"""The value or colour that stands for each class in a dataset's masks, and so in the predicted ones."""

from collections.abc import Sequence

from raytrain.data.decoders import Colour, MaskCoding
from raytrain.recipe.task_spec import DataSpec


def values_in_masks(coding: MaskCoding) -> list[int | Colour]:
    """Of several values for one class, the first. Empty if a class has no value."""
    by_class = {index: value for value, index in reversed(list(coding.meanings.items()))}
    indices = range(len(coding.classes))
    return [by_class[index] for index in indices] if all(index in by_class for index in indices) else []


def values_by_recipe(data: DataSpec, classes: Sequence[str]) -> list[int | Colour]:
    """For a model that was stored without them: those that its recipe or its class names state, or else none."""
    if data.format != "mask_folder" or "classes" not in vars(data):  # a list has none
        return []
    stated = vars(data)["classes"]
    if isinstance(stated, dict):
        return [stated[name] for name in classes] if stated.keys() >= set(classes) else []
    # Classes that were found in the masks are named after their values.
    return [int(name) for name in classes] if stated is None and all(map(str.isdecimal, classes)) else []
