"""A task type in a user's own module. It lets a drill see when validation is under way."""

import time
from pathlib import Path

from raytrain.tasks.classification.spec import ClassificationSpec
from raytrain.tasks.classification.task import Classification


class WatchedSpec(ClassificationSpec):
    mark: str | None = None
    pause: float = 0.0


class Watched(Classification):
    Spec = WatchedSpec

    def losses(self, outputs, batch):
        time.sleep(self.spec.pause if outputs["logits"].requires_grad else 0)
        return super().losses(outputs, batch)

    def tally(self, outputs, batch):
        if self.spec.mark:
            Path(self.spec.mark).touch()
        return super().tally(outputs, batch)
