"""`import-hypes`: a MultiNet configuration file as a recipe."""

import textwrap

from raytrain.hypes.recipes import imported
from raytrain.recipe import yaml_text
from raytrain.recipe.loading import load_recipe
from raytrain.storage import Location, StoragePath


def import_hypes(file: Location, *, data: Location | None = None) -> str:
    """The recipe's YAML, with the keys that have no effect in comments. Raises `InputError` for what has no mapping.

    `data` is the folder that the lists count from: by default `TV_DIR_DATA`, or `../DATA` from the file.
    """
    place = StoragePath.parse(file)
    found = imported(place, StoragePath.parse(data) if data else None)
    load_recipe(found.keys, origin=f"{place}, as a recipe")
    notes = [f"Imported from {place.name}."]
    notes += [f"No effect in {name}: {', '.join(keys)}." for name, keys in found.without_effect.items() if keys]
    comments = [textwrap.fill(note, 120, initial_indent="# ", subsequent_indent="#   ") for note in notes]
    return "\n".join([*comments, yaml_text.dump(found.keys)])
