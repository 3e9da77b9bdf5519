"""Detection of a spreadsheet's rows of totals, which are not samples."""

import math
import re

import numpy as np

from trainctl.data.io.numerals import BadNumber, read_numbers
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.samples import RawLabel, Samples

_HEADING = re.compile(
    r"((grand|sub)[ -]?)?(totals?|sum|average|mean|summe|gesamt|totale|totaal|totaux|suma|razem"
    r"|итого|всего|合计|总计|合計)\s*:?",
    re.IGNORECASE,
)
_MAX_SUM_CHECKS = 50  # each takes a pass over the labels, and a table may have many rows without a text


def is_summary_heading(text: str) -> bool:
    """Return whether a cell says `Total`, `Average` or the like."""
    return len(text) < 20 and _HEADING.fullmatch(text) is not None


class SummaryRows:
    """A detector of total and average rows. Pass it the rows of one table, in order."""

    def __init__(self) -> None:
        self._sum_checks = 0

    def includes(self, heading: str, has_input: bool, label: RawLabel, above: Samples) -> bool:
        """Return whether a row is a summary of those `above` it.

        Args:
            heading: The row's first cell that is not empty.
            has_input: Whether it has an image or a text.
            label: Its label.
            above: The samples before it.
        """
        says_total = is_summary_heading(heading) and heading not in cells_of(label)
        if says_total and (not has_input or not any(cells_of(label))):
            return True
        if not says_total and (has_input or self._sum_checks >= _MAX_SUM_CHECKS):
            return False
        # "Total" may be a real text, and a real row may lack its text. The numbers decide.
        self._sum_checks += 1
        return _adds_up(label, above, or_averages=says_total)


def _adds_up(label: RawLabel, above: Samples, or_averages: bool) -> bool:
    """Return whether `label` is the sum of the labels above it or, with `or_averages`, their mean."""
    if len(above) < 3 or len(above.labels.values) < 3:
        return False
    texts = [(cells_of(raw) or ("",))[0] for raw in (*above.labels.values, label)]
    try:
        numbers = read_numbers(texts)
    except BadNumber:
        return False
    *distinct, value = (numbers[text] for text in texts)
    column = np.array(distinct)[above.labels.codes]
    if math.isclose(value, column.sum(), rel_tol=1e-3):
        return bool(abs(value) > np.abs(column).max())
    return or_averages and value not in distinct and math.isclose(value, column.mean(), rel_tol=1e-3)
