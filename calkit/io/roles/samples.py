"""Sample weights and groups: one number or one name per node."""

import numpy as np

from calkit.errors import InputError
from calkit.io.formats.table import Table
from calkit.io.roles.columns import Rows, rows_of, value_column
from calkit.io.roles.labels import Labels


def as_weights(table: Table) -> Rows:
    column = value_column(table, "weights")
    weights = column.require_numbers()
    for row in np.flatnonzero((weights < 0) | np.isinf(weights))[:1]:
        raise InputError(
            f"data row {row + 1} has the weight {weights[row]:g}, not a finite number from 0 up."
        )
    return rows_of(table, column, weights)


def as_groups(table: Table) -> Rows:
    column = value_column(table, "groups")
    groups = Labels.of(column, table.file.unknown)
    return rows_of(table, column, np.array(groups.words)[groups.codes])
