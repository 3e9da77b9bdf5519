"""What tells a table's rows apart, whichever of its columns a run takes as inputs.

The hold-out, the folds and the fingerprints follow from it, so runs with other `data.*_columns` can be compared.
"""

from contextlib import suppress

from trainctl.data.tabular.cells import Gaps, Notation
from trainctl.data.tabular.features import Feature
from trainctl.data.tabular.layout import OpenTable
from trainctl.data.tabular.preprocessor import table_notations
from trainctl.data.tabular.rows import read_values
from trainctl.data.tabular.samples import RowSamples
from trainctl.utils.errors import InputError


def identity_of(
    samples: RowSamples, table: OpenTable, features: list[Feature], given: Notation, gaps: Gaps
) -> RowSamples:
    """Return the samples with `features` as their inputs. One that is missing, or has a bad cell, is left out.

    Args:
        samples: The rows, with the values of the run's own inputs.
        table: The table that they are from.
        features: The columns that are inputs when none is declared.
        given: The notation that the config sets.
        gaps: The cells that stand for a missing value.
    """
    identity = samples.without_inputs()
    for feature in features:
        name = feature.name
        position = table.find(name)
        if feature.kind == "category" and name in samples.categories:
            identity.categories[name] = samples.categories[name]
        elif feature.kind != "category" and name in samples.numbers:
            identity.numbers[name] = samples.numbers[name]
        elif position is not None:
            identity.cells[name] = samples.cells[table.names[position]]
            with suppress(InputError):
                identity.notations = table_notations(table, {name: identity.cells[name].values}, [feature], given)
                read_values(identity, [feature], gaps)
    return identity
