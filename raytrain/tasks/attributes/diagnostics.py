import numpy as np

from raytrain.data.batch import Batch
from raytrain.data.labels.attributes import attribute_names, column_name
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.errors import some, suggest
from raytrain.tasks import tables
from raytrain.tasks.attributes.cells import Cells
from raytrain.tasks.attributes.columns import Column, negated_names
from raytrain.tasks.attributes.layout import in_words
from raytrain.tasks.base import Diagnostics

_MAX_COLUMNS_SHOWN, _MAX_CODES = 50, 20


class AttributeDiagnostics(Diagnostics):
    def unfit_keys(self, dataset: Dataset) -> list[str]:
        names = attribute_names(dataset.train)
        return [
            f"{key}: the data has no column '{name}'; {suggest(name, names)}"
            for key in ("columns", "mirror_negates")
            for name in getattr(self.spec, key)
            if names and column_name(name) not in names
        ]

    def inferred(self, dataset: Dataset) -> list[str]:
        columns = self.task.layout.columns
        lines = [f"{column.name}: {self._described(column, dataset)}" for column in columns[:_MAX_COLUMNS_SHOWN]]
        if rest := [f"{column.name} ({column.kind})" for column in columns[_MAX_COLUMNS_SHOWN:]]:
            lines.append(", ".join(rest))
        names = {name for table in (dataset.train, dataset.val) if table for name in attribute_names(table)}
        if unused := sorted(names - {column.name for column in columns}):
            lines.append(f"ignored, or empty in training: {some(unused, 20)}")
        return lines

    def _described(self, column: Column, dataset: Dataset) -> str:
        if column.kind == "flag":
            return f"flag, true in {column.shares[0]:.1%}"
        if column.kind != "number":
            unseen = [value for value, share in zip(column.values, column.shares, strict=True) if not share]
            return f"{column.kind} ({some(column.values, 6)})" + bool(unseen) * f"; only in validation: {some(unseen)}"
        cells = Cells(column.name, [dataset.train])
        numbers = cells.numbers()
        text = f"number, {numbers.min():g} to {numbers.max():g}"
        if column.name in negated_names(self.spec):
            return f"{text}, negated by a flip"
        if len(numbers) <= _MAX_CODES and not (numbers % 1).any() and column.name not in self.spec.columns:
            text += f"; if these are codes, {cells.remedy('category')}"
        if numbers.min() < 0 < numbers.max() and self.task.input.spec.augment.flip:
            text += "; if a flip changes its sign, list it in mirror_negates"
        return text

    def class_counts(self, split: Split) -> dict[str, int]:
        """For a number, its known cells."""
        layout, targets, counts = self.task.layout, split.targets(np.arange(len(split))), dict[str, int]()
        for column in layout.columns:
            truths, is_known = layout.targets_of(column, targets)
            if column.kind == "category":
                counts |= tables.counted(truths[is_known, 0], column.outputs)
            else:
                sums = [int(is_known.sum())] if column.kind == "number" else truths.sum(0).tolist()
                counts |= dict(zip(column.outputs, sums, strict=True))
        return counts

    def caption(self, sample: Batch) -> str:
        truths = self.task.layout.truths(sample).items()
        return ", ".join(name if value is True else in_words(value) for name, value in truths if value is not False)
