"""The series of a table that are tested one by one: its columns, or those of each value of `by`."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxcp.base.tables import Row
from jaxcp.facade.tables import roles
from jaxcp.facade.tables.clock import Clock
from jaxcp.facade.tables.table import Table


class Tested(NamedTuple):
    """One column over the rows of one series."""

    name: Hashable  # the column, the series, or both where there are several of each
    identity: Row  # the fields that name it in a report
    rows: slice
    values: np.ndarray
    clock: Clock


def tested_series(table: Table) -> list[Tested]:
    """Those that can be judged. The others are added to the table's exclusions."""
    tested, clock, keys = [], None, table.times.keys[:0]
    for series, (start, stop) in zip(table.series, itertools.pairwise(table.edges.tolist())):
        rows = slice(start, stop)
        if clock is None or not np.array_equal(keys, table.times.keys[rows]):
            clock, keys = table.clock(rows), table.times.keys[rows]
        for column, values in table.columns.items():
            name = column if not table.by else series if len(table.columns) == 1 else (series, column)
            identity = {"series": series, "column": column} if table.by else {"column": column}
            if table.by and (exclusion := roles.why_unusable(values[rows])):
                table.exclusions[name] = exclusion
            else:
                tested.append(Tested(name, identity, rows, values[rows], clock))
    return tested
