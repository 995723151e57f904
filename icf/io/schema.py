"""Inferring the schema of a table that is too large for memory, in passes over its batches."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from icf.io import validation
from icf.io.calendar import find_regular_calendar
from icf.io.cells import (
    factorize_rows,
    find_numeric_columns,
    format_list,
    format_series_names,
    is_missing,
    parse_numbers,
)
from icf.io.dates import parse_time_columns
from icf.io.options import TableOptions, TableSchema
from icf.io.resampling import find_bins
from icf.io.reshape import LongRows, to_long_rows, to_pandas
from icf.io.table import assign_future_covariates, parse_row_times, sample_times

type BatchReader = Callable[[list[Any] | None], Iterable[pd.DataFrame]]  # of some columns, or of all for None

_ROW, _OBSERVED = "__row", "__observed"


def infer_schema(read_batches: BatchReader, options: TableOptions) -> TableSchema:
    """Infer the schema, and run the checks that need the whole table."""
    head = to_long_rows(to_pandas(next(iter(read_batches(None)))), options)
    roles = head.roles
    schema = TableSchema(roles, find_numeric_columns(head.others), head.times)

    def iter_batches(columns: list[Hashable]) -> Iterator[LongRows]:
        narrow = replace(schema, roles=replace(head.roles, group=None, keys=[], covariates=[], unused=columns))
        for frame in read_batches(list(dict.fromkeys(roles.ids + roles.times + roles.targets + columns))):
            if len(frame):
                yield to_long_rows(to_pandas(frame), replace(options, schema=narrow))

    dates, sketches = _summarize_batches(iter_batches([]), options)
    sample, labels = sample_times(dates[roles.times]), dates[_ROW].to_numpy()
    all_times = parse_time_columns(dates[roles.times], options.day_first, lambda row, _: f"Row {labels[row]}")
    times = all_times[dates[_OBSERVED].to_numpy()].unique().sort_values()
    if not len(times):
        raise ValueError("No series has any values.")
    validation.check_isolated_dates(times, options.missing, lambda time: f"Row {labels[all_times == time].min()}")
    ids = sketches.index.to_frame(index=False)
    totals = ids[validation.find_totals(ids, sketches.to_numpy(), options.totals or "drop")]
    if len(totals) and len(roles.targets) == 1:
        raise ValueError(
            f"These series look like sums of others: {format_list(format_series_names(totals))}. "
            "Remove them, or pass --totals keep to forecast them too (totals= in Python)."
        )
    _check_id_variants(ids[validation.group_similar_ids(ids) >= 0], iter_batches([]), sample, options)
    if options.empty_end == "future" and roles.unused and all_times.max() > times[-1]:
        for cells in iter_batches(roles.unused):
            is_future = parse_row_times(cells, sample, options.day_first) > times[-1]
            roles = assign_future_covariates(roles, cells.others[is_future])
    if bins := find_bins(times, options.freq) if options.aggregate else None:
        times = bins.get_labels(times[~np.isin(bins.get_spans(times).labels, bins.partial)]).unique()
    calendar = find_regular_calendar(times) if options.missing != "zero" else None
    return replace(schema, roles=roles, time_sample=sample, bins=bins, calendar=calendar, span=(times[0], times[-1]))


def _summarize_batches(batches: Iterable[LongRows], options: TableOptions) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each distinct time with its first row and whether it has a value, and each id's sketch."""
    dates: list[pd.DataFrame] = []
    sketches: list[pd.DataFrame] = []
    for cells in batches:
        values = parse_numbers(cells.values, cells.get_number_format(options.decimal), cells.locate_row)
        times = cells.times.assign(**{_OBSERVED: ~np.isnan(values)})
        dates.append(times.assign(**{_ROW: times.index}).sort_index().drop_duplicates(list(times)))
        series, ids = factorize_rows(pd.MultiIndex.from_frame(cells.ids))
        hashes = pd.Index(pd.util.hash_pandas_object(cells.times, index=False))
        sketches.append(pd.DataFrame(validation.compute_sketches(series, hashes, values), ids))
        # Merging only when a list has doubled keeps the work linear.
        if sum(map(len, dates)) > 2 * len(dates[0]):
            dates = [_merge_dates(dates)]
        if sum(map(len, sketches)) > 2 * len(sketches[0]):
            sketches = [_merge_sketches(sketches)]
    return _merge_dates(dates), _merge_sketches(sketches)


def _merge_dates(dates: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(dates, ignore_index=True).sort_values(_ROW).drop_duplicates(list(dates[0].columns.drop(_ROW)))


def _merge_sketches(sketches: list[pd.DataFrame]) -> pd.DataFrame:
    if (combined := pd.concat(sketches)).index.is_unique:
        return combined
    sums = combined.groupby(level=list(range(combined.index.nlevels)), sort=False, dropna=False, observed=True).sum()
    return sums.set_axis(pd.MultiIndex.from_frame(sums.index.to_frame()))  # also for one id column


def _check_id_variants(
    ids: pd.DataFrame, batches: Iterable[LongRows], sample: pd.DataFrame, options: TableOptions
) -> None:
    if not len(ids):
        return
    lookup, series, times = pd.MultiIndex.from_frame(ids), [], []
    for cells in batches:
        indices = lookup.get_indexer(pd.MultiIndex.from_frame(cells.ids))
        is_selected = (indices >= 0) & ~is_missing(cells.values)
        series.append(indices[is_selected])
        times.append(parse_row_times(cells, sample, options.day_first)[is_selected])
    all_times = times[0].append(times[1:])
    validation.match_id_variants(ids, np.concatenate(series), all_times, bool(options.aggregate), can_merge=False)
