"""Each command is one call into the Python API."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

import raytrain
from raytrain.errors import redact

app = typer.Typer(
    help=raytrain.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeArgument = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe.")]
RunArgument = Annotated[str, typer.Argument(help="A run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values.", show_default=False)
]
Workers = Annotated[
    str | None,
    typer.Option(
        metavar="N|MIN:MAX", help="Ray Train workers; 0 trains in this process. Default: one per GPU, else 1."
    ),
]
Out = Annotated[str | None, typer.Option(help="The folder to write, or to continue. Default: a new one in runs/.")]
Address = Annotated[str | None, typer.Option(help="A Ray cluster to join. Default: RAY_ADDRESS, else a private one.")]


@app.command()
def train(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    workers: Workers = None,
    out: Out = None,
    address: Address = None,
) -> None:
    """Train a recipe."""
    with _exit_status():
        raytrain.train(recipe, overrides or (), workers=workers, out=out, address=address)


@app.command()
def resume(run: RunArgument, overrides: Overrides = None, workers: Workers = None, address: Address = None) -> None:
    """Continue a run from its last checkpoint."""
    with _exit_status():
        raytrain.resume(run, overrides or (), workers=workers, address=address)


@app.command()
def tune(
    sweep: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped sweep.")],
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Workers per trial. Default: the sweep's.")] = None,
    out: Out = None,
    address: Address = None,
) -> None:
    """Search a recipe's keys with Ray Tune."""
    with _exit_status():
        raytrain.tune(sweep, overrides or (), workers=workers, out=out, address=address)


@app.command()
def check(recipe: RecipeArgument, overrides: Overrides = None, workers: Workers = None) -> None:
    """Look for mistakes in a recipe and its data, without training."""
    with _exit_status():
        raytrain.check(recipe, overrides or (), workers=workers)


@app.command()
def inspect(run: RunArgument) -> None:
    """Show a run's progress, checkpoints and metrics."""
    with _exit_status():
        raytrain.inspect(run)


def main() -> None:
    app(prog_name="raytrain")


@contextlib.contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except raytrain.Stopped as stop:
        raise SystemExit(128 + stop.signal_number) from None
    except (raytrain.InputError, raytrain.TrainingError) as error:
        print(redact(f"error: {error}"), file=sys.stderr)
        raise SystemExit(2 if isinstance(error, raytrain.InputError) else 1) from None
