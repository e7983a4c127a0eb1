import numpy as np

from raytrain.errors import InputError, some
from raytrain.formats.tusimple import Record, read_records
from raytrain.scorers.base import Say, Scorer
from raytrain.storage import StoragePath
from raytrain.tasks.lanes.official import tusimple_figures


class Tusimple(Scorer):
    """Both sides are files of JSON lines."""

    time_limit: bool = True
    """As officially, an image whose `run_time` is over 200 ms scores nothing."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        file = predictions / "predictions.json" if predictions.is_folder() else predictions
        truths, found = list(read_records(truth)), {each.file: each for each in read_records(file, needs_rows=False)}
        if lacking := [each.file for each in truths if each.file not in found]:
            extent = "matches no image" if len(lacking) == len(truths) else f"lacks {len(lacking):,} images"
            raise InputError(f"{file} {extent}: expected {some(lacking, 3)}; it has {some(list(found), 3) or 'none'}")
        if not truths:
            raise InputError(f"{truth} lists no images")
        if self.time_limit and (slow := sum(found[each.file].milliseconds > 200 for each in truths)):
            say(f"{slow:,} images took over 200 ms, and so score nothing; time_limit=false scores them.")
        figures = np.mean([self._figures(each, found[each.file]) for each in truths], axis=0).tolist()
        return dict(zip(("accuracy", "fp", "fn"), figures, strict=True)) | {"images": len(truths)}

    def _figures(self, truth: Record, found: Record) -> tuple[float, float, float]:
        assert truth.rows is not None
        rows, lanes = truth.rows, found.lanes
        # Predictions that name their own rows may have more of them than the truth.
        if (
            found.rows is not None
            and np.isin(rows, found.rows).all()
            and all(len(each) == len(found.rows) for each in lanes)
        ):
            places = [found.rows.tolist().index(row) for row in rows]
            lanes = [each[places] for each in lanes]
        if any(len(each) != len(rows) for each in lanes):
            raise InputError(f"{found.where}: each lane needs one x for each of the truth's {len(rows)} h_samples")
        return tusimple_figures(truth.lanes, lanes, rows, found.milliseconds * self.time_limit)
