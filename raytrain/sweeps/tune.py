"""`tune`: searches a recipe's keys."""

from raytrain.folders.sweep import SweepFolder, SweepResult
from raytrain.recipe.loading import Overrides, Source, parse_overrides
from raytrain.recipe.sweep import load_sweep
from raytrain.runs.train import output_folder
from raytrain.storage import Location
from raytrain.tracking.display import Display


def tune(
    sweep: Source,
    overrides: Overrides = (),
    *,
    workers: int | None = None,
    out: Location | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Run a sweep, given as a path, the name of a shipped one, or a mapping. It raises what `train` does.

    `overrides` are the sweep's keys or its recipe's. An `out` that holds this sweep already is continued.
    """
    loaded = load_sweep(sweep, parse_overrides(overrides) | ({} if workers is None else {"workers": workers}))
    from raytrain.sweeps.driver import run_sweep  # only now, so that a mistyped key is refused before torch loads

    folder = SweepFolder(output_folder(out, loaded.sweep.name))
    return run_sweep(loaded.sweep, loaded.recipe, folder, address, Display(quiet))
