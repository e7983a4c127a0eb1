"""`score`: a benchmark's own figures for predictions on disk, from raytrain or from anything else."""

import math
import sys

from raytrain import registry
from raytrain.errors import InputError
from raytrain.formats.names import refusing_undecodable_names
from raytrain.recipe.loading import Overrides, parse_overrides, validated
from raytrain.storage import Location, StoragePath


@refusing_undecodable_names()
def score(format: str, truth: Location, predictions: Location, options: Overrides = ()) -> dict[str, float]:
    """Rates are fractions. A figure that is undefined, for lack of objects, is left out."""
    try:
        kind = registry.scorer_class(format)
    except ValueError as error:
        raise InputError(str(error)) from None
    scorer = validated(kind, dict(parse_overrides(options)), f"score {format}")
    found = scorer.score(
        StoragePath.parse(truth), StoragePath.parse(predictions), lambda note: print(note, file=sys.stderr)
    )
    return {name: value for name, value in found.items() if math.isfinite(value)}
