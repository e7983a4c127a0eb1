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
    """Fuse probabilities instead of logits."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        table_a, classes = _read(truth)
        table_b, classes_b = _read(predictions)
        if differing := sorted(set(classes) ^ set(classes_b)):
            raise InputError(f"only one of the two runs has the classes {some(differing)}")
        table_b = joined(str(predictions), table_a, table_b, whole=True)
        scores_a, scores_b = (np.array(table["logits"].to_pylist()) for table in (table_a, table_b))
        scores_b = scores_b[:, [classes_b.index(name) for name in classes]]
        if self.probabilities:
            scores_a, scores_b = softmax(scores_a), softmax(scores_b)
        labels = np.array([classes.index(name) for name in table_a["label"].to_pylist()])
        accuracies = {}
        for tenths in range(11):
            accuracies[tenths / 10] = top_accuracy(tenths * scores_a + (10 - tenths) * scores_b, labels)
        best = max(accuracies, key=accuracies.__getitem__)
        by_weight = {f"accuracy/{weight}": accuracy for weight, accuracy in accuracies.items()}
        return {"accuracy": accuracies[best], "weight": best, **by_weight}


def _read(path: StoragePath) -> tuple[pa.Table, list[str]]:
    file = path / "logits.parquet" if path.is_folder() else path
    try:
        with file.open() as opened:
            table = pq.read_table(opened)
        return table.select(["name", "label", "logits"]), json.loads(table.schema.metadata[b"classes"])
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not the logits that `raytrain eval RUN --out` writes: {error}") from None
