"""Each command is one call into the Python API."""

import json
import os
import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import raytrain
from raytrain.errors import redact
from raytrain.registry import SCORERS


class _Commands(TyperGroup):
    """Turns the ways in which a command ends early into exit statuses."""

    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except raytrain.Stopped as stop:
            raise SystemExit(128 + stop.signal_number) from None
        except (raytrain.InputError, raytrain.TrainingError) as error:
            print(redact(f"error: {error}"), file=sys.stderr)
            raise SystemExit(2 if isinstance(error, raytrain.InputError) else 1) from None


app = typer.Typer(
    cls=_Commands,
    help=raytrain.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeArgument = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe.")]
RunArgument = Annotated[str, typer.Argument(help="A run folder.")]
ModelArgument = Annotated[
    str, typer.Argument(help="A run folder (its best checkpoint), a checkpoint, a safetensors export or runs:/<id>.")
]
Tasks = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this task; may be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print the metrics as one JSON object per line.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values.", show_default=False)
]
Workers = Annotated[
    str | None,
    typer.Option(
        metavar="N|MIN:MAX",
        help="Ray Train workers; 0 trains in this process. Default: the GPUs that suit the batches, else 1.",
    ),
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Let the model run the code that it names. This is remembered.")
]
Out = Annotated[str | None, typer.Option(help="The folder to write, or to continue. Default: a new one in runs/.")]
Address = Annotated[str | None, typer.Option(help="A Ray cluster to join. Default: RAY_ADDRESS, else a private one.")]


@app.command()
def init(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA... [KEY=VALUE]...",
            help="Folders, each in a layout that `list formats` shows; then keys, such as steps=500 or data.val=test.",
        ),
    ],
    out: Annotated[str, typer.Option(help="The recipe to write.")] = "recipe.yaml",
    type: Annotated[str | None, typer.Option(help="The task type. Default: the usual one of each layout.")] = None,
) -> None:
    """Write a first recipe for your data, with a task for each kind of label in each folder."""
    overrides = [word for word in arguments if re.match(r"[\w.-]+=", word) and not os.path.isdir(word)]
    raytrain.init([word for word in arguments if word not in overrides], overrides, out=out, type=type)


@app.command()
def train(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    workers: Workers = None,
    out: Out = None,
    address: Address = None,
    stage: Annotated[str | None, typer.Option(help="Of a recipe with stages, train only this one.")] = None,
) -> None:
    """Train a recipe."""
    raytrain.train(recipe, overrides or (), workers=workers, out=out, address=address, stage=stage)


@app.command()
def resume(
    run: RunArgument,
    overrides: Overrides = None,
    workers: Workers = None,
    address: Address = None,
    trust_code: TrustCode = False,
) -> None:
    """Continue a run from its last checkpoint."""
    raytrain.resume(run, overrides or (), workers=workers, address=address, trust_code=trust_code)


@app.command()
def tune(
    sweep: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped sweep.")],
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Workers per trial. Default: the sweep's.")] = None,
    out: Out = None,
    address: Address = None,
) -> None:
    """Search a recipe's keys with Ray Tune."""
    raytrain.tune(sweep, overrides or (), workers=workers, out=out, address=address)


@app.command()
def check(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    workers: Workers = None,
    out: Annotated[str, typer.Option(help="The folder for pictures of an augmented batch.")] = "runs/check",
) -> None:
    """Look for mistakes in a recipe and its data, and estimate the run's memory and time."""
    raytrain.check(recipe, overrides or (), workers=workers, out=out)


@app.command()
def inspect(run: RunArgument) -> None:
    """Show a run's progress, checkpoints and metrics."""
    raytrain.inspect(run)


