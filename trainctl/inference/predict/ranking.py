"""Ranking the rows of a model that scores how well an input matches a text."""

from collections import Counter
from collections.abc import Iterable, Iterator

from trainctl.inference.predict.rows import Row


def ranked_rows(rows: Iterable[Row], keep_order: bool) -> Iterator[Row]:
    """Give each row its `rank`, from 1, among those with the same text. It holds all the rows in memory.

    Rows that all have one text come best first, unless `keep_order` is set. Any others keep their order.
    """
    listed = list(rows)
    best_first = sorted(listed, key=lambda row: -row["prediction"])
    ranked: Counter[str] = Counter()
    for row in best_first:
        text = row.get("text", "")
        ranked[text] += 1
        row["rank"] = ranked[text]
    yield from listed if keep_order or len(ranked) > 1 else best_first
