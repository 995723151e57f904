"""Flag columns that separate sales from demand: availability, and discontinued series."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from icf.io.calendar import Calendar
from icf.io.cells import resolve_columns, to_text
from icf.io.options import TableOptions
from icf.io.reshape import to_pandas
from icf.io.table import Table, read_table

_FLAG_WORDS = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}
MIN_AVAILABLE_SHARE = 0.5  # of the rows that were aggregated into one step


def read_demand_table(df: Any, options: TableOptions, calendar: Calendar | None = None) -> Table:
    """Read a table whose values are NaN wherever `options.availability` says that a series was unavailable."""
    return read_flagged_table(df, options, calendar)[0]


def read_flagged_table(
    df: Any, options: TableOptions, calendar: Calendar | None = None, flag_column: Hashable = None
) -> tuple[Table, np.ndarray]:
    """`read_demand_table`, and whether each series' last entry in `flag_column` is true."""
    frame = to_pandas(df)
    availability = resolve_columns(frame, options.availability, "availability")
    flags = resolve_columns(frame, flag_column, "discontinued")
    if columns := availability + flags:
        frame = frame.copy(deep=False)
        for name in columns:
            frame[name] = _parse_flags(frame[name])
    covariates: Any = "all" if options.covariates == "all" else [*options.covariates, *columns]
    # Listing the flags as planned keeps them from being taken for the target.
    flagged_options = replace(options, covariates=covariates, planned=[*options.planned, *columns])
    table = replace(read_table(frame, flagged_options, calendar), options=options)
    if absent := [name for name in columns if name not in table.covariates]:
        raise ValueError(f"The flag column {absent[0]!r} must be a column of its own, in a table with a row per step.")

    is_flagged = np.zeros(len(table.panel), dtype=bool)
    for name in flags:
        is_flagged = table.covariates[name].groupby(table.row_series).last().to_numpy() > 0
    for name in availability:
        table = _mask_unavailable_steps(table, table.covariates[name].to_numpy())
    return _drop_columns(table, columns), is_flagged


def _parse_flags(cells: pd.Series) -> np.ndarray:
    """Return 1 for true or a positive number, such as the units in stock, 0 otherwise, and NaN for an empty cell."""
    codes, distinct = pd.factorize(cells)
    text = to_text(pd.Series(distinct, dtype=object)).str.lower()
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").fillna(text.map(_FLAG_WORDS))
    if (invalid := text[numbers.isna() & (text != "")]).size:
        raise ValueError(f"The column {cells.name!r} must hold true, false or numbers, not {invalid.iloc[0]!r}.")
    return np.append(np.sign(numbers.to_numpy(float, na_value=np.nan)).clip(0), np.nan)[codes]


def _mask_unavailable_steps(table: Table, shares: np.ndarray) -> Table:
    """`shares` are fractional only where `aggregate` combined rows. Those steps are scaled to full availability."""
    panel = table.panel
    values, shares = panel.values.copy(), np.nan_to_num(shares, nan=1)
    values[panel.offsets[table.row_series] + table.row_positions] /= np.where(
        shares >= MIN_AVAILABLE_SHARE, shares, np.nan
    )
    return replace(table, panel=replace(panel, values=values))


def _drop_columns(table: Table, columns: Sequence[Hashable]) -> Table:
    future_rows = table.source.future_rows
    if future_rows is not None:
        future_rows = future_rows.drop(columns=columns)
    source = replace(table.source, future_rows=future_rows)
    return replace(table, covariates=table.covariates.drop(columns=columns), source=source)
