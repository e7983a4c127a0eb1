"""Runs a population's segments as Ray Tune trials."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raytrain.background import in_background, repeating
from raytrain.cluster import compat, nodes
from raytrain.cluster.resources import Trials, doublings
from raytrain.cluster.room import Demand, steps_between
from raytrain.cluster.scratch import scratch
from raytrain.folders.control import Control
from raytrain.folders.sweep import ENDED
from raytrain.host import default_environment
from raytrain.sweeps.population import Population
from raytrain.sweeps.trial import TrialActor, TrialContext

_ASHA_REDUCTION_FACTOR = 2
_NO_LAST_STEP = 2**40
_SECONDS_BETWEEN_COUNTS = 2.0


def run_trials(population: Population, plan: Trials) -> None:
    recipe, request = population.recipe, plan.request
    context = TrialContext(recipe.as_dict(), population.folder, population.scorer, request)
    # With workers of its own a trial's actor only waits, but Tune refuses to reserve nothing at all.
    bundle = request.worker.bundle if request.most == 1 else {"memory": 1 << 20}
    actor = tune.with_parameters(TrialActor, context=context)
    trainable = tune.with_resources(actor, tune.PlacementGroupFactory([bundle]))
    slots = _TrialSlots(population, plan)
    # With a searcher of ours, Tune would start one trial at a time.
    pending = default_environment({"TUNE_MAX_PENDING_TRIALS_PG": str(plan.concurrency)})
    with scratch() as unused_storage, pending, slots.watched():
        tuner = tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=_SegmentSearcher(population, slots),
                scheduler=_asha(population) if population.sweep.scheduler == "asha" else None,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=str(unused_storage),
                verbose=0,
                callbacks=[_Bookkeeper(population)],
                failure_config=tune.FailureConfig(max_failures=recipe.cluster.max_restarts),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        in_background(tuner.fit).result()  # on the main thread, Tune would take over SIGINT


class _TrialSlots:
    """How many trials the cluster holds now. It asks for nodes for the rest, since a trial that is suggested before
    it can start would learn nothing from those that end meanwhile."""

    def __init__(self, population: Population, plan: Trials) -> None:
        self.population, self.plan, self.count = population, plan, plan.concurrency
        self._demand, self._asked = Demand(plan.request.worker), 0

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if self.plan.request.private:
            yield
            return
        self._count_nodes()
        with contextlib.closing(self._demand), repeating(self._update, _SECONDS_BETWEEN_COUNTS):
            yield

    def _count_nodes(self) -> None:
        self.count = max(1, self.plan.held_by(nodes.live_nodes()))

    def _update(self) -> None:
        self._count_nodes()
        population = self.population
        unfinished = population.sweep.trial_count - sum(trial.status in ENDED for trial in list(population.trials))
        missing = max(0, min(self.plan.concurrency, unfinished) - self.count)
        if self._asked and (self._demand.held() or missing != self._asked):
            self._demand.close()  # what it held is left to the trials until the next poll
            self._asked = 0
        elif missing and not self._asked and not compat.autoscaler().is_absent:
            self._demand.ask(self.plan.request.most * trials for trials in steps_between(doublings(missing)))
            self._asked = missing


class _Unsaved:
    """Tune pickles what it is given into snapshots that nothing here reads: the ledger is the sweep's state."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _SegmentSearcher(_Unsaved, Searcher):
    def __init__(self, population: Population, slots: _TrialSlots) -> None:
        super().__init__(metric="signed_score", mode="max")
        self.population, self.slots = population, slots

    def suggest(self, trial_id: str) -> Any:
        population = self.population
        if len(population.running) >= self.slots.count:
            return None
        if segment := population.next_segment():
            Control(population.folder.trial(segment.trial)).clear()
            return {"segment": dataclasses.asdict(segment)}
        return None if population.running else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "w").close()


class _Bookkeeper(_Unsaved, tune.Callback):
    def __init__(self, population: Population) -> None:
        self.population = population

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if "metrics" in result:
            self.population.record(trial.config["segment"]["trial"], result["step"], dict(result["metrics"]))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        number, result = trial.config["segment"]["trial"], trial.last_result
        if "status" not in result:  # the scheduler ended it
            Control(self.population.folder.trial(number)).stop()
        self.population.end_segment(number, result.get("status", "stopped"), result.get("error"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        number = trial.config["segment"]["trial"]
        self.population.end_segment(number, "failed", f"its process was lost: {trial.get_error()}")


class _Asha(ASHAScheduler):
    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision: str = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if result.get("is_last") else decision


@dataclass(frozen=True)
class _PastTrial:
    trial_id: str


def _asha(population: Population) -> ASHAScheduler:
    """Rungs at the first, second, fourth... validation, which remember the trials from before an interruption."""
    first_rung = population.recipe.every.validation
    scheduler = _Asha("step", "signed_score", "max", _NO_LAST_STEP, first_rung, _ASHA_REDUCTION_FACTOR)
    for trial in population.trials:
        if trial.status in ("finished", "stopped"):
            past = _PastTrial(f"past-{trial.id}")
            scheduler.on_trial_add(None, past)
            for step, score in trial.scores:
                scheduler.on_trial_result(None, past, {"step": step, "signed_score": population.scorer.sign * score})
    return scheduler
