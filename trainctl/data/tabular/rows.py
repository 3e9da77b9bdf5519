"""Reading a table's rows into samples, and their cells into values."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from trainctl.data.io.summary_rows import SummaryRows
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.samples import Coded, RawLabel
from trainctl.data.tabular.cells import AmbiguousCell, BadCell, Gaps, Notation, category_key, find_notations, to_value
from trainctl.data.tabular.features import Feature
from trainctl.data.tabular.layout import OpenTable
from trainctl.data.tabular.numbers import is_number
from trainctl.data.tabular.preprocessor import read_cell
from trainctl.data.tabular.samples import Categories, RowSamples
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log
from trainctl.utils.text import plural


def read_rows(
    table: OpenTable, labels: Sequence[int], group: int | None, gaps: Gaps, label_type: str | None
) -> RowSamples:
    """Read every row that has a label. Rows of totals are left out.

    Args:
        table: The open table.
        labels: The positions of the label's columns.
        group: The position of the group's column, if there is one.
        gaps: The cells that stand for a missing value.
        label_type: The kind of label. With `multi`, an empty one says that no class applies.
    """
    samples = RowSamples(table.path)
    samples.label_columns = [table.names[position] for position in labels]
    columns: list[Coded[str]] = [Coded() for _ in table.names]
    inputs = [position for position in range(len(columns)) if position not in labels]
    is_gap = gaps.in_numbers if label_type == "number" else gaps.in_text
    summaries = SummaryRows()
    unlabelled: Counter[str] = Counter()
    first_unlabelled = ""
    for row, cells in table.rows:
        label: RawLabel = cells[labels[0]] if len(labels) == 1 else tuple(cells[position] for position in labels)
        is_new = not cells[0] or cells[0] not in columns[0].values  # "Average" may be a category
        if is_new and summaries.includes(row.heading, any(cells[at] for at in inputs), label, samples):
            log.info(f"{row.place} sums up the rows above it, and is left out.")
            continue
        gap = None if label_type == "multi" else next(filter(is_gap, cells_of(label)), None)
        if gap is not None:
            unlabelled[gap] += 1
            first_unlabelled = first_unlabelled or row.place
            continue
        samples.add(label, line=row.line)
        for column, cell in zip(columns, cells, strict=True):
            column.append(cell)
        if group is not None:
            samples.groups.append(cells[group])
    if unlabelled and len(samples):
        markers = abridge(f"'{marker}'" for marker in unlabelled if marker)
        advice = f" If {markers} is a label, set data.gaps without it." if markers else ""
        count = plural(unlabelled.total(), "row")
        log.warning(f"Leaving out {count} without a label. The first is {first_unlabelled}.{advice}")
    samples.cells = dict(zip(table.names, columns, strict=True))
    return samples


def read_values(samples: RowSamples, features: Sequence[Feature], gaps: Gaps) -> None:
    """Fill in the samples' `numbers` and `categories` from their `cells` and `notations`."""
    for feature in features:
        column = samples.cells[feature.name]
        if feature.kind == "category":
            samples.categories[feature.name] = Categories(column, [category_key(text, gaps) for text in column.values])
            continue
        values = []
        for text in column.values:
            try:
                values.append(read_cell(text, feature, samples.notations[feature.name], gaps))
            except BadCell as error:
                place = samples.place(column.first(text))
                raise InputError(f"{place}: {_fault(text, feature.name, feature.kind, error)}") from None
        samples.numbers[feature.name] = np.array(values)[column.codes]


def respell_number_labels(
    samples: RowSamples, given: Notation, gaps: Gaps, trained: Mapping[str, Notation]
) -> dict[str, Notation]:
    """Write the labels as plain numbers, having read them as any column is. Others are left for the label encoder.

    `trained` has the notation of each label's column in training. The result has that in this table.
    """
    raw_labels = list(samples.labels.values)
    if not all(is_number(cell) for raw in raw_labels for cell in cells_of(raw)):
        return {}
    names = [*samples.label_columns, *samples.numbers]
    cells = {name: samples.cells[name].values for name in names}
    notations = find_notations(cells, dict.fromkeys(names, "number"), given, trained)
    respelled: list[RawLabel] = []
    for raw in raw_labels:
        numbers = []
        for name, text in zip(samples.label_columns, cells_of(raw), strict=True):
            try:
                numbers.append(repr(to_value(text, "number", notations[name], gaps)))
            except BadCell as error:
                place = samples.place(samples.labels.first(raw))
                raise InputError(f"{place}: {_fault(text, name, 'number', error)}") from None
        respelled.append(numbers[0] if len(numbers) == 1 else tuple(numbers))
    codes = samples.labels.codes.tolist()
    samples.labels = Coded()
    for code in codes:
        samples.labels.append(respelled[code])
    return {name: notations[name] for name in samples.label_columns}


def _fault(text: str, name: str, kind: str, error: BadCell) -> str:
    if not isinstance(error, AmbiguousCell):
        advice = "Correct it or, if it stands for a missing value, list it in data.gaps."
    elif kind == "date":
        advice = "Set data.day_first=true or false."
    else:
        advice = "Set data.decimal=point or comma."
    return f"'{text[:40]}' in the column '{name}' {error}. {advice}"
