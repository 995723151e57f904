"""What determines how a table is read: the options, the roles of its columns, and the schema of a partitioned table."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from icf.core.options import ReadOptions
from icf.io.calendar import Calendar
from icf.io.cells import Names
from icf.io.resampling import Bins


@dataclass(frozen=True)
class ColumnRoles:
    """Without `times`, each row is a step. Without `ids`, each target is a series."""

    ids: Names
    times: Names
    targets: Names
    group: Hashable
    keys: Names
    covariates: Names
    unused: Names


@dataclass(frozen=True)
class TableSchema:
    """What all partitions of a large table must agree on."""

    roles: ColumnRoles
    numeric_columns: Names  # among the covariates
    time_sample: pd.DataFrame  # unparsed cells, which determine the date format
    bins: Bins | None = None
    calendar: Calendar | None = None
    span: tuple[Any, Any] = (None, None)  # the first and last time that has a value


@dataclass(frozen=True, kw_only=True)
class TableOptions(ReadOptions):
    """The user's reading options, and those that the caller derives."""

    group_column: str | None = None
    covariates: Sequence[str] | Literal["all"] = ()
    planned: Sequence[Hashable] = ()  # the columns of the future covariates, which are therefore not series
    hierarchy: Sequence[Hashable] = ()
    keep_keys: bool = False  # any other column that is constant within each series is a key too
    empty_end: Literal["history", "future"] = "history"  # the meaning of last dates at which no series has a value
    schema: TableSchema | None = None  # of the whole table, if this is a partition
