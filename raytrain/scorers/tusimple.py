import numpy as np

from raytrain.errors import InputError, some
from raytrain.formats.tusimple import Record, read_records
from raytrain.scorers.base import Say, Scorer
from raytrain.storage import StoragePath
from raytrain.tasks.lanes.official import tusimple_metrics


class Tusimple(Scorer):
    """Both sides are files of JSON lines."""

    time_limit: bool = True
    """The official rule: an image whose `run_time` is over 200 ms scores nothing."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        file = predictions / "predictions.json" if predictions.is_folder() else predictions
        truths = list(read_records(truth))
        by_image = {record.file: record for record in read_records(file, needs_rows=False)}
        if lacking := [record.file for record in truths if record.file not in by_image]:
            extent = "matches no image" if len(lacking) == len(truths) else f"lacks {len(lacking):,} images"
            held = some(list(by_image), 3) or "none"
            raise InputError(f"{file} {extent}: expected {some(lacking, 3)}; it has {held}")
        if not truths:
            raise InputError(f"{truth} lists no images")
        if self.time_limit and (slow := sum(by_image[record.file].milliseconds > 200 for record in truths)):
            say(f"{slow:,} images took over 200 ms, and so score nothing; time_limit=false scores them.")
        accuracy, fp, fn = np.mean([self._metrics(record, by_image[record.file]) for record in truths], axis=0).tolist()
        return {"accuracy": accuracy, "fp": fp, "fn": fn, "images": len(truths)}

    def _metrics(self, truth: Record, predicted: Record) -> tuple[float, float, float]:
        assert truth.rows is not None
        rows, lanes = truth.rows, predicted.lanes
        # A prediction that lists its h_samples may have more of them than the ground truth.
        listed = [] if predicted.rows is None else predicted.rows.tolist()
        if np.isin(rows, listed).all() and all(len(lane) == len(listed) for lane in lanes):
            indices = [listed.index(row) for row in rows]
            lanes = [lane[indices] for lane in lanes]
        if any(len(lane) != len(rows) for lane in lanes):
            raise InputError(f"{predicted.where}: each lane needs one x for each of the truth's {len(rows)} h_samples")
        return tusimple_metrics(truth.lanes, lanes, rows, predicted.milliseconds * self.time_limit)
