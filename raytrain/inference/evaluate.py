"""`eval`: scores stored checkpoints."""

import contextlib
import itertools
from collections.abc import Collection

from raytrain.checkpoint.store import Damaged
from raytrain.cluster import inference
from raytrain.cluster.worker import own_device
from raytrain.errors import InputError
from raytrain.evaluation.offline import Examiner, prepare_exam
from raytrain.folders.run import RunFolder
from raytrain.folders.stages import own_run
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
        return Evaluator(trained, split, workers, address, Display(quiet), stack)(trained, outputs)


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
    folder, display, rows, evaluator = RunFolder.existing(own_run(StoragePath.parse(run)).uri), Display(quiet), [], None
    if not (steps := folder.checkpoints.steps()[-count:]):
        raise InputError(f"{folder} has no checkpoint yet")
    with Signals().caught(), contextlib.ExitStack() as stack:
        for step in steps:
            try:
                trained = open_step(folder, step, overrides, tasks, trust_code)
            except Damaged as error:
                raise InputError(str(error)) from None
            refuse_ignored(overrides, trained.recipe, tasks, "eval", has_workers=workers > 0)
            evaluator = evaluator or Evaluator(trained, split, workers, address, display, stack)
            rows.append(evaluator(trained))
    return rows


class Evaluator:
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
        self.exam = prepare_exam(first.recipe, first.tasks, first.stored_tasks, first.overridden, split, display.warn)
        self.own = Examiner(self.exam, own_device(0 if workers else None))
        first.fill(self.own.model.weights())
        self._remote = None
        if workers:
            request = stack.enter_context(inference.connected(first.recipe, workers, address))
            self._remote = stack.enter_context(inference.examiners(self.exam, request))

    def __call__(self, trained: Trained, out: OutputFolder | None = None) -> Row:
        trained.fill(self.own.model.weights())
        shares = self._remote(trained.weights) if self._remote else [self.own.share(None, 0, 1)]
        scores = self.own.validator.scores(shares, drawing=bool(out))
        self.display.say(f"Step {trained.step}")
        self.display.table(
            ["metric", "value"], [[name, number(each)] for name, each in (scores.metrics | scores.speeds).items()]
        )
        if out:
            for name in self.exam.splits:
                pictures = {"preview.png": scores.views[name].preview, "worst.png": scores.views[name].worst}
                previews = [(file, png(picture)) for file, picture in pictures.items() if picture]
                files = itertools.chain(previews, self.own.validator.files(name, shares))
                for batch in batched(files, _FILES_PER_WRITE):
                    out.write({f"{name}/{file}": content for file, content in batch})
            out.merge_records()
        return {"step": trained.step, **scores.metrics}
