"""Aligning future covariates, which the docs call plans, with a table's series and forecast times."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from icf.io.calendar import format_time
from icf.io.cells import (
    factorize_rows,
    format_list,
    format_series_names,
    normalize_name,
    normalize_whitespace,
    parse_columns,
    to_text,
)
from icf.io.dates import find_date_parts, parse_time_columns
from icf.io.resampling import merge_covariates
from icf.io.reshape import to_pandas
from icf.io.roles import find_time_columns
from icf.io.table import Table


def read_future_covariates(
    table: Table, future_df: Any, horizon: int, optional: np.ndarray | None = None
) -> pd.DataFrame:
    """Make a row for each series and forecast step, with the columns of `table.covariates` that are known there.

    Args:
        future_df: rows without some id column apply to all its series. If None, the table's empty last dates are used.
        optional: flags the series that need no rows.
    """
    index = pd.RangeIndex(len(table.ids) * horizon)
    series, times = np.repeat(np.arange(len(table.ids)), horizon), table.get_future_times(horizon)
    if future_df is None:
        if (future := table.source.future_rows) is None or future.empty:
            return pd.DataFrame(index=index)
        return future.reindex(pd.MultiIndex.from_arrays([series, times])).set_axis(index).dropna(axis=1, how="all")
    is_required = table.panel.has_values if optional is None else table.panel.has_values & ~optional
    try:
        return _align_frame(table, to_pandas(future_df), series, times, is_required).set_axis(index)
    except ValueError as error:
        raise ValueError(f"In the plans: {error}") from None


def _align_frame(
    table: Table, frame: pd.DataFrame, series: np.ndarray, future_times: pd.Index, is_required: np.ndarray
) -> pd.DataFrame:
    frame, time_columns = _match_columns(table, frame)
    ids = [name for name in table.ids if name in frame]
    names = [name for name in frame if name in table.covariates and name not in ids]
    times = _parse_future_times(table, frame[time_columns], future_times)
    numeric = [name for name in names if table.covariates[name].dtype.kind == "f"]
    covariates = parse_columns(frame[names], numeric, table.source.number_format)
    row_ids, series_ids = (pd.Series(format_series_names(rows[ids]) or [""] * len(rows)) for rows in (frame, table.ids))
    if not row_ids.isin(series_ids).all() and series_ids.map(normalize_whitespace).nunique() == series_ids.nunique():
        row_ids, series_ids = row_ids.map(normalize_whitespace), series_ids.map(normalize_whitespace)
    groups, keys = factorize_rows(pd.MultiIndex.from_arrays([row_ids, times]))
    if len(keys) < len(frame) and not table.options.aggregate:
        conflicts = covariates.assign(__group=groups).drop_duplicates()["__group"].duplicated()
        if conflicts.any():
            row = conflicts.idxmax()
            raise ValueError(
                f"row {frame.index[row]} is a second plan for {format_time(times[row])}. "
                f"Remove it, or give the plans all the id columns: {format_list(table.ids)}."
            )
    queries = pd.MultiIndex.from_arrays([series_ids.to_numpy()[series], future_times])
    indices = keys.get_indexer(queries) if len(keys) else np.full(len(series), -1)
    if (is_absent := (indices < 0) & is_required[series]).any():
        step = int(is_absent.argmax())
        raise ValueError(
            f"series {table.names[series[step]]!r} has no row for {format_time(future_times[step])}. "
            "Add one for each step of the horizon; its cells may be empty."
        )
    return merge_covariates(covariates, groups).reindex(indices)


def _match_columns(table: Table, frame: pd.DataFrame) -> tuple[pd.DataFrame, list[Hashable]]:
    """Rename the columns to the history's spelling, and find those that hold the times."""
    roles = table.source.roles
    known = [*table.ids, *roles.times, *roles.targets, *table.covariates, roles.group, *roles.keys]
    spellings = {normalize_name(name): name for name in known if name is not None}
    frame = frame.rename(columns=lambda name: name if name in known else spellings.get(normalize_name(name), name))
    if frame.columns.has_duplicates:
        raise ValueError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    times = roles.times if roles.times and set(roles.times) <= set(frame.columns) else find_time_columns(frame)
    if not times:
        raise ValueError(f"none of the columns {format_list(frame)} holds dates. Add a column {table.time_column!r}.")
    if unknown := frame.columns.difference([*known, *times, *find_date_parts(frame).values()], sort=False).tolist():
        raise ValueError(f"the history has no column {unknown[0]!r}. Add its past values, or remove it.")
    return frame, times


def _parse_future_times(table: Table, cells: pd.DataFrame, template: pd.Index) -> pd.Index:
    """Parse to the type of `template`, whether or not the cells have the history's format."""
    sample, bins, day_first = table.source.time_sample, table.source.bins, table.options.day_first
    if cells.empty:
        return template[:0]
    times = None
    if sample.shape[1] == cells.shape[1] and cells.dtypes.iloc[0].kind in "Oi":
        # A few dates may leave the order of day and month ambiguous, which the history's resolve.
        with suppress(ValueError):
            combined = pd.concat([cells.set_axis(sample.columns, axis=1).apply(to_text), sample.apply(to_text)])
            times = parse_time_columns(combined, day_first, lambda row, name: "")[: len(cells)]
    if times is None:
        times = parse_time_columns(cells, day_first, lambda row, name: f"row {cells.index[row]}, column {name!r}")
    if isinstance(template, pd.PeriodIndex) and isinstance(times, pd.DatetimeIndex):
        return times.tz_localize(None).to_period(template.freq)
    if isinstance(template, pd.DatetimeIndex) and isinstance(times, pd.PeriodIndex) and not bins:
        steps = template.unique()
        by_period = pd.Series(steps, steps.tz_localize(None).to_period(times.freq))
        return pd.Index(by_period[~by_period.index.duplicated()].reindex(times))
    if isinstance(template, pd.DatetimeIndex) and isinstance(times, pd.DatetimeIndex) and template.tz != times.tz:
        if template.tz is None or times.tz is None:
            times = times.tz_localize(template.tz, ambiguous="NaT", nonexistent="NaT")
        else:
            times = times.tz_convert(template.tz)
    return bins.get_labels(times) if bins and times.dtype.kind != "i" else times
