"""How long training stands still for a checkpoint of 100 million parameters with AdamW's state."""

import tempfile
import time

ENCODER = {"model": "resnet18", "options": {"channels": [64, 128, 256, 1856]}}
CADENCE, SAVES = 10, 3


def seconds() -> tuple[list[float], ...]:
    """Of `torch.save`, of raytrain's pause, and of that together with what the steps beside the writing thread lose."""
    import torch

    from raytrain.cluster.worker import opened_trainer
    from raytrain.data.prefetcher import read_here
    from raytrain.devices import CPU
    from raytrain.distributed.context import DistributedContext
    from raytrain.folders.control import Control
    from raytrain.folders.run import RunFolder
    from raytrain.recipe.loading import load_recipe
    from raytrain.runs.preparing import prepare
    from raytrain.storage import StoragePath

    task = {"type": "classification", "data": {"format": "shapes"}, "size": 64, "batch": 16}
    recipe = load_recipe({"steps": 1000, "encoder": ENCODER, "tasks": {"a": task}, "keep_checkpoints": 1})
    job, _ = prepare(recipe, print)
    saves, pauses, losses = [], [], []

    def timed(work) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(StoragePath.parse(folder))
        with opened_trainer(job, run, Control(run).new_attempt(), DistributedContext(CPU), read_here, None) as trainer:

            def steps() -> None:
                for _ in range(CADENCE):
                    trainer.step(trainer.state.step)
                    trainer.state.step += 1

            steps()
            for _ in range(SAVES):
                state = trainer.model.state_dict() | trainer.step.optimizer.state_dict()
                undisturbed = timed(steps)
                pauses.append(timed(trainer.save))
                losses.append(pauses[-1] + timed(steps) - undisturbed)
                trainer.writer.flush()
                saves.append(timed(lambda state=state: torch.save(state, f"{folder}/{len(saves)}.pt")))
    return saves, pauses, losses[1:]
