"""`eval`: scores stored checkpoints."""

import contextlib
import itertools
from collections.abc import Collection

from raytrain.checkpoint.store import Damaged
from raytrain.cluster import inference
from raytrain.cluster.worker import local_device
from raytrain.devices import tuned
from raytrain.errors import InputError
from raytrain.evaluation.offline import build_evaluator, load_eval_data
from raytrain.folders.run import RunFolder
from raytrain.folders.stages import current_run
from raytrain.formats.names import refusing_undecodable_names
from raytrain.inference.locating import open_step, open_trained
from raytrain.recipe.loading import Overrides
from raytrain.serving.outputs import OutputFolder
from raytrain.serving.overrides import refuse_ignored
from raytrain.serving.predictor import batched
from raytrain.serving.trained import Trained
from raytrain.signals import Signals
from raytrain.storage import Location, StoragePath
from raytrain.tasks.reporting import png
from raytrain.tracking.display import Display, number

_FILES_PER_WRITE = 64
Row = dict[str, float]
"""`step`, and the metrics under their names in `metrics.jsonl`."""


@refusing_undecodable_names()
def evaluate(
    run: Location,
    overrides: Overrides = (),
    *,
    split: str = "val",
    tasks: Collection[str] = (),
    workers: int = 0,
    address: str | None = None,
    out: Location | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> Row:
    """Score a run's best checkpoint, one checkpoint, an exported safetensors file, or `runs:/<MLflow id>`.

    Override a task's `data` to score another dataset. `out` is a folder for pictures and other details.
    """
    with Signals().caught(), contextlib.ExitStack() as stack:
        trained = open_trained(run, overrides, tasks, trust_code)
        refuse_ignored(overrides, trained.recipe, tasks, "eval", has_workers=workers > 0)
        outputs = OutputFolder(StoragePath.parse(out), "eval") if out else None
        if outputs:
            outputs.claim(trained.tasks)
            outputs.begin()
        return CheckpointScorer(trained, split, workers, address, Display(quiet), stack)(trained, outputs)


@refusing_undecodable_names()
def evaluate_last(
    run: Location,
    count: int,
    overrides: Overrides = (),
    *,
    split: str = "val",
    tasks: Collection[str] = (),
    workers: int = 0,
    address: str | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> list[Row]:
    """Score the last `count` checkpoints that a run folder keeps, oldest first."""
    folder, display, rows, scorer = (
        RunFolder.existing(current_run(StoragePath.parse(run)).uri),
        Display(quiet),
        [],
        None,
    )
    if not (steps := folder.checkpoints.steps()[-count:]):
        raise InputError(f"{folder} has no checkpoint yet")
    with Signals().caught(), contextlib.ExitStack() as stack:
        for step in steps:
            try:
                trained = open_step(folder, step, overrides, tasks, trust_code)
            except Damaged as error:
                raise InputError(str(error)) from None
            refuse_ignored(overrides, trained.recipe, tasks, "eval", has_workers=workers > 0)
            scorer = scorer or CheckpointScorer(trained, split, workers, address, display, stack)
            rows.append(scorer(trained))
    return rows


class CheckpointScorer:
    """Reads the data and starts the workers once, for any number of one run's checkpoints."""

    def __init__(
        self,
        first: Trained,
        split: str,
        workers: int,
        address: str | None,
        display: Display,
        stack: contextlib.ExitStack,
    ) -> None:
        self.display = display
        data = load_eval_data(first.recipe, first.tasks, first.stored_tasks, first.overridden, split, display.warn)
        self.evaluator = build_evaluator(data, local_device(0 if workers else None))
        first.load_into(self.evaluator.model)  # weights that do not fit are refused before Ray starts
        self._run_on_workers = None
        if workers:
            request = stack.enter_context(inference.connected(first.recipe, workers, address))
            self._run_on_workers = stack.enter_context(inference.eval_workers(data, request))

    def __call__(self, trained: Trained, out: OutputFolder | None = None) -> Row:
        trained.load_into(self.evaluator.model)
        if self._run_on_workers:
            by_rank = self._run_on_workers(trained.weights)
        else:
            with tuned(self.evaluator.model.device):
                by_rank = [self.evaluator.run_shard(0, 1)]
        result = self.evaluator.summarize(by_rank, drawing=bool(out))
        self.display.say(f"Step {trained.step}")
        rows = [[name, number(value)] for name, value in (result.metrics | result.speeds).items()]
        self.display.table(["metric", "value"], rows)
        if out:
            for name, preview in result.previews.items():
                pictures = {"preview.png": preview.typical, "worst.png": preview.worst}
                encoded = [(file, png(picture)) for file, picture in pictures.items() if picture]
                for batch in batched(itertools.chain(encoded, self.evaluator.files(name, by_rank)), _FILES_PER_WRITE):
                    out.write({f"{name}/{file}": content for file, content in batch})
            out.merge_records()
        return {"step": trained.step, **result.metrics}
