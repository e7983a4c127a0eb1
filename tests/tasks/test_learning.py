"""Every task type, trained from scratch for a few seconds, clearly beats chance on generated samples it never saw."""

import pytest
from helpers import job_of, recipe, task, train

from raytrain import registry

ENCODER = {"model": "resnet10t", "options": {"channels": [16, 16, 32, 32], "stem_width": 8}}
SHAPES = {"format": "shapes", "samples": 300, "val_samples": 90}
IDENTITIES = {"format": "shapes", "label": "identity", "views": 6, "samples": 600, "val_samples": 180}
ROADS = {"format": "road_scenes", "samples": 100, "val_samples": 30}
TEXTURES = {"format": "textures", "photos": 10, "points": 30, "views": 3, "val_fraction": 0.3}
VIDEOS = {"format": "moving_shapes", "samples": 160, "val_samples": 60}


class Case:
    """`chance` is about the best that the headline `metric` gets without learning from the pixels: by an untrained
    model, or by one that was trained on noise in their place. `required` lies about half way from there to the worst
    score of several seeds, since other processors round differently."""

    def __init__(self, metric, chance, required, steps, lr=0.01, **task_keys):
        self.metric, self.chance, self.required, self.steps, self.lr = metric, chance, required, steps, lr
        self.task_keys = {"size": 32, "batch": 16, "augment": False} | task_keys


# An overlap of 0.3 is CULane's looser limit. At this size a lane's stroke is 2 pixels wide.
LANES = {"size": [48, 128], "batch": 8, "width": 16, "kernel": 5, "iou": 0.3, "background_weight": 0.1, "dropout": 0}
CASES = {
    "attributes": Case("score", chance=0.5, required=0.7, steps=120, data=SHAPES, batch=32, augment={}),
    "captioning": Case("cider", chance=2.4, required=4.5, steps=180, data=VIDEOS, tap="layer3", hidden=32, dropout=0),
    "classification": Case("accuracy", chance=0.42, required=0.7, steps=100, data=SHAPES, batch=32, augment={}),
    "detection": Case("ap", chance=0.1, required=0.3, steps=150, data=SHAPES),
    "embedding": Case("rank1", chance=0.25, required=0.5, steps=120, data=IDENTITIES, batch=32, tap="layer2"),
    "lanes": Case("f1", chance=0.15, required=0.4, steps=200, lr=0.03, data=ROADS, **LANES),
    "local_features": Case("error", chance=0.12, required=0.06, steps=80, data=TEXTURES, batch=32),
    "segmentation": Case("miou", chance=0.25, required=0.5, steps=150, data=SHAPES, width=16),
    "video": Case("accuracy", chance=0.57, required=0.8, steps=80, data=VIDEOS),
}


def recipe_for(kind):
    case = CASES[kind]
    tasks = {"a": task(kind, **case.task_keys)}
    return recipe(tasks, seed=0, steps=case.steps, encoder=ENCODER, optimizer={"lr": case.lr}, every={"log": 50})


@pytest.mark.parametrize("kind", registry.TASK_TYPES)
def test_every_task_type_beats_chance_and_draws_a_preview(tmp_path, kind):
    assert kind in CASES, f"add a case for the task type {kind}"
    case, keys = CASES[kind], recipe_for(kind)
    result = train(tmp_path, keys)

    score = result.metrics[f"val/a/{case.metric}"]
    assert case.chance < case.required < score or score < case.required < case.chance

    metric_names = job_of(keys).tasks["a"].metric_names
    assert metric_names[0] == case.metric
    declared = {f"val/a/{name}" for name in metric_names if "/" not in name}
    # No shape is a large object, and there are more than two of them.
    declared -= {"val/a/ap_large"} | ({"val/a/average_precision"} if kind == "classification" else set())
    assert {name for name in result.metrics if name.count("/") < 3} == declared | {"val/a/samples", "val/score"}
    assert (tmp_path / f"previews/a-{case.steps:08d}.png").stat().st_size > 1000
