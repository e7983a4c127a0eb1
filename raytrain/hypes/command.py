"""`import-hypes`: a MultiNet configuration file as a recipe."""

import textwrap

from raytrain.hypes.recipes import convert
from raytrain.recipe import yaml_text
from raytrain.recipe.loading import load_recipe
from raytrain.storage import Location, StoragePath


def import_hypes(file: Location, *, data: Location | None = None) -> str:
    """The recipe's YAML, with the keys that have no effect in comments. Raises `InputError` for what has no mapping.

    `data` is the folder that the lists' paths are relative to: by default `TV_DIR_DATA`, or `../DATA` from the file.
    """
    path = StoragePath.parse(file)
    keys, unused_keys = convert(path, StoragePath.parse(data) if data else None)
    load_recipe(keys, origin=f"{path}, as a recipe")
    notes = [f"Imported from {path.name}."]
    notes += [f"No effect in {name}: {', '.join(unused)}." for name, unused in unused_keys.items() if unused]
    comments = [textwrap.fill(note, 120, initial_indent="# ", subsequent_indent="#   ") for note in notes]
    return "\n".join([*comments, yaml_text.dump(keys)])
