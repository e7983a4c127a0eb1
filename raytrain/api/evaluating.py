"""`eval`: scores stored checkpoints."""

import contextlib
import os
import posixpath
from collections.abc import Collection, Iterator

from raytrain.api.signals import Signals
from raytrain.cluster import inference
from raytrain.cluster.worker import own_device
from raytrain.engine.checkpoints import Damaged
from raytrain.engine.evaluating import Examiner, prepare_exam
from raytrain.engine.validation import Share
from raytrain.errors import InputError
from raytrain.formats.base import stem
from raytrain.recipe.loading import Overrides
from raytrain.serving.trained import Trained
from raytrain.storage import Place
from raytrain.tasks.reporting import png
from raytrain.tracking.display import Display, number
from raytrain.tracking.locating import Location, open_step, open_trained
from raytrain.tracking.run_folder import RunFolder

Row = dict[str, float]
"""`step`, and the metrics under their names in `metrics.jsonl`."""


def evaluate(
    run: Location,
    overrides: Overrides = (),
    *,
    split: str = "val",
    tasks: Collection[str] = (),
    workers: int = 0,
    address: str | None = None,
    out: Location | None = None,
    quiet: bool = False,
) -> Row:
    """Score a run's best checkpoint, one checkpoint, an exported safetensors file, or `runs:/<MLflow id>`.

    Override a task's `data` to score another dataset. `out` is a folder for pictures of the results.
    """
    with Signals().caught(), contextlib.ExitStack() as stack:
        trained = open_trained(run, overrides, tasks)
        return Evaluator(trained, split, workers, address, Display(quiet), stack)(
            trained, Place.parse(out) if out else None
        )


def evaluate_last(
    run: Location,
    count: int,
    overrides: Overrides = (),
    *,
    split: str = "val",
    tasks: Collection[str] = (),
    workers: int = 0,
    address: str | None = None,
    quiet: bool = False,
) -> list[Row]:
    """Score the last `count` checkpoints that a run folder keeps, oldest first."""
    folder, display, rows, evaluator = RunFolder.existing(os.fspath(run)), Display(quiet), [], None
    if not (steps := folder.checkpoints.steps()[-count:]):
        raise InputError(f"{folder} has no checkpoint yet")
    with Signals().caught(), contextlib.ExitStack() as stack:
        for step in steps:
            try:
                trained = open_step(folder, step, overrides, tasks)
            except Damaged as error:
                raise InputError(str(error)) from None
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
        self.display, self.exam = display, prepare_exam(first.recipe, first.tasks, split, display.warn)
        self.own = Examiner(self.exam, own_device(0 if workers else None))
        first.fill(self.own.model.weights())
        self._remote = None
        if workers:
            request = stack.enter_context(inference.connected(first.recipe, workers, address))
            self._remote = stack.enter_context(inference.examiners(self.exam, request))

    def __call__(self, trained: Trained, out: Place | None = None) -> Row:
        trained.fill(self.own.model.weights())
        shares = self._remote(trained.weights) if self._remote else [self.own.share(None, 0, 1)]
        scores = self.own.validator.scores(shares, drawing=bool(out))
        self.display.say(f"Step {trained.step}")
        self.display.table(
            ["metric", "value"], [[name, number(each)] for name, each in (scores.metrics | scores.speeds).items()]
        )
        for name, preview in scores.previews.items() if out else ():
            (out / f"{name}.png").write(png(preview))  # type: ignore[operator]
            for file, picture in self._details(name, shares):
                (out / f"{name}/{file}.png").write(picture)  # type: ignore[operator]
        return {"step": trained.step, **scores.metrics}

    def _details(self, name: str, shares: list[dict[str, Share]]) -> Iterator[tuple[str, bytes]]:
        files = self.exam.splits[name].table["image"]
        for row, picture in self.own.validator.details(name, shares):
            file = files[row].as_py()
            yield f"{row:06d}{f'-{stem(posixpath.basename(file))}' if isinstance(file, str) else ''}", png(picture)
