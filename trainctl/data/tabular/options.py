"""The config keys that say how a table's columns become inputs."""

from dataclasses import dataclass
from typing import Literal

from trainctl.core.schema import Fraction, PositiveInt
from trainctl.data.datasets.table import TableOptions
from trainctl.data.io.tables import Column
from trainctl.data.tabular.cells import GAPS, Kind, Notation
from trainctl.data.tabular.layout import FileOptions

Columns = Column | list[Column] | None


@dataclass(kw_only=True, eq=False)
class FeatureOptions(TableOptions):
    """The config keys of a table whose columns are the input. It also takes the keys of `TableOptions`.

    Args:
        column_names: Names for the columns of a table without a header, in order.
        number_columns: Columns to take as numbers, whatever they look like.
        category_columns: Columns to take as categories.
        date_columns: Columns to take as dates.
        ignore_columns: Columns to leave out.
        gaps: The cells that stand for a missing value, besides an empty one. None is `GAPS`.
        decimal: The decimal mark. None finds it in each table.
        day_first: Whether 01/02/2024 is in February. None finds that in each table.
        min_category_count: How often a category must occur in training to be learned.
        unseen_rate: The share of categories that training hides, so that the model learns what to do with a new one.
    """

    column_names: list[str] | None = None
    number_columns: Columns = None
    category_columns: Columns = None
    date_columns: Columns = None
    ignore_columns: Columns = None
    gaps: list[str | int | float] | None = None
    decimal: Literal["point", "comma"] | None = None
    day_first: bool | None = None
    min_category_count: PositiveInt = 3
    unseen_rate: Fraction = 0.02

    def file_options(self) -> FileOptions:
        return FileOptions(self.header, self.encoding, self.delimiter)

    def gap_markers(self) -> list[str]:
        return list(GAPS) if self.gaps is None else [str(marker) for marker in self.gaps]

    def notation(self) -> Notation:
        """Return the notation as far as the config sets it."""
        return Notation({"point": ".", "comma": ",", None: None}[self.decimal], day_first=self.day_first)

    def declared_kinds(self) -> list[tuple[str, Column, Kind | None]]:
        """List the config key, the column and the kind of each column that the config overrules. None leaves it out."""
        by_key: dict[str, tuple[Columns, Kind | None]] = {
            "data.number_columns": (self.number_columns, "number"),
            "data.category_columns": (self.category_columns, "category"),
            "data.date_columns": (self.date_columns, "date"),
            "data.ignore_columns": (self.ignore_columns, None),
        }
        return [(key, column, kind) for key, (columns, kind) in by_key.items() for column in _listed(columns)]


def _listed(columns: Columns) -> list[Column]:
    if columns is None:
        return []
    return columns if isinstance(columns, list) else [columns]
