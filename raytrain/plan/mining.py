"""How many candidates a step scores to find its batch."""

from raytrain.plan.schedules import value_at
from raytrain.recipe.input_spec import Mining

_DEFAULT_CEIL = 32


def candidate_count(spec: Mining, batch: int, step: int, unit: int = 1) -> int:
    """`base` batches at first and one more every `spec.step` steps, in whole units (identities)."""
    base, period, ceil = (value_at(schedule, step) for schedule in (spec.base, spec.step, spec.ceil))
    if spec.schedule == "none" or period <= 0:
        return batch
    ceil = max(1, ceil or _DEFAULT_CEIL)
    count = round(batch * (base + step / period))
    if spec.schedule == "step":
        return batch * min(int(ceil), (2 * count + batch) // (2 * batch))
    return min(int(ceil * batch), count) // unit * unit
