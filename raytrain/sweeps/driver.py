"""One attempt at a sweep: check it, run what is left of it, and write what was found."""

import contextlib
import json
import shlex

from raytrain.cluster import resources, session
from raytrain.cluster.reach import within_reach
from raytrain.errors import Stopped, TrainingError
from raytrain.evaluation.metrics import headlines
from raytrain.folders.control import Control
from raytrain.folders.lock import locked
from raytrain.folders.sweep import SweepFolder, SweepResult
from raytrain.recipe.changes import continuing, fixed_keys
from raytrain.recipe.fields import flatten
from raytrain.recipe.schema import Recipe
from raytrain.recipe.sweep import Sweep
from raytrain.signals import Signals
from raytrain.splits import datasets
from raytrain.storage import JOB_FOLDER
from raytrain.sweeps import checks, sweep_report
from raytrain.sweeps.mlflow_sweep import SweepMirror
from raytrain.sweeps.population import Population
from raytrain.tracking.display import Display, command
from raytrain.tracking.mlflow_sync import following, read_link


def run_sweep(sweep: Sweep, recipe: Recipe, folder: SweepFolder, address: str | None, display: Display) -> SweepResult:
    signals = Signals()
    address = session.cluster_address(address)
    with signals.caught(), contextlib.ExitStack() as stack:
        folder.refuse_foreign_files()
        recipe = continuing(recipe, folder.definition())
        checks.refuse_bad_space(sweep, recipe)
        plan = None if address or session.is_connected() else resources.private_trials(recipe, sweep)
        job, scorer = checks.first_job(sweep, recipe, display.say)
        recipe = checks.scheduled(sweep, recipe, job)
        stack.enter_context(locked(folder.root))
        ledger = folder.ledger(_definition(sweep, recipe, scorer.factors))
        population = Population(sweep, recipe, scorer, folder, ledger)
        folder.write_ledger(ledger)
        if not population.is_done:
            datasets.fill_caches(job.data)
            stack.enter_context(session.logged_session(address, plan.private_cpus if plan else 0, folder.ray_log))
            plan = plan or resources.shared_trials(recipe, sweep, display.say)
            within_reach(job, folder.ledger_file, display.say, may_ship=False)  # each trial lists the data itself
        mirror = SweepMirror(folder, ledger, sweep)
        with following(mirror, folder.root, recipe, display.say):
            if plan and not population.is_done:
                _run(population, plan, signals, display)
            best = population.best()
            if best:
                folder.best_file.write(population.recipe_of(best).as_yaml().encode())
            headline_names = list(headlines(job.tasks).values())
            sweep_report.write_report(folder, population.trials, best, sweep, scorer, headline_names)
            mirror.best = best
            mirror.status = "KILLED" if not population.is_done else "FINISHED" if best else "FAILED"
        result = folder.write_result(population.trials, best, scorer.description, read_link(folder.root).run_id)
    display.console.print(sweep_report.trial_table(population.trials, sweep, best))
    if not population.is_done:
        display.say(f"Stopped. The same command with --out {shlex.quote(str(folder))} continues the sweep.")
        raise Stopped(signals.received or 15)
    if best is None:
        raise TrainingError(f"every trial failed. The first: {population.trials[0].error}")
    display.say(f"\nBest by {scorer.description}: trial {best.id}, with {best.score:.4f}\nReport: {folder.report_file}")
    display.say(f"\nNext:\n  {command('raytrain')} train {shlex.quote(str(folder.best_file))}")
    display.mlflow_command(folder.root)
    return result


def _run(population: Population, plan: resources.Trials, signals: Signals, display: Display) -> None:
    from raytrain.sweeps.tuner import run_trials

    sweep = population.sweep

    def request_stop() -> None:
        display.say("Stopping the trials at a checkpoint. Signal again to stop at once.")
        population.is_stopping = True
        for number in list(population.running):
            Control(population.folder.trial(number)).stop()

    at_a_time = plan.concurrency if plan.request.private else f"up to {plan.concurrency}"
    display.say(f"{sweep.trial_count} trials, {at_a_time} at a time, in {population.folder}")
    with signals.caught(request_stop), sweep_report.live_table(display, population.trials, sweep):
        run_trials(population, plan)


def _definition(sweep: Sweep, recipe: Recipe, factors: dict[str, float]) -> dict[str, object]:
    """More trials may be added to a sweep, except to a population. Its scores must keep their meaning."""
    sweep_keys = sweep.model_dump(include={"space", "mode", "search", "scheduler"}, exclude_none=True)
    keys = flatten(sweep_keys) | {
        "metric": factors,
        "steps": recipe.steps,
        "epochs": recipe.epochs,
        "warm_start": recipe.as_dict()["warm_start"],
    }
    if sweep.scheduler != "none":
        keys["every.validate"] = recipe.every.validation
    if sweep.scheduler == "pbt":
        keys["trials"] = sweep.trial_count
    return dict(json.loads(JOB_FOLDER.sub(".", json.dumps(keys | fixed_keys(recipe)))))
