"""What `trainctl check` prints of a table's columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainctl.data.tabular.features import UNSEEN, Feature
from trainctl.data.tabular.preprocessor import RowPreprocessor
from trainctl.data.tabular.samples import RowSamples
from trainctl.utils.errors import abridge
from trainctl.utils.tables import aligned
from trainctl.utils.text import printable


def column_lines(samples: RowSamples, indices: np.ndarray, settings: Mapping[str, Any]) -> list[str]:
    """Return a table with each column's kind, gaps and values, among the training rows at `indices`."""
    table = settings["table"]
    features = {stored["name"]: Feature.from_plain(stored) for stored in settings["features"]}
    rows = [["column", "taken as", "gaps", "values"]]
    for name in table["names"]:
        if name in features:
            gaps, values = _summary(features[name], samples, indices)
            warning = "; gives the label away" if name in table["predictors"] else ""
            row = [features[name].kind, f"{gaps:,}", values + warning]
        elif name in table["left_out"]:
            row = ["left out", "", f"it {table['left_out'][name]}"]
        else:
            row = ["label", "", ""]
        rows.append([printable(cell) for cell in (name[:40], *row)])
    return aligned(rows, text_columns=4)


def unlearned_line(samples: RowSamples, indices: np.ndarray, preprocessor: RowPreprocessor) -> str | None:
    """Return a line that counts, by column, the rows at `indices` whose category the model does not learn."""
    counts = []
    for name, column in samples.categories.items():
        unlearned = [key for key in column.keys if preprocessor.index_of(name, key) == UNSEEN]
        by_key = column.counts(indices)
        if count := sum(by_key[key] for key in unlearned):
            counts.append(f"{count:,} in '{printable(name)}'")
    return f"rows with a rare or unseen category: {abridge(counts)}" if counts else None


def _summary(feature: Feature, samples: RowSamples, indices: np.ndarray) -> tuple[int, str]:
    """Return a column's number of gaps, and a few words on its values."""
    if feature.kind == "category":
        names = [name if len(name) <= 24 else f"{name[:21]}..." for name in feature.categories if name]
        return samples.categories[feature.name].counts(indices)[""], abridge(names, 3)
    values = samples.numbers[feature.name][indices]
    known = values[~np.isnan(values)]
    if not len(known):
        return len(values), "none"
    notes = [f"{feature.show(known.min())} to {feature.show(known.max())}"]
    if feature.notation.decimal == ",":
        notes.append("decimal comma")
    if feature.notation.day_first is not None:
        notes.append("day first" if feature.notation.day_first else "month first")
    return len(values) - len(known), ", ".join(notes)
