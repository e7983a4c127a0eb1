"""`score`: a benchmark's official metrics for prediction files, whichever model wrote them."""

import functools
import math
import sys

from raytrain import registry
from raytrain.errors import InputError
from raytrain.formats.names import refusing_undecodable_names
from raytrain.recipe.loading import Overrides, parse_overrides, validated
from raytrain.storage import Location, StoragePath


@refusing_undecodable_names()
def score(format: str, truth: Location, predictions: Location, options: Overrides = ()) -> dict[str, float]:
    """Metrics are fractions, not percentages. One that is undefined, for lack of objects, is left out."""
    try:
        scorer_class = registry.scorer_class(format)
    except ValueError as error:
        raise InputError(str(error)) from None
    scorer = validated(scorer_class, dict(parse_overrides(options)), f"score {format}")
    say = functools.partial(print, file=sys.stderr)
    metrics = scorer.score(StoragePath.parse(truth), StoragePath.parse(predictions), say)
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
