"""`eval --watch`: scores each checkpoint of a live run once."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from raytrain.background import repeating
from raytrain.checkpoint.scoreboard import BEAT_SECONDS, Scores
from raytrain.checkpoint.store import Damaged
from raytrain.checkpoint.train_state import TrainState
from raytrain.errors import InputError, redact
from raytrain.folders.control import Control
from raytrain.folders.lock import locked
from raytrain.folders.run import RunFolder
from raytrain.formats.names import refusing_undecodable_names
from raytrain.recipe.loading import Overrides, load_recipe, parse_overrides
from raytrain.recipe.schema import Validation
from raytrain.serving.outputs import refusing_unwritable
from raytrain.serving.overrides import refuse_ignored
from raytrain.signals import Signals
from raytrain.storage import Location, StoragePath
from raytrain.tracking.display import Display
from raytrain.tracking.mlflow_sync import ScoresMirror, following
from raytrain.tracking.report import write_report

_POLL_SECONDS = 0.25


@refusing_undecodable_names()
def watch(
    run: Location,
    overrides: Overrides = (),
    *,
    count: int | None = None,
    split: str = "val",
    tasks: Collection[str] = (),
    workers: int = 0,
    address: str | None = None,
    on_scores: Callable[[dict[str, float]], None] | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> list[dict[str, float]]:
    """Score a run's checkpoints as they come, until training ends or `count` are done. The run need not exist yet.

    The scores go to `checkpoints/scores.json`, and to the run in MLflow as `eval/...` at each checkpoint's step.
    """
    folder, display, rows, scorer = RunFolder(StoragePath.parse(run)), Display(quiet), [], None
    board = folder.checkpoints.scoreboard
    with Signals().caught(), contextlib.ExitStack() as stack:
        _await_run(folder, display)
        stack.enter_context(locked(folder.checkpoints.folder, "another watcher is scoring"))
        stack.callback(board.leave)
        stack.enter_context(repeating(board.beat, BEAT_SECONDS))
        recipe = load_recipe(folder.recipe_keys(), overrides, trust_code=trust_code)
        refuse_ignored(overrides, recipe, tasks, "eval", has_workers=workers > 0)
        scores = _continued(folder, f"{split} {sorted(tasks)} {dict(parse_overrides(overrides))}")
        stack.enter_context(following(ScoresMirror(folder), folder.root, recipe, display.warn))
        # Only now: until the first beat, checkpoints may be pruned.
        from raytrain.inference.evaluate import CheckpointScorer
        from raytrain.inference.locating import open_step

        for step in _unscored(folder, scores.steps):
            try:
                trained = open_step(folder, step, overrides, tasks, trust_code)
            except Damaged as error:
                display.warn(f"The checkpoint of step {step} was pruned or cannot be read; passing over it. {error}")
                continue
            scorer = scorer or CheckpointScorer(trained, split, workers, address, display, stack)
            rows.append(scorer(trained))
            scores.rows.append(rows[-1])
            if recipe.validation.watcher and split == "val" and not (tasks or overrides):
                _judge(scores, recipe.validation, trained.tasks)
            with refusing_unwritable(board.file):
                board.write(scores)
            if on_scores:
                on_scores(rows[-1])
            if len(rows) == count:
                break
        if folder.result_file.is_file() and (last := folder.checkpoints.latest(verify=False)):
            folder.checkpoints.prune(recipe.keep_checkpoints, last.state, expects_watcher=True)
            folder.name_best()
            write_report(folder, recipe)
    return rows


def _await_run(folder: RunFolder, display: Display) -> None:
    if folder.root.is_file() or (folder.root / "checkpoint.json").is_file():
        raise InputError(f"--watch takes a run folder, which {folder} is not")
    if not folder.exists():
        display.warn(f"Waiting for a run in {folder}")
    while not folder.exists():
        if (folder.root / "stages.json").is_file():
            raise InputError(f"{folder} holds stages; watch the folder of one of them")
        time.sleep(_POLL_SECONDS)
    folder.identity()


def _continued(folder: RunFolder, of: str) -> Scores:
    board = folder.checkpoints.scoreboard
    scores, of = board.read(), redact(of)
    if scores.rows and scores.of != of:
        raise InputError(f"{board.file} holds scores with other settings ({scores.of}); use those, or remove the file")
    scores.of = of
    return scores


def _unscored(folder: RunFolder, done: set[int]) -> Iterator[int]:
    """Ends when training has finished, or has been seen to stop."""
    was_training = False
    while True:
        is_training = Control(folder).attempt_file.is_file()
        has_ended = folder.result_file.is_file() or (was_training and not is_training)
        was_training |= is_training
        if steps := [step for step in folder.checkpoints.steps() if step not in done]:
            done.add(steps[0])
            yield steps[0]
        elif has_ended:
            return
        else:
            time.sleep(_POLL_SECONDS if folder.root.is_local else 10 * _POLL_SECONDS)


def _judge(scores: Scores, spec: Validation, tasks: Mapping[str, Any]) -> None:
    """As training would have."""
    from raytrain.evaluation.metrics import noise_of

    state = TrainState()
    for row in scores.rows:
        state.step = int(row["step"])
        state.record(row, spec, noise_of(spec.metric, row, tasks))
    scores.best_step, scores.peak_step = state.best_step, state.peak_step
