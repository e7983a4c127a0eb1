import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.errors import InputError, some
from raytrain.scorers.base import Say, Scorer
from raytrain.storage import StoragePath
from raytrain.tasks.clips.frames import joined
from raytrain.tasks.video.fusion import softmax, top_accuracy


class Fusion(Scorer):
    """Both arguments are a `logits.parquet` of `eval --out`: A and B. It gives the accuracy of w A + (1 - w) B."""

    probabilities: bool = False
    """Weigh probabilities, and not logits."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        (one, classes), (other, other_classes) = _read(truth), _read(predictions)
        if differing := sorted(set(classes) ^ set(other_classes)):
            raise InputError(f"only one of the two runs has the classes {some(differing)}")
        other = joined(str(predictions), one, other, whole=True)
        first, second = (np.array(each["logits"].to_pylist()) for each in (one, other))
        second = second[:, [other_classes.index(name) for name in classes]]
        first, second = (softmax(each) if self.probabilities else each for each in (first, second))
        labels = np.array([classes.index(name) for name in one["label"].to_pylist()])
        found = {tenths / 10: top_accuracy(tenths * first + (10 - tenths) * second, labels) for tenths in range(11)}
        best = max(found, key=found.__getitem__)
        return {
            "accuracy": found[best],
            "weight": best,
            **{f"accuracy/{weight}": each for weight, each in found.items()},
        }


def _read(place: StoragePath) -> tuple[pa.Table, list[str]]:
    file = place / "logits.parquet" if place.is_folder() else place
    try:
        with file.open() as opened:
            table = pq.read_table(opened)
        return table.select(["name", "label", "logits"]), json.loads(table.schema.metadata[b"classes"])
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not the logits that `raytrain eval RUN --out` writes: {error}") from None
