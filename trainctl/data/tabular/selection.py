"""Choosing a training table's input columns, and their kinds."""

from dataclasses import dataclass, field, replace

import numpy as np

from trainctl.data.tabular.cells import Gaps, Kind, Notation
from trainctl.data.tabular.features import Feature
from trainctl.data.tabular.kinds import StrayCell, Verdict, infer_kind
from trainctl.data.tabular.layout import OpenTable
from trainctl.data.tabular.leaks import Leak, find_leak
from trainctl.data.tabular.numbers import commonest_unit, has_thousands, is_number
from trainctl.data.tabular.options import FeatureOptions
from trainctl.data.tabular.preprocessor import table_notations
from trainctl.data.tabular.rows import read_values, respell_number_labels
from trainctl.data.tabular.samples import RowSamples
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

IGNORED = "is in data.ignore_columns"


@dataclass
class Selection:
    """What becomes of each column of the training table, apart from the label's.

    Attributes:
        features: The input columns, with no scale and no categories yet.
        left_out: For each other column, the reason.
        identifier: The first column that tells the rows apart, if any does.
        predictors: The input columns that each predict the label almost without error.
        identity: The columns that would be inputs if none were declared.
        label_notations: For labels that are numbers, how each of their columns is written.
    """

    features: list[Feature] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    identifier: str | None = None
    predictors: list[str] = field(default_factory=list)
    identity: list[Feature] = field(default_factory=list)
    label_notations: dict[str, Notation] = field(default_factory=dict)


def select_columns(
    table: OpenTable, samples: RowSamples, options: FeatureOptions, labels_are_numbers: bool
) -> Selection:
    """Decide on each column, read the values of those that are inputs into `samples`, and log what is left out."""
    gaps = Gaps(options.gap_markers())
    declared = _declared(table, samples, options)
    selection = Selection()
    for name in table.names:
        if name in samples.label_columns:
            continue
        verdict = declared.get(name) or _infer(name, samples, gaps, options.min_category_count)
        inferred = _kind_if_undeclared(name, samples, gaps, options) if name in declared else verdict.kind
        if inferred:
            selection.identity.append(Feature(name, inferred))
        if verdict.kind:
            unit = commonest_unit(samples.cells[name].values) if verdict.kind == "number" else ""
            selection.features.append(Feature(name, verdict.kind, unit=unit))
        else:
            selection.left_out[name] = verdict.reason
        if verdict.identifies and selection.identifier is None:
            selection.identifier = name
    if not selection.features:
        reasons = (
            abridge(f"'{name}' {reason}" for name, reason in selection.left_out.items()) or "it has only the label"
        )
        raise InputError(
            f"{table.path} has no column to learn from: {reasons}. To use one all the same, name it in "
            "data.number_columns or data.category_columns. For texts, use data=text_table."
        )

    cells = {feature.name: samples.cells[feature.name].values for feature in selection.features}
    samples.notations = table_notations(table, cells, selection.features, options.notation())
    read_values(samples, selection.features, gaps)
    for feature in selection.features:
        if feature.name in samples.notations:
            feature.notation = _as_used(samples.notations[feature.name], feature.name, samples)
    if labels_are_numbers:
        notations = respell_number_labels(samples, options.notation(), gaps, {})
        selection.label_notations = {name: _as_used(notation, name, samples) for name, notation in notations.items()}
    _handle_leaks(selection, samples, set(declared), labels_are_numbers)
    _log(selection, declared)
    return selection


def _declared(table: OpenTable, samples: RowSamples, options: FeatureOptions) -> dict[str, Verdict]:
    """Return the verdicts that the config gives. The group's column is no input unless it is given a kind."""
    declared: dict[str, Verdict] = {}
    for key, column, kind in options.declared_kinds():
        name = table.names[table.require(column, key)]
        if name in samples.label_columns or name in declared:
            taken = "is the label" if name in samples.label_columns else "is named twice among the data.*_columns"
            raise InputError(f"'{key}': the column '{name}' {taken}.")
        declared[name] = Verdict(kind, IGNORED)
    if options.group_column is not None:
        group = table.names[table.require(options.group_column, "data.group_column")]
        declared.setdefault(group, Verdict(None, "is the group"))
    return declared


def _infer(name: str, samples: RowSamples, gaps: Gaps, min_count: int) -> Verdict:
    try:
        return infer_kind(name, samples.counts(name), gaps, min_count)
    except StrayCell as error:
        text, kind = error.args
        raise InputError(
            f"{samples.place(samples.cells[name].first(text))}: the column '{name}' holds {kind}s, but '{text[:40]}' "
            "is none. Correct it, list it in data.gaps if it stands for a missing value, or name the column in "
            "data.category_columns or data.ignore_columns."
        ) from None


def _kind_if_undeclared(name: str, samples: RowSamples, gaps: Gaps, options: FeatureOptions) -> Kind | None:
    try:
        return infer_kind(name, samples.counts(name), gaps, options.min_category_count).kind
    except StrayCell:
        return None


def _as_used(notation: Notation, name: str, samples: RowSamples) -> Notation:
    """Return how a column was written. A mark will be taken to separate thousands only if it did so in training."""
    decimal = notation.decimal
    cells = samples.cells[name].values
    thousands = decimal is not None and any(has_thousands(text, decimal) and is_number(text) for text in cells)
    return replace(notation, thousands=thousands)


def _handle_leaks(selection: Selection, samples: RowSamples, declared: set[str], labels_are_numbers: bool) -> None:
    """Leave out the copies of the label, unless nothing else is left, and note the other columns that predict it."""
    labels = samples.labels.codes
    if labels_are_numbers:
        firsts = [raw if isinstance(raw, str) else raw[0] for raw in samples.labels.values]
        try:
            labels = np.array(firsts, dtype=np.float64)[labels]
        except ValueError:  # the label encoder will name the cell
            return
    leaks: dict[str, Leak | None] = {}
    for feature in selection.features:
        if feature.name not in declared:
            is_ordered = feature.kind != "category"
            values = samples.numbers[feature.name] if is_ordered else samples.categories[feature.name].codes
            leaks[feature.name] = find_leak(values, is_ordered, labels, labels_are_numbers)
    copies = [name for name, leak in leaks.items() if leak == "copy"]
    if len(copies) == len(selection.features):
        copies = []
    for name in copies:
        selection.left_out[name] = "gives the label away, as a copy of it"
        samples.numbers.pop(name, None)
        samples.categories.pop(name, None)
    selection.features = [feature for feature in selection.features if feature.name not in copies]
    selection.predictors = [name for name, leak in leaks.items() if leak and name not in copies]


def _log(selection: Selection, declared: dict[str, Verdict]) -> None:
    reasons = [
        f"'{name}' {reason}"
        for name, reason in selection.left_out.items()
        if name not in declared and not (name.isdecimal() and reason == "is empty")  # as after a trailing comma
    ]
    if reasons:
        log.warning(
            f"Leaving out columns: {abridge(reasons, 20)}. To use one, name it in data.number_columns or "
            "data.category_columns."
        )
    kinds = {feature.name: feature.kind for feature in selection.features}
    for name in selection.predictors:
        log.warning(
            f"The column '{name}' gives the label away: it alone predicts nearly every row. If it is not known before "
            f"the label is, name it in data.ignore_columns. Otherwise name it in data.{kinds[name]}_columns."
        )