@app.command("eval")
def evaluate(
    run: ModelArgument,
    overrides: Overrides = None,
    split: Annotated[str, typer.Option(help="val, train, all, or another folder or list, such as test.")] = "val",
    task: Tasks = None,
    last: Annotated[int | None, typer.Option(min=1, metavar="K", help="Score a run's last K checkpoints.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Score each checkpoint of a live run as it comes.")] = False,
    count: Annotated[int | None, typer.Option(min=1, help="With --watch: stop after this many.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="Ray workers; 0 scores in this process.")] = 0,
    address: Address = None,
    out: Annotated[str | None, typer.Option(help="A folder for pictures, logits and other details.")] = None,
    as_json: Json = False,
    trust_code: TrustCode = False,
) -> None:
    """Score a trained model on a split, or on other data."""
    options: dict[str, Any] = {
        "split": split,
        "tasks": task or (),
        "workers": workers,
        "address": address,
        "trust_code": trust_code,
        "quiet": as_json,
    }
    output = sys.stdout  # bound now, because what Ray prints is later diverted

    def show(row: dict[str, float]) -> None:
        if as_json:
            print(json.dumps(row), file=output, flush=True)

    if sum(map(bool, (last, watch, out))) > 1 or (count and not watch):
        raise raytrain.InputError("give only one of --last, --watch and --out; --count needs --watch")
    if watch:
        raytrain.watch(run, overrides or (), count=count, on_scores=show, **options)
    elif last:
        for row in raytrain.evaluate_last(run, last, overrides or (), **options):
            show(row)
    else:
        show(raytrain.evaluate(run, overrides or (), out=out, **options))


@app.command()
def predict(
    run: ModelArgument,
    inputs: Annotated[list[str], typer.Argument(help="Images, videos, folders, globs, or lists of files.")],
    out: Annotated[str, typer.Option(help="The folder to write.")],
    task: Tasks = None,
    overlays: Annotated[bool, typer.Option("--overlays", help="Also draw the predictions on each input.")] = False,
    also: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Further files: probabilities, mat.")] = None,
    tile: Annotated[
        int | None, typer.Option(metavar="PIXELS", help="Find boxes and masks in overlapping tiles of this size.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier predictions in --out.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Ray Data workers, or 0. Default: by the inputs' number.")
    ] = None,
    address: Address = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a trained model's predictions for images and videos."""
    options: dict[str, Any] = {"overlays": overlays, "also": also or (), "tile": tile}
    options |= {"overwrite": overwrite, "workers": workers}
    predictions = raytrain.predict(
        run, inputs, overrides or (), out=out, tasks=task or (), address=address, trust_code=trust_code, **options
    )
    if predictions.unreadable:
        raise raytrain.InputError("\n  ".join(["these inputs were not predicted:", *predictions.unreadable]))


@app.command()
def export(
    run: ModelArgument,
    out: Annotated[str, typer.Option(help="The file to write.")],
    overrides: Overrides = None,
    format: Annotated[
        str | None, typer.Option(help="onnx, pt2 or safetensors. Default: by the suffix of --out.")
    ] = None,
    task: Tasks = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="Take BGR images, as OpenCV and DeepSORT have them.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a trained model as one file, and check that file against the model."""
    raytrain.export(run, overrides or (), out=out, format=format, tasks=task or (), bgr=bgr, trust_code=trust_code)


@app.command()
def score(
    format: Annotated[str, typer.Argument(help=f"The benchmark: {', '.join(SCORERS)}.")],
    truth: str,
    predictions: str,
    options: Overrides = None,
    as_json: Json = False,
) -> None:
    """Score predictions on disk by a benchmark's official rules."""
    scores = raytrain.score(format, truth, predictions, options or ())
    if as_json:
        print(json.dumps(scores))
        return
    for name, value in scores.items():
        print(f"{name:{max(map(len, scores))}}  {value if isinstance(value, int) else f'{value:.6f}'}")


@app.command()
def embed_detections(
    run: ModelArgument,
    sequences: Annotated[str, typer.Argument(help="A MOTChallenge sequence, or a folder of them.")],
    out: Annotated[str, typer.Option(help="The folder for the <sequence>.npy files.")],
    task: Annotated[str | None, typer.Option(help="Needed if there are several embedding tasks.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Add appearance features to a sequence's detections, for DeepSORT."""
    raytrain.embed_detections(run, sequences, out=out, task=task, trust_code=trust_code)


@app.command()
def import_hypes(
    file: Annotated[str, typer.Argument(help="A JSON file of MultiNet, KittiSeg, KittiBox or KittiClass.")],
    data: Annotated[str | None, typer.Option(help="The data folder. Default: TV_DIR_DATA, else ../DATA.")] = None,
) -> None:
    """Print a MultiNet configuration as a recipe."""
    print(raytrain.import_hypes(file, data=data), end="")


@app.command("list")
def catalogue(
    kind: Annotated[str | None, typer.Argument(help="Only types, formats, recipes, datasets or sweeps.")] = None,
) -> None:
    """Show the task types, formats, recipes, datasets and sweeps."""
    raytrain.catalogue(kind)


@app.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    print(json.dumps(raytrain.schema(), indent=1))


def main() -> None:
    app(prog_name="raytrain")
