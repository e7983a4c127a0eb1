"""Task types in a user's own module. They let a drill see validation, and slow training down."""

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


class HeldSpec(ClassificationSpec):
    hold: str = ""


class Held(Classification):
    """Each forward pass of training takes a second while the file `hold` exists."""

    Spec = HeldSpec

    def losses(self, outputs, batch):
        time.sleep(outputs["logits"].requires_grad and Path(self.spec.hold).exists())
        return super().losses(outputs, batch)
