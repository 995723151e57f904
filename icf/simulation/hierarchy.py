"""Which series add up to which totals."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import scipy

from icf.io.cells import TARGET_NAME, factorize_series, format_series_names
from icf.io.table import Table
from icf.pipeline.request import ForecastRequest

type ColumnNames = str | Sequence[Hashable]
type Level = tuple[Hashable, ...]  # the columns whose values a total's series share; () is the grand total


def get_series_keys(table: Table) -> pd.DataFrame:
    """Return a row for each series, with every column that it can be grouped by."""
    return pd.concat([table.ids, table.keys.drop(columns=table.ids.columns, errors="ignore")], axis=1)


def resolve_columns(keys: pd.DataFrame, names: ColumnNames, parameter: str = "by") -> list[Hashable]:
    """Match `names` to the columns of `keys`, in any letter case."""
    spellings = {str(name).lower(): name for name in keys} | {name: name for name in keys}
    columns = []
    for name in [names] if isinstance(names, str) else names:
        if name not in spellings and str(name).lower() not in spellings:
            raise ValueError(
                f"Cannot total {parameter} {name!r}: it must be a column that is constant within each series, "
                f"and those are {', '.join(map(repr, keys))}."
            )
        columns.append(spellings[name if name in spellings else str(name).lower()])
    return list(dict.fromkeys(columns))


def build_summing_matrix(keys: pd.DataFrame, by: ColumnNames) -> tuple[pd.DataFrame, scipy.sparse.csr_array]:
    """Return each group's labels, and the matrix [groups, series] that sums it. Several targets stay apart."""
    columns = resolve_columns(keys, by)
    columns += [TARGET_NAME] * (TARGET_NAME in keys and TARGET_NAME not in columns)
    # In a ragged hierarchy an empty key is a group of its own, but factorize_series refuses empty ids.
    groups = factorize_series(keys[columns].astype(object).mask(_find_empty_keys(keys[columns]), "\0"))
    labels = keys[columns].iloc[np.unique(groups, return_index=True)[1]].reset_index(drop=True)
    return labels, scipy.sparse.csr_array((np.ones(len(keys)), (groups, np.arange(len(keys)))))


def get_group_indices(matrix: scipy.sparse.csr_array) -> np.ndarray:
    """Return each series' group in a matrix from `build_summing_matrix`."""
    return matrix.tocsc().indices


def build_levels(keys: pd.DataFrame, hierarchy: ColumnNames) -> list[Level]:
    """List the grand total, each column within those before it, and each column alone if it crosses them."""

    def count_groups(rows: pd.DataFrame, level: Level) -> int:
        return len(build_summing_matrix(rows, level)[0]) if len(rows) else 0

    def is_crossed(level: Level) -> bool:
        rows = keys[~_find_empty_keys(keys[[level[-1]]]).any(axis=1)]
        return count_groups(rows, level[-1:]) < count_groups(rows, level)

    columns = resolve_columns(keys, hierarchy)
    nested = [tuple(columns[:depth]) for depth in range(len(columns) + 1)]
    crossed = [level[-1:] for level in nested[2:] if is_crossed(level)]
    return [level for level in nested if not level or count_groups(keys, level) < len(keys)] + crossed


def check_common_end(table: Table, request: ForecastRequest, by: ColumnNames = ()) -> None:
    """Raise if the series of a total by these columns end on different dates."""
    matrix = build_summing_matrix(get_series_keys(table), by)[1]
    align_group_starts(matrix, request.targets.ends, ~request.targets.has_values, request.is_discontinued, table.ids)


def align_group_starts(
    matrix: scipy.sparse.csr_array,
    starts: np.ndarray,
    is_launch: np.ndarray,
    is_discontinued: np.ndarray,
    ids: pd.DataFrame,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's earliest series, and each series' delay after it. Only a launch may be delayed."""
    groups = get_group_indices(matrix)
    earliest = np.lexsort((starts, is_discontinued, groups))[matrix.indptr[:-1]]
    delays = np.floor(starts - starts[earliest][groups] + 1e-6).astype(np.int64) * ~is_discontinued
    if (is_late := (delays > 0) & ~is_launch).any():
        first, second = format_series_names(ids.iloc[[earliest[groups[is_late.argmax()]], is_late.argmax()]]) or (
            "",
            "",
        )
        example = f"{first!r} ends before {second!r}" if first != second else "some end before others"
        raise ValueError(
            f"A total needs series that end on the same date, but {example}. Pass --discontinued (discontinued= in "
            "Python) if it is no longer sold, or --missing zero if nothing was sold since. Otherwise give it a row "
            "with an empty value on the last date."
        )
    return earliest, delays


def _find_empty_keys(keys: pd.DataFrame) -> pd.DataFrame:
    return keys.isna() | keys.isin([""])
