"""The folder of a recipe with stages: `stages.json`, a run folder per stage, and the last one's `result.json`."""

from collections.abc import Mapping

from raytrain.folders.run import RunFolder, write_json
from raytrain.recipe.loading import Overrides, StoredKeys, load_recipe
from raytrain.recipe.schema import Recipe
from raytrain.storage import StoragePath, stored_json

FORMAT = 2


class StagesFolder:
    def __init__(self, root: StoragePath) -> None:
        self.root, self.file = root, root / "stages.json"

    def exists(self) -> bool:
        return self.file.is_file()

    def stored(self) -> dict[str, StoredKeys]:
        """Each stage's keys."""
        with stored_json(self.file, FORMAT) as stored:
            texts = dict(stored["stages"])
            if not texts or any("/" in name or name == ".." for name in texts):
                raise ValueError(f"its stages {list(texts)} are not folders beside it")
            return {name: StoredKeys(text, str(self.file)) for name, text in texts.items()}

    def store(self, recipes: Mapping[str, Recipe]) -> None:
        stages = {name: recipe.as_yaml() for name, recipe in recipes.items()}
        write_json(self.file, {"format": FORMAT, "stages": stages})

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.root / name)

    def current(self) -> str:
        """The last stage that has begun, or else the first."""
        names = list(self.stored())
        return next((name for name in reversed(names) if self.run(name).has_progress()), names[0])

    def recipes(self, overrides: Overrides, trust_code: bool = False) -> dict[str, Recipe]:
        """Overrides reach the current stage and the later ones."""
        stored = self.stored()
        first = list(stored).index(self.current())
        return {
            name: load_recipe(keys, overrides if index >= first else (), trust_code=trust_code)
            for index, (name, keys) in enumerate(stored.items())
        }


def current_run(folder: StoragePath) -> StoragePath:
    """For a folder of stages, its current stage's."""
    staged = StagesFolder(folder)
    return staged.run(staged.current()).root if staged.exists() else folder
